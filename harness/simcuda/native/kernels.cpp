#include "kernels.h"

#include <ATen/EmptyTensor.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>
#include <string>

#include "allocators.h"
#include "cpu_fallback.h"
#include "gaps.h"
#include "host_aliases.h"
#include "substitutes.h"
#include "traffic.h"

namespace simcuda {
namespace {

using at::Tensor;
using c10::DispatchKey;
using std::optional;

Tensor empty(c10::IntArrayRef size, optional<c10::ScalarType> dtype, optional<c10::Layout>,
             optional<c10::Device> device, optional<bool> pin, optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard on_device(device.value_or(c10::kCUDA));
  return at::detail::empty_generic(size, device_allocator(), c10::DispatchKeySet(DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                     optional<c10::ScalarType> dtype, optional<c10::Layout>,
                     optional<c10::Device> device, optional<bool> pin) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard on_device(device.value_or(c10::kCUDA));
  return at::detail::empty_strided_generic(size, stride, device_allocator(),
                                           c10::DispatchKeySet(DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

// The one operator whose arguments may be on different devices.
Tensor& copy_across(Tensor& self, const Tensor& source, bool /*non_blocking*/) {
  c10::impl::ExcludeDispatchKeyGuard below_autograd(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  ScratchScope scratch;
  HostAliases aliases;
  aliases.to_host(self).copy_(aliases.to_host(source));
  if (self.device() != source.device()) {
    traffic[self.is_cpu() ? kMovedToHost : kMovedToDevices] += std::min(self.nbytes(), source.nbytes());
  }
  return self;
}

// The CPU kernel would give the tensor a CPU storage.
Tensor& set_empty(Tensor& self) {
  c10::DeviceGuard on_device(self.device());
  return self.set_(c10::Storage({}, 0, device_allocator(), /*resizable=*/true), 0, {0}, {});
}

// Streams are synchronous, so no stream can still be using a block when it is freed.
void record_stream(Tensor&, c10::Stream) {}

// The composite picks its kernel by device type. Pick as it does for the CPU, to stay bit-equal.
Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value,
                 const optional<Tensor>& mask, double dropout, bool causal, optional<double> scale,
                 bool grouped) {
  const auto choice = static_cast<at::SDPBackend>(
      at::_fused_sdp_choice(query, key, value, mask, dropout, causal, scale, grouped));
  optional<Tensor> bias = mask;
  if (mask && mask->defined() && mask->scalar_type() == at::kBool) {
    bias = at::zeros_like(*mask, query.options().device(mask->device()))
               .masked_fill_(mask->logical_not(), -INFINITY);
  }
  // The choice allows for inputs without a batch, but the kernel does not.
  if (choice == at::SDPBackend::flash_attention && query.dim() == 3) {
    if (bias && bias->defined() && bias->dim() == 3) bias = bias->unsqueeze(0);
    return attention(query.unsqueeze(0), key.unsqueeze(0), value.unsqueeze(0), bias, dropout, causal,
                     scale, grouped)
        .squeeze(0);
  }
  if (choice == at::SDPBackend::flash_attention) {
    return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout,
                                                                       causal, bias, scale));
  }
  return std::get<0>(at::_scaled_dot_product_attention_math(query, key, value, bias, dropout,
                                                            causal, {}, scale, grouped));
}

// One kernel per operator and not a backend fallback, because composite kernels outrank a fallback.
void register_generic_kernels(torch::Library& library) {
  const std::set<std::string> metadata_only = {
      "_reshape_alias", "as_strided",          "is_set_to",
      "resize_",        "set_.source_Storage", "set_.source_Storage_storage_offset",
      "unfold",         "set_.source_Tensor",  "view",
      "view_as_real",   "view_as_complex"};
  // Composites that choose a backend from the device type: divert them before they do.
  const std::set<std::string> diverted = {"convolution", "_convolution", "convolution_backward"};
  const std::string prefix = "aten::";

  auto& dispatcher = c10::Dispatcher::singleton();
  const bool built_with_cuda =
      dispatcher.findSchemaOrThrow("aten::mm", "").hasKernelForDispatchKey(DispatchKey::CUDA);
  for (const c10::OperatorName& id : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(id);
    if (!id.name.starts_with(prefix) || !op || !op->hasSchema()) continue;
    std::string name = id.name.substr(prefix.size());
    if (!id.overload_name.empty()) name += "." + id.overload_name;

    if (metadata_only.contains(name)) {
      library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_metadata>());
    } else if (!op->hasComputedKernelForDispatchKey(DispatchKey::CPU)) {
      // A build of torch without CUDA does not show which of these CUDA has.
      if (op->hasKernelForDispatchKey(DispatchKey::CUDA) || !built_with_cuda) {
        library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<missing_kernel>());
      }
    } else if (diverted.contains(name) || op->hasKernelForDispatchKey(DispatchKey::CPU) ||
               op->hasKernelForDispatchKey(DispatchKey::CUDA)) {
      library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_cpu>());
    }
  }
}

// Never destroyed, because that would take its kernels away.
torch::Library& aten_library(DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
}

// Their real kernels would call the driver.
void refuse_other_layouts() {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const DispatchKey key :
       {DispatchKey::SparseCUDA, DispatchKey::SparseCsrCUDA, DispatchKey::QuantizedCUDA}) {
    torch::Library& library = aten_library(key);
    for (const c10::OperatorName& id : dispatcher.getAllOpNames()) {
      const auto op = dispatcher.findOp(id);
      if (id.name.starts_with("aten::") && op && op->hasKernelForDispatchKey(key)) {
        library.impl(c10::toString(id).c_str(),
                     torch::CppFunction::makeFromBoxedFunction<missing_kernel>());
      }
    }
  }
}

struct IgnoreWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

void register_kernels() {
  IgnoreWarnings ignore;  // "Overriding a previously registered kernel"
  c10::WarningUtils::WarningHandlerGuard quiet(&ignore);

  torch::Library& library = aten_library(DispatchKey::CUDA);
  register_generic_kernels(library);
  // The kernel that is registered last wins.
  register_substitutes(library);
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("copy_", TORCH_FN(copy_across));
  library.impl("set_", TORCH_FN(set_empty));
  library.impl("record_stream", TORCH_FN(record_stream));
  library.impl("scaled_dot_product_attention", TORCH_FN(attention));
  aten_library(DispatchKey::AutogradCUDA).impl("scaled_dot_product_attention", TORCH_FN(attention));
  refuse_other_layouts();
}

}  // namespace simcuda
