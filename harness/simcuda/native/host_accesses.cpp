#include "host_accesses.h"

#include <ATen/record_function.h>

#include <atomic>

#include "accesses.h"
#include "allocators.h"
#include "memory.h"

namespace simcuda {
namespace {

// Any other operator is made of these, or touches no bytes.
bool has_host_kernel(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || op.schema().name() == "aten::copy_";
}

bool may_be_busy(const c10::IValue& value) {
  if (value.isList()) return std::ranges::any_of(value.toListRef(), may_be_busy);
  if (!value.isTensor() || !value.toTensor().defined() || !value.toTensor().is_cpu()) return false;
  const auto touch = touch_of(value.toTensor(), /*writes=*/false);
  return touch && order::busy(reinterpret_cast<void*>(touch->storage.start));
}

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  if (ScratchScope::active() || !order::active()) return nullptr;
  const c10::ArrayRef<c10::IValue> arguments(call.inputs().data(), call.inputs().size());
  if (std::ranges::none_of(arguments, may_be_busy)) return nullptr;
  const auto name = call.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!op || !has_host_kernel(*op) || op->schema().arguments().size() != arguments.size()) return nullptr;

  // With a tensor of any other device, another kernel runs.
  bool on_host = std::ranges::none_of(arguments, [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() && !value.toTensor().is_cpu();
  });
  std::vector<Touch> touches;
  visit_arguments(op->schema(), arguments, [&](const at::Tensor& tensor, Touch touch, bool) {
    on_host &= tensor.is_cpu();
    touches.push_back(std::move(touch));
  });
  if (on_host) order::perform(std::nullopt, name->name, std::move(touches));
  return nullptr;
}

}  // namespace

void watch_host_operators(bool on) {
  static std::atomic<bool> watching = false;
  if (watching.exchange(on) == on) return;
  // Torch's profiler hooks are the one way to see CPU operators and keep their kernels.
  static const at::CallbackHandle handle = at::addGlobalCallback(
      at::RecordFunctionCallback(before_operator).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  on ? at::reenableCallback(handle) : at::disableCallback(handle);
}

void note_host_read(const char* name, const c10::TensorImpl& tensor, bool lends) {
  auto touch = tensor.is_cpu() ? touch_of(tensor, /*writes=*/false) : std::nullopt;
  if (!touch) return;
  const auto* start = reinterpret_cast<void*>(touch->storage.start);
  // Other memory could be unmapped without the tracker's knowledge.
  if (lends && memory().is_pinned(start) && !memory().is_registered(start)) order::lend(touch->storage);
  if (order::busy(start)) order::perform(std::nullopt, name, {std::move(*touch)});
}

void note_host_read(const char* name, const void* storage, size_t size) {
  if (size == 0 || !order::busy(storage)) return;
  const auto start = reinterpret_cast<uintptr_t>(storage);
  order::perform(std::nullopt, name,
                 {{{kHost, start, size}, {start, size}, {static_cast<int64_t>(size)}, /*writes=*/false}});
}

}  // namespace simcuda
