// The bytes that a strided tensor covers. Nothing here depends on torch.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace simcuda {

// Exact, because two streams may work on alternate columns of one matrix.
class Footprint {
 public:
  // Of a tensor that has elements. Strides count elements, as in torch.
  Footprint(uintptr_t start, size_t element_size, std::span<const int64_t> sizes = {},
            std::span<const int64_t> strides = {});

  uintptr_t start() const { return start_; }
  uintptr_t end() const { return start_ + extent(axes_.size()); }
  bool dense() const { return axes_.empty(); }

  bool overlaps(const Footprint& other) const;
  // False when in doubt.
  bool covers(const Footprint& other) const;

 private:
  struct Axis {
    size_t stride;
    size_t count;
    auto operator<=>(const Axis&) const = default;
  };

  // The part of a footprint that the first `rank` of its axes span from `start`.
  struct Slice {
    const Footprint& whole;
    uintptr_t start;
    size_t rank;
  };

  size_t extent(size_t rank) const;
  static bool meet(const Slice& one, const Slice& other);

  uintptr_t start_;
  size_t run_;              // adjacent bytes, which the axes repeat
  std::vector<Axis> axes_;  // in bytes, the smallest stride first
};

}  // namespace simcuda
