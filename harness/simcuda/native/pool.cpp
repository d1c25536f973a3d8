#include "pool.h"

namespace simcuda {
namespace {

// Below this, the system call and the page faults that follow cost more than the memory is worth.
constexpr size_t kDiscardFrom = size_t{1} << 20;

}  // namespace

char* Pool::acquire(size_t size) {
  char* start = nullptr;
  auto reusable = reusable_by_size_.find(size);
  if (reusable != reusable_by_size_.end() && !reusable->second.empty()) {
    start = reusable->second.back();
    reusable->second.pop_back();
  } else {
    start = range_.take(padded(size));
  }
  if (start) live_.emplace(start, Block{size, epoch_});
  return start;
}

std::optional<size_t> Pool::release(char* start) {
  const auto entry = live_.extract(start);
  if (!entry) return std::nullopt;
  const auto [size, epoch] = entry.mapped();
  if (size >= kDiscardFrom) discard_pages(start, size);

  if (reuse_ == AddressReuse::BestFit) {
    range_.give_back(start, padded(size));
  } else if (reuse_ == AddressReuse::Immediate && epoch == epoch_ && !holds_freed_) {
    reusable_by_size_[size].push_back(start);
  } else {
    // This includes what an earlier epoch left behind. A garbage collector may free that at any
    // moment, and it must not jump the queue.
    retired_.emplace_back(start, size);
  }
  return size;
}

void Pool::begin_epoch(AddressReuse reuse) {
  for (const auto& [size, starts] : reusable_by_size_) {
    for (char* start : starts) range_.give_back(start, padded(size));
  }
  for (const auto& [start, size] : retired_) range_.give_back(start, padded(size));
  reusable_by_size_.clear();
  retired_.clear();
  reuse_ = reuse;
  ++epoch_;
}

}  // namespace simcuda
