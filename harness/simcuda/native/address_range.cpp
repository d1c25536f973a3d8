#include "address_range.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace simcuda {
namespace {

// Far from where Linux puts the heap and other mappings, so that a range grows contiguously and
// over addresses that nothing has had before. They are only hints: any other answer also works.
constexpr uintptr_t kFirstHint = uintptr_t{32} << 40;
constexpr uintptr_t kSlotSpacing = uintptr_t{1} << 40;

// Small enough not to matter under a cap on address space, large enough to make mmap rare.
constexpr size_t kGrowthUnit = size_t{16} << 20;

}  // namespace

AddressRange::AddressRange(int slot) : next_hint_(kFirstHint + slot * kSlotSpacing) {}

char* AddressRange::take(size_t size) {
  auto fit = free_by_size_.lower_bound({size, nullptr});
  if (fit == free_by_size_.end()) return grow(size) ? take(size) : nullptr;
  const auto [extent, start] = *fit;
  erase(start, extent);
  if (extent > size) insert(start + size, extent - size);
  return start;
}

void AddressRange::give_back(char* start, size_t size) {
  if (auto after = free_by_start_.find(start + size); after != free_by_start_.end()) {
    size += after->second;
    erase(after->first, after->second);
  }
  if (auto after = free_by_start_.lower_bound(start); after != free_by_start_.begin()) {
    const auto [before, extent] = *std::prev(after);
    if (before + extent == start) {
      erase(before, extent);
      start = before;
      size += extent;
    }
  }
  insert(start, size);
}

bool AddressRange::contains(const void* address) const {
  return std::any_of(mapped_.begin(), mapped_.end(), [&](const auto& mapping) {
    return reinterpret_cast<uintptr_t>(address) - mapping.first < mapping.second;
  });
}

bool AddressRange::grow(size_t size) {
  size = round_up(size, kGrowthUnit);
  void* start = mmap(reinterpret_cast<void*>(next_hint_), size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return false;
  next_hint_ += size;
  mapped_.emplace_back(reinterpret_cast<uintptr_t>(start), size);
  give_back(static_cast<char*>(start), size);
  return true;
}

void AddressRange::insert(char* start, size_t size) {
  free_by_start_.emplace(start, size);
  free_by_size_.emplace(size, start);
}

void AddressRange::erase(char* start, size_t size) {
  free_by_start_.erase(start);
  free_by_size_.erase({size, start});
}

void discard_pages(char* start, size_t size) {
  static const size_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t first = round_up(reinterpret_cast<uintptr_t>(start), page);
  const uintptr_t end = reinterpret_cast<uintptr_t>(start + size) / page * page;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
}

}  // namespace simcuda
