#include "generators.h"

#include <ATen/CPUGeneratorImpl.h>

#include "gaps.h"
#include "memory.h"
#include "runtime.h"

namespace simcuda {
namespace {

struct DeviceGenerator final : c10::GeneratorImpl {
  DeviceGenerator(c10::DeviceIndex index, at::Generator wrapped)
      : GeneratorImpl({c10::kCUDA, index}, c10::DispatchKeySet(c10::DispatchKey::CUDA)),
        host(std::move(wrapped)) {}
  static c10::DeviceType device_type() { return c10::kCUDA; }

  // Callers lock this generator, but kernels lock the one inside.
  std::lock_guard<std::mutex> lock() const { return std::lock_guard(host.mutex()); }

  void set_current_seed(uint64_t seed) override { lock(), host.set_current_seed(seed); }
  uint64_t current_seed() const override { return lock(), host.current_seed(); }
  uint64_t seed() override { return lock(), host.seed(); }
  void set_state(const c10::TensorImpl& state) override {
    lock(), host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return lock(), host.unsafeGetGeneratorImpl()->get_state();
  }
  // Pickling reads the offset and sets it again.
  uint64_t get_offset() const override { return 0; }
  void set_offset(uint64_t offset) override {
    if (offset != 0) report_gap("offsets in a generator");
  }
  GeneratorImpl* clone_impl() const override { return new DeviceGenerator(device().index(), host.clone()); }

  mutable at::Generator host;
};

}  // namespace

at::Generator new_generator(c10::DeviceIndex index) {
  return at::make_generator<DeviceGenerator>(resolve_index(index), at::detail::createCPUGenerator());
}

const at::Generator& default_generator(c10::DeviceIndex index) {
  // Never destroyed, because Python's objects for them outlive static destructors.
  static const auto* generators = [] {
    auto* all = new at::Generator[kMaxDevices];
    for (c10::DeviceIndex each = 0; each < kMaxDevices; ++each) {
      all[each] = at::make_generator<DeviceGenerator>(each, at::detail::getDefaultCPUGenerator());
    }
    return all;
  }();
  return generators[resolve_index(index)];
}

at::Generator generator_for_host(const at::Generator& generator) {
  return generator.defined() ? at::check_generator<DeviceGenerator>(generator)->host : generator;
}

}  // namespace simcuda
