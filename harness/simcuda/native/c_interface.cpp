// What the Python and Rust loaders call. Nothing else is exported, and no exception leaves here.
// All but offcheck_simcuda_install need that call to have succeeded.
#include <ATen/Context.h>

#include <mutex>
#include <string>

#include "allocators.h"
#include "host_accesses.h"
#include "kernels.h"
#include "memory.h"
#include "order.h"
#include "runtime.h"
#include "self_test.h"
#include "traffic.h"

namespace simcuda {
namespace {

// The self-test needs a few blocks on every device.
constexpr uint64_t kMinCapacity = 4096;

// Empty on success.
template <class Action>
std::string failure_of(Action action) {
  try {
    action();
    return {};
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  }
}

void take_over_torch(int device_count, uint64_t capacity) {
  create_memory(device_count, capacity);
  register_runtime();
  register_allocators();
  register_kernels();
  at::globalContext().lazyInitDevice(c10::kCUDA);
  run_self_test();
}

void install(int64_t device_count, uint64_t capacity) {
  static std::mutex mutex;
  // Taking over can be neither undone nor repeated, so its outcome stands.
  static std::optional<std::string> takeover_failure;

  check_torch_release();
  TORCH_CHECK(device_count >= 1 && device_count <= kMaxDevices,
              "the number of devices must be 1 to ", kMaxDevices, ", not ", device_count);
  TORCH_CHECK(capacity >= kMinCapacity, "the capacity must be at least ", kMinCapacity, " bytes");

  std::lock_guard lock(mutex);
  if (!takeover_failure) {
    hide_real_gpus();
    takeover_failure = failure_of([&] { take_over_torch(device_count, capacity); });
  }
  TORCH_CHECK(takeover_failure->empty(), *takeover_failure);
  TORCH_CHECK(device_count == memory().device_count() && capacity == memory().capacity(),
              "this process already has ", memory().device_count(), " simulated devices of ",
              memory().capacity(), " bytes each, which cannot be changed");
}

}  // namespace
}  // namespace simcuda

#define EXPORT extern "C" __attribute__((visibility("default")))

// Returns null on success, and otherwise a message that lasts until this thread calls again.
EXPORT const char* offcheck_simcuda_install(int64_t device_count, uint64_t capacity) {
  thread_local std::string failure;
  failure = simcuda::failure_of([&] { simcuda::install(device_count, capacity); });
  return failure.empty() ? nullptr : failure.c_str();
}

// The caller checks `device_count`.
EXPORT void offcheck_simcuda_grow_to(int64_t device_count) { simcuda::memory().grow_to(device_count); }

// The caller checks `index`.
EXPORT simcuda::Usage offcheck_simcuda_device_usage(uint64_t index) {
  return simcuda::memory().device_counters(index).requested;
}

EXPORT simcuda::Usage offcheck_simcuda_host_usage() { return simcuda::memory().host_usage(); }

EXPORT void offcheck_simcuda_reset_peaks() { simcuda::memory().reset_peaks(); }

EXPORT uint64_t offcheck_simcuda_allocations() { return simcuda::memory().allocations(); }

// The caller checks `kind`.
EXPORT uint64_t offcheck_simcuda_traffic(uint64_t kind) { return simcuda::traffic[kind]; }

EXPORT void offcheck_simcuda_fail_allocation(uint64_t nth) {
  simcuda::memory().fail_allocation(nth);
}

EXPORT bool offcheck_simcuda_disarm() { return simcuda::memory().disarm(); }

EXPORT void offcheck_simcuda_set_address_reuse(bool immediate) {
  using simcuda::AddressReuse;
  simcuda::memory().set_address_reuse(immediate ? AddressReuse::Immediate : AddressReuse::Never);
}

EXPORT void offcheck_simcuda_hold_freed(bool on) { simcuda::memory().hold_freed(on); }

EXPORT bool offcheck_simcuda_register_host(const void* start, uint64_t size) {
  return simcuda::memory().register_range(start, size);
}

EXPORT bool offcheck_simcuda_unregister_host(const void* start) {
  if (!simcuda::memory().unregister(start)) return false;
  simcuda::order::unregistered(start);
  return true;
}

EXPORT void offcheck_simcuda_track_races(bool on) {
  simcuda::order::set_tracking(on);
  if (!on) simcuda::watch_host_operators(false);
}

EXPORT void offcheck_simcuda_reset_races() {
  simcuda::watch_host_operators(false);
  simcuda::order::reset();
}

// JSON that lasts until this thread calls again.
EXPORT const char* offcheck_simcuda_take_races() {
  thread_local std::string races;
  races = simcuda::order::take_races();
  return races.c_str();
}

EXPORT int offcheck_simcuda_take_overlaps() { return simcuda::order::take_overlaps(); }

EXPORT void offcheck_simcuda_observe(bool begin) {
  begin ? simcuda::order::begin_observing() : simcuda::order::end_observing();
}

// `tensor` is Python's `Tensor._cdata`.
EXPORT void offcheck_simcuda_host_reads_tensor(const char* name, const c10::TensorImpl* tensor,
                                               bool lends) {
  simcuda::failure_of([&] { simcuda::note_host_read(name, *tensor, lends); });
}

EXPORT void offcheck_simcuda_host_reads_storage(const char* name, const void* start, uint64_t size) {
  simcuda::note_host_read(name, start, size);
}
