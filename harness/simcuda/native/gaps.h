// What real CUDA can do and the simulator cannot. That must not pass for a mistake of the caller's.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>

namespace simcuda {

// Throws. Under Python, the error is a SimulatorError.
[[noreturn]] void report_gap(const std::string& what);

// A boxed kernel that reports its operator as a gap.
void missing_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// Whether a CPU kernel failed for want of a 16-bit float, which CUDA's kernels mostly have.
bool lacks_short_float(const c10::Error& error);

}  // namespace simcuda
