// Gives every ATen operator a kernel under the CUDA dispatch key.
#pragma once

namespace simcuda {

// In a CUDA build of torch, these replace the real kernels.
void register_kernels();

}  // namespace simcuda
