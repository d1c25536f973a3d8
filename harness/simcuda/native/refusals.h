// What the CPU's kernels accept and CUDA's do not. Code that relies on it must not pass here.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

namespace simcuda {

// Throws CUDA's error if it has no kernel of this operator for the arguments' dtype.
void refuse_as_cuda_does(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments);

}  // namespace simcuda
