// Boxed kernels that run any operator on a device by way of its CPU kernel.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

namespace simcuda {

// Checks that the arguments are on one device, and leaves the results there. In between, `compute`
// finds host tensors on the stack, and puts its results in their place.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack,
                 c10::function_ref<void()> compute);

// The same, with the operator's own CPU kernel.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// For the `_foreach_` operators, whose CPU kernels call an operator for each tensor. So does CUDA
// when the tensors are on several devices.
void run_on_each(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// For views, set_ and resize_, whose CPU kernels touch only metadata and the storage's own
// allocator, and so can take device tensors as they are.
void run_on_metadata(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace simcuda
