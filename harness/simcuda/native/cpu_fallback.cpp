#include "cpu_fallback.h"

#include <c10/core/DeviceGuard.h>

#include "accesses.h"
#include "allocators.h"
#include "gaps.h"
#include "generators.h"
#include "host_aliases.h"
#include "refusals.h"
#include "runtime.h"

namespace simcuda {
namespace {

template <class Map>
void map_tensors(c10::IValue& value, Map map) {
  if (value.isTensor()) {
    value = map(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList mapped(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) {
      mapped.push_back(item.isTensor() ? c10::IValue(map(item.toTensor())) : item);
    }
    value = std::move(mapped);
  }
}

// Turns the arguments of one call into CPU arguments, and finds the device that they agree on.
// The messages are CUDA's, because tests and libraries match on them.
class CallArguments {
 public:
  CallArguments(const c10::FunctionSchema& schema, HostAliases& aliases)
      : schema_(schema), aliases_(aliases) {}

  std::optional<c10::Device> device() const { return device_; }

  void move_to_host(const c10::Argument& argument, c10::IValue& value) {
    if (value.isDevice() && value.toDevice().is_cuda()) {
      agree_on(c10::Device(c10::kCUDA, resolve_index(value.toDevice().index())), argument);
      value = c10::Device(c10::kCPU);
      return;
    }
    const bool written = argument.alias_info() && argument.alias_info()->isWrite();
    const bool indices = value.isOptionalTensorList();
    map_tensors(value, [&](const at::Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      // CUDA reads indices and scalars from the host too.
      if (tensor.is_cpu() && !written && (indices || tensor.dim() == 0)) return tensor;
      TORCH_CHECK(!indices || !device_ || *device_ == tensor.device(),
                  "indices should be either on cpu or on the same device as the indexed tensor (",
                  *device_, ")");
      agree_on(tensor.device(), argument);
      return aliases_.to_host(tensor);
    });
  }

 private:
  void agree_on(c10::Device device, const c10::Argument& argument) {
    if (!device_) device_ = device;
    TORCH_CHECK(*device_ == device,
                "Expected all tensors to be on the same device, but found at least two devices, ",
                *device_, " and ", device, "! (when checking argument ", argument.name(),
                " in method ", schema_.name(), ")");
  }

  const c10::FunctionSchema& schema_;
  HostAliases& aliases_;
  std::optional<c10::Device> device_;
};

}  // namespace

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack,
                 c10::function_ref<void()> compute) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t first = stack->size() - schema.arguments().size();
  const auto top = [&] { return c10::ArrayRef<c10::IValue>(*stack).slice(first); };
  const std::vector<c10::IValue> tracked = order::active() ? top().vec() : std::vector<c10::IValue>();
  HostAliases aliases;
  CallArguments arguments(schema, aliases);
  for (size_t i = first; i < stack->size(); ++i) {
    arguments.move_to_host(schema.arguments()[i - first], (*stack)[i]);
  }
  // A device's generator brings even host tensors here, and then the CPU's kernel must refuse it.
  if (arguments.device() && arguments.device()->is_cuda()) {
    for (c10::IValue& value : std::span(*stack).subspan(first)) {
      if (value.isGenerator()) value = generator_for_host(value.toGenerator());
    }
  }
  refuse_as_cuda_does(schema, top());

  c10::OptionalDeviceGuard on_device(arguments.device());
  {
    // Autograd and autocast have seen this call, and must not see the calls inside it.
    c10::impl::ExcludeDispatchKeyGuard below_autograd(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
    ScratchScope scratch;
    try {
      compute();
    } catch (const c10::Error& error) {
      if (!lacks_short_float(error)) throw;
      report_gap("a 16-bit kernel for " + schema.name() + ": " + error.msg());
    }
  }
  aliases.write_back();
  for (size_t i = first; i < stack->size(); ++i) {
    map_tensors((*stack)[i], [&](const at::Tensor& result) { return aliases.to_device(result); });
  }
  if (!tracked.empty()) note_operator(op, current_device(), tracked, top());
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_on_host(op, stack,
              [&] { op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack); });
}

void run_on_each(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void run_on_metadata(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::IValue& self = *(stack->end() - op.schema().arguments().size());
  c10::DeviceGuard on_device(self.toTensor().device());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

}  // namespace simcuda
