// Host versions of what only CUDA has a kernel for, and that ordinary models call on a GPU.
#pragma once

#include <torch/library.h>

namespace simcuda {

void register_substitutes(torch::Library& library);

}  // namespace simcuda
