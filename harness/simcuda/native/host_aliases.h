// Lets a CPU kernel work on device tensors without copying them.
#pragma once

#include <ATen/core/Tensor.h>

namespace simcuda {

// The CPU aliases of one call's device tensors. Arguments that share a storage, or are the same
// tensor, still do or are so as aliases, because kernels check for overlap and return arguments.
class HostAliases {
 public:
  // Any tensor that is not on a device is returned as it is.
  at::Tensor to_host(const at::Tensor& tensor);
  // Applies what the kernel did to the size of its `out=` arguments.
  void write_back();
  // A result that aliases no argument is copied to the current device.
  at::Tensor to_device(const at::Tensor& tensor);

 private:
  template <class T>
  struct Pair {
    T device;
    T host;
  };

  c10::Storage host_storage(const c10::Storage& storage);

  c10::SmallVector<Pair<c10::Storage>, 6> storages_;
  c10::SmallVector<Pair<at::Tensor>, 6> tensors_;
};

}  // namespace simcuda
