// The blocks of one kind of memory, and the rule for when a freed address comes back.
#pragma once

#include <optional>
#include <unordered_map>

#include "address_range.h"

namespace simcuda {

enum class AddressReuse {
  // Until a choice is made: an ordinary allocator, which holds nothing back and so suits any model.
  BestFit,
  // The next request of the same size gets the address that was freed last.
  Immediate,
  Never,
};

// An epoch is the time between two choices of rule. Which of an epoch's blocks share an address
// depends only on the requests and releases of those blocks.
class Pool {
 public:
  Pool(int slot, size_t alignment) : range_(slot), alignment_(alignment) {}

  // Null if the system maps no more.
  char* acquire(size_t size);
  // The size that was requested, or nothing if `start` is not a live block of this pool.
  std::optional<size_t> release(char* start);
  void begin_epoch(AddressReuse reuse);
  // While this is on, what is freed does not come back in this epoch, even under `Immediate`.
  void hold_freed(bool on) { holds_freed_ = on; }

  AddressReuse reuse() const { return reuse_; }
  bool contains(const void* address) const { return range_.contains(address); }
  size_t padded(size_t size) const { return round_up(size, alignment_); }

 private:
  struct Block {
    size_t size;
    uint64_t epoch;
  };

  AddressRange range_;
  size_t alignment_;
  AddressReuse reuse_ = AddressReuse::BestFit;
  uint64_t epoch_ = 0;
  bool holds_freed_ = false;
  std::unordered_map<char*, Block> live_;
  // Freed blocks stay out of `range_`, in one of these two, until the epoch ends.
  std::unordered_map<size_t, std::vector<char*>> reusable_by_size_;
  std::vector<std::pair<char*, size_t>> retired_;
};

}  // namespace simcuda
