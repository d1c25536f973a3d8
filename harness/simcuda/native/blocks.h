// The unfinished accesses to each block of memory, and the search for races among them.
// Nothing here depends on torch.
#pragma once

#include <optional>

#include "race_log.h"

namespace simcuda {

class Blocks {
 public:
  Blocks(Clocks& clocks, RaceLog& log) : clocks_(clocks), log_(log) {}

  // A device block has the stream that allocated it.
  void allocate(const Extent& extent, std::optional<StreamKey> stream, bool inherits);
  void record_stream(uintptr_t address, StreamKey stream);
  // Whether `release` would have a use for the stack.
  bool release_may_race(uintptr_t start);
  void release(uintptr_t start, bool registered, PythonStack stack);
  void forget(uintptr_t address);
  void forget_freed() { leftovers_.clear(); }
  // Keeps only what is known of the allocations.
  void forget_accesses();

  bool busy(uintptr_t address);
  // The call is the latest on its stream, or is the host's.
  void access(const Access& access);

  // NumPy writes without telling anyone. So while a stream reads a block that was lent to it, the
  // bytes are sealed with a hash, which is checked when the host has waited.
  void lend(const Extent& extent);
  // Without `all`, only those of finished reads.
  void break_seals(bool all);

 private:
  // An access that was unfinished when its block was freed.
  struct Leftover {
    StreamKey pool;
    Extent storage;
    Access access;
    PythonStack freed_at;
  };
  using Leftovers = std::vector<std::shared_ptr<const Leftover>>;

  struct Block {
    Extent extent;
    std::optional<StreamKey> pool;  // unknown if it is older than the tracking
    std::vector<StreamKey> recorded;
    std::vector<Access> accesses;
    Leftovers inherited;
    bool lent = false;
  };

  struct Seal {
    Extent storage;
    Access read;
    size_t hash;
  };

  Block* find(uintptr_t address);
  Block& find_or_add(const Extent& extent);
  bool ordered(const Access& earlier, const Access& latest) const;
  bool held_back(const Block& block, const Access& access);
  void leave(const Block& block, const Access& access, const PythonStack& freed_at);
  void seal(const Block& block, const Access& read);
  void check(const Seal& seal);

  Clocks& clocks_;
  RaceLog& log_;
  std::map<uintptr_t, Block> by_start_;
  // For each pool, the last of each stream: whoever has waited for it has waited for the others.
  Leftovers leftovers_;
  std::vector<Seal> seals_;
};

}  // namespace simcuda
