// Tells the order tracker what operators and copies on a device read and write, and what they wait for.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "order.h"

namespace simcuda {

// Nothing if the tensor has no bytes of its own.
std::optional<Touch> touch_of(const at::Tensor& tensor, bool writes);
std::optional<Touch> touch_of(const c10::TensorImpl& tensor, bool writes);

// Calls `visit` with what the operator's schema says that it does to each of its tensors.
void visit_arguments(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments,
                     c10::function_ref<void(const at::Tensor&, Touch, bool is_index)> visit);

// Call it after the operator has run.
void note_operator(const c10::OperatorHandle& op, c10::Device device,
                   c10::ArrayRef<c10::IValue> arguments, c10::ArrayRef<c10::IValue> results);

// Call it before the bytes are copied. At least one side is on a device.
void note_copy(const at::Tensor& to, const at::Tensor& from, bool non_blocking);

// The same for the first `size` bytes of a storage that moves to another block of its device.
void note_move(const void* to, const c10::Storage& from, size_t size);

}  // namespace simcuda
