#include "footprint.h"

#include <algorithm>

namespace simcuda {

Footprint::Footprint(uintptr_t start, size_t element_size, std::span<const int64_t> sizes,
                     std::span<const int64_t> strides)
    : start_(start), run_(element_size) {
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] == 1 || strides[i] == 0) continue;
    const Axis axis{strides[i] * element_size, static_cast<size_t>(sizes[i])};
    axes_.insert(std::upper_bound(axes_.begin(), axes_.end(), axis), axis);
  }
  while (!axes_.empty() && axes_.front().stride <= run_) {
    run_ += axes_.front().stride * (axes_.front().count - 1);
    axes_.erase(axes_.begin());
  }
}

size_t Footprint::extent(size_t rank) const {
  size_t bytes = run_;
  for (size_t i = 0; i < rank; ++i) bytes += axes_[i].stride * (axes_[i].count - 1);
  return bytes;
}

bool Footprint::overlaps(const Footprint& other) const {
  return meet({*this, start_, axes_.size()}, {other, other.start_, other.axes_.size()});
}

bool Footprint::covers(const Footprint& other) const {
  if (dense()) return start_ <= other.start_ && other.end() <= end();
  return start_ == other.start_ && run_ == other.run_ && axes_ == other.axes_;
}

// Cuts the slice with the larger stride into rows, and tries those that reach the other's bounds.
bool Footprint::meet(const Slice& one, const Slice& other) {
  const uintptr_t other_end = other.start + other.whole.extent(other.rank);
  if (other_end <= one.start || one.start + one.whole.extent(one.rank) <= other.start) return false;
  const auto stride = [](const Slice& of) { return of.rank ? of.whole.axes_[of.rank - 1].stride : 0; };
  if (stride(one) < stride(other)) return meet(other, one);
  if (one.rank == 0) return true;

  const auto [step, count] = one.whole.axes_[one.rank - 1];
  const uintptr_t first_row_end = one.start + one.whole.extent(one.rank - 1);
  size_t row = first_row_end > other.start ? 0 : (other.start - first_row_end) / step + 1;
  for (; row < count && one.start + row * step < other_end; ++row) {
    if (meet({one.whole, one.start + row * step, one.rank - 1}, other)) return true;
  }
  return false;
}

}  // namespace simcuda
