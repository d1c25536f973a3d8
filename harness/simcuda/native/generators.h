// Random generators that are CUDA's to torch. Each wraps a CPU generator, since CPU kernels do the work.
#pragma once

#include <ATen/core/Generator.h>

namespace simcuda {

at::Generator new_generator(c10::DeviceIndex index);
// Those of all devices wrap the CPU's default generator.
const at::Generator& default_generator(c10::DeviceIndex index);
// Refuses a generator that is not CUDA's, as CUDA's kernels do.
at::Generator generator_for_host(const at::Generator& generator);

}  // namespace simcuda
