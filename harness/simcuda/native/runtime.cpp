#include "runtime.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>

#include "allocators.h"
#include "generators.h"
#include "memory.h"
#include "order.h"

namespace simcuda {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

thread_local DeviceIndex current_index = 0;
thread_local c10::StreamId current_streams[kMaxDevices] = {};

DeviceIndex exchange_index(DeviceIndex index) {
  return std::exchange(current_index, resolve_index(index));
}

Stream stream_on(Device device, c10::StreamId id) {
  return Stream(Stream::UNSAFE, Device(c10::kCUDA, resolve_index(device.index())), id);
}

struct GuardImpl final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return memory().device_count(); }
  Device getDevice() const override { return current_device(); }
  void setDevice(Device device) const override { exchange_index(device.index()); }
  Device exchangeDevice(Device device) const override {
    return Device(c10::kCUDA, exchange_index(device.index()));
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index() && device.index() < deviceCount()) current_index = device.index();
  }

  Stream getStream(Device device) const override {
    return stream_on(device, current_streams[resolve_index(device.index())]);
  }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getNewStream(Device device, int priority) const override {
    return stream_on(device, order::next_stream(resolve_index(device.index()), priority).id);
  }
  Stream getStreamFromGlobalPool(Device device, bool high_priority) const override {
    return getNewStream(device, high_priority ? std::numeric_limits<int8_t>::min() : 0);
  }
  Stream exchangeStream(Stream stream) const override {
    c10::StreamId& current = current_streams[resolve_index(stream.device_index())];
    return stream_on(stream.device(), std::exchange(current, stream.id()));
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new order::Event;
    order::record(*static_cast<order::Event*>(*event), key_of(stream));
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<order::Event*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    if (event) order::stream_waits(key_of(stream), *static_cast<order::Event*>(event));
  }
  void synchronizeEvent(void* event) const override {
    if (event) order::host_waits(*static_cast<order::Event*>(event));
  }
  void synchronizeStream(const Stream& stream) const override { order::host_waits(key_of(stream)); }
  void synchronizeDevice(DeviceIndex index) const override {
    order::host_waits_for_device(resolve_index(index));
  }
  // The answer is always yes, and who is told so has waited.
  bool queryEvent(void* event) const override { return synchronizeEvent(event), true; }
  bool queryStream(const Stream& stream) const override { return synchronizeStream(stream), true; }
  void recordDataPtrOnStream(const c10::DataPtr& block, const Stream& stream) const override {
    order::record_stream(block.get(), key_of(stream));
  }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 0; }
};

// Must have no data members: see register_runtime.
struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  std::string showConfig() const override { return "  - simulated CUDA devices (offcheck)\n"; }

  int getNumGPUs() const override { return memory().device_count(); }
  DeviceIndex deviceCount() const override { return memory().device_count(); }
  DeviceIndex current_device() const override { return current_index; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  void setCurrentDevice(DeviceIndex index) const override { exchange_index(index); }
  DeviceIndex exchangeDevice(DeviceIndex index) const override { return exchange_index(index); }
  DeviceIndex maybeExchangeDevice(DeviceIndex index) const override {
    return exchange_index(index);
  }
  void deviceSynchronize(DeviceIndex index) const override {
    order::host_waits_for_device(resolve_index(index));
  }

  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* address) const override { return memory().is_pinned(address); }
  Device getDeviceFromPtr(void* address) const override {
    const auto index = memory().device_of(address);
    TORCH_CHECK(index, "the address is not on a simulated device");
    return Device(c10::kCUDA, *index);
  }

  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(DeviceIndex index) const override { return new_generator(index); }
};

// Asks torch's allocator and not the driver, because asking the driver starts it.
bool real_gpu_in_use() {
  if (!c10::impl::hasDeviceGuardImpl(c10::kCUDA)) return false;
  auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(c10::kCUDA));
  return allocator && allocator->initialized();
}

}  // namespace

Device current_device() { return Device(c10::kCUDA, current_index); }

StreamKey current_stream(DeviceIndex index) { return {index, current_streams[index]}; }

StreamKey key_of(const Stream& stream) { return {resolve_index(stream.device_index()), stream.id()}; }

DeviceIndex resolve_index(DeviceIndex index) {
  if (index < 0) return current_index;
  TORCH_CHECK(index < memory().device_count(), "CUDA error: invalid device ordinal");
  return index;
}

void hide_real_gpus() {
  TORCH_CHECK(!real_gpu_in_use(),
              "this process already uses a real GPU: install simulated devices before anything "
              "uses CUDA, or start the process with CUDA_VISIBLE_DEVICES set to nothing");
  setenv("CUDA_VISIBLE_DEVICES", "", /*overwrite=*/1);
}

void register_runtime() {
  // getCUDAHooks() caches its first answer, so the registry is useless once torch has asked.
  // Rebuild the cached object in place. It holds nothing but a pointer to its virtual table.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10::impl::DeviceGuardImplRegistrar(c10::kCUDA, new GuardImpl);
}

}  // namespace simcuda
