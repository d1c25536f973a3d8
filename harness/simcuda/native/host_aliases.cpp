#include "host_aliases.h"

#include <c10/core/CPUAllocator.h>

#include "allocators.h"
#include "gaps.h"

namespace simcuda {
namespace {

void copy_geometry(const at::Tensor& to, const at::Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(),
                                                  from.storage_offset());
}

at::Tensor relabel(const at::Tensor& like, c10::Storage storage, c10::DispatchKey key) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), like.dtype());
  copy_geometry(tensor, like);
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

}  // namespace

at::Tensor HostAliases::to_host(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  for (const auto& [device, host] : tensors_) {
    if (device.is_same(tensor)) return host;
  }
  at::Tensor alias = relabel(tensor, host_storage(tensor.storage()), c10::DispatchKey::CPU);
  tensors_.push_back({tensor, alias});
  return alias;
}

c10::Storage HostAliases::host_storage(const c10::Storage& storage) {
  for (const auto& [device, host] : storages_) {
    if (device.is_alias_of(storage)) return host;
  }
  c10::Storage alias({}, storage.nbytes(), c10::DataPtr(storage.mutable_data(), c10::kCPU),
                     c10::GetCPUAllocator(), /*resizable=*/true);
  storages_.push_back({storage, alias});
  return alias;
}

void HostAliases::write_back() {
  for (const auto& [device, host] : storages_) {
    if (device.data() == host.data()) continue;
    device.set_data_ptr_noswap(device_allocator()->clone(host.data(), host.nbytes()));
    device.set_nbytes(host.nbytes());
  }
  for (const auto& [device, host] : tensors_) {
    if (device.sizes() != host.sizes() || device.strides() != host.strides()) {
      copy_geometry(device, host);
    }
  }
}

at::Tensor HostAliases::to_device(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu()) return tensor;
  if (tensor.layout() != c10::kStrided || tensor.is_nested() || tensor.is_quantized()) {
    report_gap("sparse, nested and quantized tensors");
  }
  for (const auto& [device, host] : tensors_) {
    if (host.is_same(tensor)) return device;
  }
  for (const auto& [device, host] : storages_) {
    if (host.is_alias_of(tensor.storage())) return relabel(tensor, device, c10::DispatchKey::CUDA);
  }
  const size_t size = tensor.storage().nbytes();
  c10::Storage copy({}, size, device_allocator()->clone(tensor.storage().data(), size),
                    device_allocator(), /*resizable=*/true);
  storages_.push_back({copy, tensor.storage()});
  return relabel(tensor, copy, c10::DispatchKey::CUDA);
}

}  // namespace simcuda
