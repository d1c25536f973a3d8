// All tensor memory of the process: its counters, capacities and injected failures.
// Nothing here depends on torch.
#pragma once

#include <atomic>
#include <stdexcept>

#include "pool.h"

namespace simcuda {

constexpr int kMaxDevices = 8;

struct Usage {
  uint64_t live = 0;
  uint64_t peak = 0;
};

struct DeviceCounters {
  Usage requested;
  Usage padded;  // what torch.cuda reports, and what counts against the capacity
  Usage blocks;
  uint64_t allocations = 0;
  uint64_t failures = 0;
};

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Safe to use from any thread, and across fork.
class Memory {
 public:
  Memory(int device_count, uint64_t capacity);

  int device_count() const { return static_cast<int>(devices_.size()); }
  uint64_t capacity() const { return capacity_; }
  // Adds devices until there are so many. No other thread may be using a device.
  void grow_to(int device_count);

  // These throw OutOfMemory. Zero bytes give null, and are not an allocation.
  void* allocate_on_device(int index, size_t size);
  void* allocate_on_host(size_t size) { return allocate_on_host(pageable_, size); }
  void* allocate_pinned(size_t size) { return allocate_on_host(pinned_, size); }
  // False if `start` did not come from here.
  bool release(void* start);

  std::optional<int> device_of(const void* address);
  bool is_pinned(const void* address);

  // As cudaHostRegister and cudaHostUnregister. False if a part is pinned already, or if no range
  // starts there.
  bool register_range(const void* start, size_t size);
  bool unregister(const void* start);
  bool is_registered(const void* address);

  DeviceCounters device_counters(int index);
  Usage host_usage();
  void reset_device_peaks(int index);
  void reset_peaks();

  // Attempts on all devices, failed ones included.
  uint64_t allocations();
  void fail_allocation(uint64_t nth);
  bool disarm();

  void set_address_reuse(AddressReuse reuse);
  void hold_freed(bool on);

 private:
  struct Device {
    Pool pool;
    DeviceCounters counters;
  };

  void* allocate_on_host(Pool& pool, size_t size);
  bool overlaps_registered(const void* start, size_t size) const;
  [[noreturn]] void refuse(int index, size_t size, const char* reason);

  const uint64_t capacity_;
  std::vector<Device> devices_;
  Pool pageable_;
  Pool pinned_;
  std::map<const char*, size_t> registered_;
  std::atomic<bool> ever_registered_ = false;  // spares each free a second lock
  Usage host_;
  uint64_t attempts_ = 0;
  std::optional<uint64_t> failing_attempt_;
  bool fired_ = false;
};

// Creates the one Memory. It is never destroyed, because tensors outlive static destructors.
void create_memory(int device_count, uint64_t capacity);
Memory& memory();

}  // namespace simcuda
