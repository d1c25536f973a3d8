#include "allocators.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "memory.h"
#include "order.h"
#include "runtime.h"

namespace simcuda {
namespace {

constexpr uint8_t kHighestPriority = 255;

thread_local int scratch_depth = 0;

void release_block(void* start) {
  if (!start) return;
  order::releasing(start, memory().unregister(start));
  // oneDNN frees through whichever CPU allocator is current, so scratch blocks and blocks from
  // before the installation arrive here too.
  if (!memory().release(start)) c10::GetDefaultCPUAllocator()->raw_deallocate(start);
}

template <class Allocate>
c10::DataPtr data_ptr_from(Allocate allocate, c10::Device device) {
  try {
    void* start = allocate();
    return {start, start, release_block, device};
  } catch (const OutOfMemory& error) {
    // Running out of host memory is a plain RuntimeError in torch.
    TORCH_CHECK(!device.is_cpu(), error.what());
    C10_THROW_ERROR(OutOfMemoryError, error.what());
  }
}

template <class Interface>
struct BlockAllocator : Interface {
  c10::DeleterFnPtr raw_deleter() const override { return release_block; }
  void copy_data(void* to, const void* from, size_t size) const override {
    this->default_copy_data(to, from, size);
  }
};

struct HostAllocator final : BlockAllocator<c10::Allocator> {
  c10::DataPtr allocate(size_t size) override {
    if (scratch_depth > 0) return c10::GetDefaultCPUAllocator()->allocate(size);
    return data_ptr_from([&] { return memory().allocate_on_host(size); }, c10::kCPU);
  }
};

struct PinnedAllocator final : BlockAllocator<c10::Allocator> {
  c10::DataPtr allocate(size_t size) override {
    c10::DataPtr block = data_ptr_from([&] { return memory().allocate_pinned(size); }, c10::kCPU);
    order::allocated(block.get(), size, std::nullopt);
    return block;
  }
};

// Deriving from c10::DeviceAllocator makes torch's own memory statistics work.
struct DeviceAllocator final : BlockAllocator<c10::DeviceAllocator> {
  c10::DataPtr allocate(size_t size) override {
    const c10::Device device = current_device();
    c10::DataPtr block =
        data_ptr_from([&] { return memory().allocate_on_device(device.index(), size); }, device);
    order::allocated(block.get(), size, current_stream(device.index()));
    return block;
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const DeviceCounters counters = memory().device_counters(resolve_index(index));
    const auto report = [](auto& by_pool, Usage usage) {
      by_pool.front().current = usage.live;  // the first entry is the sum over torch's pools
      by_pool.front().peak = usage.peak;
    };
    c10::CachingDeviceAllocator::DeviceStats stats;
    report(stats.allocated_bytes, counters.padded);
    report(stats.reserved_bytes, counters.padded);
    report(stats.active_bytes, counters.padded);
    report(stats.requested_bytes, counters.requested);
    report(stats.allocation, counters.blocks);
    stats.allocation.front().allocated = counters.allocations;
    stats.num_ooms = counters.failures;
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    const uint64_t used = memory().device_counters(resolve_index(index)).padded.live;
    return {memory().capacity() - used, memory().capacity()};
  }

  void resetPeakStats(c10::DeviceIndex index) override {
    memory().reset_device_peaks(resolve_index(index));
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override { order::empty_cache(); }
  void recordStream(const c10::DataPtr& block, c10::Stream stream) override {
    order::record_stream(block.get(), key_of(stream));
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
};

}  // namespace

// The allocators are never destroyed, because tensors outlive static destructors.
c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

void register_allocators() {
  c10::SetAllocator(c10::kCUDA, device_allocator(), kHighestPriority);
  c10::SetCPUAllocator(new HostAllocator, kHighestPriority);
}

ScratchScope::ScratchScope() { ++scratch_depth; }
ScratchScope::~ScratchScope() { --scratch_depth; }
bool ScratchScope::active() { return scratch_depth > 0; }

}  // namespace simcuda
