#include "memory.h"

#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <string>

#include "traffic.h"

namespace simcuda {
namespace {

// As in torch's CUDA caching allocator and its default CPU allocator.
constexpr size_t kDeviceAlignment = 512;
constexpr size_t kHostAlignment = 64;

// Enough for a use of unloaded weights to show, without touching every page of a large tensor.
constexpr size_t kPoisonLimit = size_t{1} << 20;

Memory* the_memory = nullptr;
std::mutex memory_mutex;

void add(Usage& usage, uint64_t amount) {
  usage.live += amount;
  usage.peak = std::max(usage.peak, usage.live);
}

// All ones is NaN in the usual float types, so reading memory that was never written repeats.
void* poisoned(char* start, size_t size) {
  return std::memset(start, 0xFF, std::min(size, kPoisonLimit));
}

}  // namespace

Memory::Memory(int device_count, uint64_t capacity)
    : capacity_(capacity),
      pageable_(kMaxDevices, kHostAlignment),
      pinned_(kMaxDevices + 1, kHostAlignment) {
  grow_to(device_count);
}

void Memory::grow_to(int count) {
  for (int index = device_count(); index < count; ++index) {
    devices_.push_back({Pool(index, kDeviceAlignment), {}});
  }
}

void* Memory::allocate_on_device(int index, size_t size) {
  if (size == 0) return nullptr;
  std::lock_guard lock(memory_mutex);
  auto& [pool, counters] = devices_[index];
  if (failing_attempt_ == attempts_++) {
    fired_ = true;
    refuse(index, size, "the failure was injected");
  }
  if (pool.padded(size) > capacity_ - counters.padded.live) refuse(index, size, "it is full");
  char* start = pool.acquire(size);
  if (!start) refuse(index, size, "the host is out of memory or address space");

  traffic[kAllocated] += size;
  add(counters.requested, size);
  add(counters.padded, pool.padded(size));
  add(counters.blocks, 1);
  ++counters.allocations;
  return poisoned(start, size);
}

// Libraries recognise the error by its first words, so those are CUDA's.
void Memory::refuse(int index, size_t size, const char* reason) {
  using std::to_string;
  DeviceCounters& counters = devices_[index].counters;
  ++counters.failures;
  throw OutOfMemory("CUDA out of memory. Tried to allocate " + to_string(size) + " bytes. GPU " +
                    to_string(index) + " has a total capacity of " + to_string(capacity_) +
                    " bytes of which " + to_string(capacity_ - counters.padded.live) +
                    " bytes is free. The device is simulated, and " + reason + ".");
}

void* Memory::allocate_on_host(Pool& pool, size_t size) {
  if (size == 0) return nullptr;
  std::lock_guard lock(memory_mutex);
  char* start = pool.acquire(size);
  if (!start) {
    throw OutOfMemory("DefaultCPUAllocator: can't allocate memory: you tried to allocate " +
                      std::to_string(size) + " bytes.");
  }
  traffic[kAllocated] += size;
  add(host_, size);
  // Whoever chose a rule wants repeatable runs. Other CPU code should behave as it always has.
  return pool.reuse() == AddressReuse::BestFit ? start : poisoned(start, size);
}

bool Memory::release(void* start) {
  std::lock_guard lock(memory_mutex);
  for (Pool* pool : {&pageable_, &pinned_}) {
    if (const auto size = pool->release(static_cast<char*>(start))) {
      host_.live -= *size;
      return true;
    }
  }
  for (auto& [pool, counters] : devices_) {
    if (const auto size = pool.release(static_cast<char*>(start))) {
      counters.requested.live -= *size;
      counters.padded.live -= pool.padded(*size);
      --counters.blocks.live;
      return true;
    }
  }
  return false;
}

std::optional<int> Memory::device_of(const void* address) {
  std::lock_guard lock(memory_mutex);
  for (int index = 0; index < device_count(); ++index) {
    if (devices_[index].pool.contains(address)) return index;
  }
  return std::nullopt;
}

bool Memory::is_pinned(const void* address) {
  std::lock_guard lock(memory_mutex);
  return pinned_.contains(address) || overlaps_registered(address, 1);
}

bool Memory::overlaps_registered(const void* start, size_t size) const {
  const auto after = registered_.lower_bound(static_cast<const char*>(start) + size);
  return after != registered_.begin() && std::prev(after)->first + std::prev(after)->second > start;
}

bool Memory::register_range(const void* start, size_t size) {
  std::lock_guard lock(memory_mutex);
  if (pinned_.contains(start) || overlaps_registered(start, size)) return false;
  registered_.emplace(static_cast<const char*>(start), size);
  ever_registered_ = true;
  return true;
}

bool Memory::unregister(const void* start) {
  if (!ever_registered_) return false;
  std::lock_guard lock(memory_mutex);
  return registered_.erase(static_cast<const char*>(start)) > 0;
}

bool Memory::is_registered(const void* address) {
  std::lock_guard lock(memory_mutex);
  return overlaps_registered(address, 1);
}

DeviceCounters Memory::device_counters(int index) {
  std::lock_guard lock(memory_mutex);
  return devices_[index].counters;
}

Usage Memory::host_usage() {
  std::lock_guard lock(memory_mutex);
  return host_;
}

void Memory::reset_device_peaks(int index) {
  std::lock_guard lock(memory_mutex);
  DeviceCounters& counters = devices_[index].counters;
  for (Usage* usage : {&counters.requested, &counters.padded, &counters.blocks}) {
    usage->peak = usage->live;
  }
}

void Memory::reset_peaks() {
  for (int index = 0; index < device_count(); ++index) reset_device_peaks(index);
  std::lock_guard lock(memory_mutex);
  host_.peak = host_.live;
}

uint64_t Memory::allocations() {
  std::lock_guard lock(memory_mutex);
  return attempts_;
}

void Memory::fail_allocation(uint64_t nth) {
  std::lock_guard lock(memory_mutex);
  failing_attempt_ = attempts_ + nth;
  fired_ = false;
}

bool Memory::disarm() {
  std::lock_guard lock(memory_mutex);
  failing_attempt_.reset();
  return std::exchange(fired_, false);
}

void Memory::set_address_reuse(AddressReuse reuse) {
  std::lock_guard lock(memory_mutex);
  for (Device& device : devices_) device.pool.begin_epoch(reuse);
  pageable_.begin_epoch(reuse);
  pinned_.begin_epoch(reuse);
}

void Memory::hold_freed(bool on) {
  std::lock_guard lock(memory_mutex);
  for (Device& device : devices_) device.pool.hold_freed(on);
  pageable_.hold_freed(on);
  pinned_.hold_freed(on);
}

void create_memory(int device_count, uint64_t capacity) {
  the_memory = new Memory(device_count, capacity);
  // Otherwise a child could inherit the lock from a thread that it does not have.
  const auto unlock = [] { memory_mutex.unlock(); };
  pthread_atfork([] { memory_mutex.lock(); }, unlock, unlock);
}

Memory& memory() { return *the_memory; }

}  // namespace simcuda
