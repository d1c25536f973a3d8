#include "blocks.h"

#include <algorithm>
#include <string_view>

namespace simcuda {
namespace {

// A loop over the rows of one tensor must not take quadratic time. Forgetting the oldest access can
// hide a race, and cannot invent one.
constexpr size_t kMostAccesses = 512;

bool collide(const Touch& one, const Touch& other) {
  if (!one.writes && !other.writes) return false;
  if (one.selective) return !other.selective && other.bytes.covers(one.bytes);
  return other.selective ? one.bytes.covers(other.bytes) : one.bytes.overlaps(other.bytes);
}

// Whether all that would collide with `earlier` collides with `later` too.
bool supersedes(const Touch& later, const Touch& earlier) {
  if (earlier.writes && !later.writes) return false;
  if (later.selective && !(earlier.selective && earlier.bytes.covers(later.bytes))) return false;
  return later.bytes.covers(earlier.bytes);
}

size_t hash_of(const Footprint& bytes) {
  return std::hash<std::string_view>{}(
      {reinterpret_cast<const char*>(bytes.start()), bytes.end() - bytes.start()});
}

Access by_host(const char* name, PythonStack stack, Touch touch) {
  touch.writes = true;
  return {std::make_shared<Call>(Call{name, std::move(stack)}), std::move(touch)};
}

}  // namespace

Blocks::Block* Blocks::find(uintptr_t address) {
  const auto after = by_start_.upper_bound(address);
  if (after == by_start_.begin()) return nullptr;
  Block& block = std::prev(after)->second;
  return address - block.extent.start < block.extent.size ? &block : nullptr;
}

Blocks::Block& Blocks::find_or_add(const Extent& extent) {
  Block* block = find(extent.start);
  return block ? *block : by_start_[extent.start] = {extent};
}

void Blocks::allocate(const Extent& extent, std::optional<StreamKey> stream, bool inherits) {
  forget(extent.start);
  by_start_.erase(by_start_.lower_bound(extent.start), by_start_.lower_bound(extent.start + extent.size));
  Block& block = by_start_[extent.start] = {extent, stream};
  for (const auto& leftover : leftovers_) {
    if (inherits && leftover->pool == stream && !clocks_.finished(leftover->access.call->moment)) {
      block.inherited.push_back(leftover);
    }
  }
}

void Blocks::record_stream(uintptr_t address, StreamKey stream) {
  Block* block = find(address);
  if (block && block->pool != stream && std::ranges::count(block->recorded, stream) == 0) {
    block->recorded.push_back(stream);
  }
}

bool Blocks::held_back(const Block& block, const Access& access) {
  const Moment moment = access.call->moment;
  return clocks_.finished(moment) || std::ranges::any_of(block.recorded, [&](StreamKey stream) {
           return clocks_.of(stream).includes(moment);
         });
}

bool Blocks::release_may_race(uintptr_t start) {
  const Block* block = find(start);
  return block && std::ranges::any_of(block->accesses, [&](const Access& access) {
           return !held_back(*block, access) &&
                  !(block->pool && clocks_.of(*block->pool).includes(access.call->moment));
         });
}

void Blocks::release(uintptr_t start, bool registered, PythonStack stack) {
  const Block* block = find(start);
  if (!block) return;
  for (const Access& access : block->accesses) {
    if (held_back(*block, access)) continue;
    if (block->pool) leave(*block, access, stack);
    if (registered) log_.add(Conflict::Free, block->extent, access, by_host("free", stack, access.touch));
  }
  forget(start);
}

void Blocks::leave(const Block& block, const Access& access, const PythonStack& freed_at) {
  const Moment moment = access.call->moment;
  const auto rival = std::ranges::find_if(leftovers_, [&](const auto& other) {
    return other->pool == block.pool && other->access.call->moment.timeline == moment.timeline;
  });
  if (rival != leftovers_.end() && (*rival)->access.call->moment.time >= moment.time) return;
  (rival == leftovers_.end() ? leftovers_.emplace_back() : *rival) =
      std::make_shared<Leftover>(Leftover{*block.pool, block.extent, access, freed_at});
}

void Blocks::forget(uintptr_t address) {
  const Block* block = find(address);
  if (!block) return;
  const uintptr_t start = block->extent.start;
  std::erase_if(seals_, [&](const Seal& seal) {
    if (seal.storage.start == start) check(seal);
    return seal.storage.start == start;
  });
  by_start_.erase(start);
}

void Blocks::forget_accesses() {
  for (auto& [start, block] : by_start_) {
    block.accesses.clear();
    block.inherited.clear();
  }
  leftovers_.clear();
  seals_.clear();
}

bool Blocks::busy(uintptr_t address) {
  const Block* block = find(address);
  return block && std::ranges::any_of(block->accesses, [&](const Access& access) {
           return !clocks_.finished(access.call->moment);
         });
}

bool Blocks::ordered(const Access& earlier, const Access& latest) const {
  const Moment moment = earlier.call->moment;
  return latest.call->device == kHost ? clocks_.finished(moment)
                                      : clocks_.precedes(moment, latest.call->moment);
}

void Blocks::access(const Access& access) {
  const Touch& touch = access.touch;
  const bool on_stream = access.call->device != kHost;
  if (!on_stream && !find(touch.storage.start)) return;
  Block& block = find_or_add(touch.storage);
  if (touch.storage.copied_from) block.extent.copied_from = touch.storage.copied_from;

  if (touch.writes) {
    std::erase_if(seals_, [&](const Seal& seal) {
      return seal.storage.start == block.extent.start && seal.read.touch.bytes.overlaps(touch.bytes);
    });
    std::erase_if(block.inherited, [&](const auto& left) {
      if (ordered(left->access, access)) return false;
      log_.add(Conflict::Reuse, left->storage, left->access, access, left->freed_at);
      return true;
    });
  }
  std::erase_if(block.accesses, [&](const Access& earlier) {
    if (clocks_.finished(earlier.call->moment)) return true;
    if (ordered(earlier, access)) return supersedes(touch, earlier.touch);
    if (collide(earlier.touch, touch)) log_.add(Conflict::SameBytes, block.extent, earlier, access);
    return false;
  });
  if (!on_stream) return;
  if (block.accesses.size() == kMostAccesses) {
    block.accesses.erase(block.accesses.begin(), block.accesses.begin() + kMostAccesses / 2);
  }
  block.accesses.push_back(access);
  if (block.lent && !touch.writes && touch.bytes.dense()) seal(block, access);
}

void Blocks::lend(const Extent& extent) { find_or_add(extent).lent = true; }

void Blocks::seal(const Block& block, const Access& read) {
  if (seals_.size() == kMostAccesses) break_seals(/*all=*/true);
  seals_.push_back({block.extent, read, hash_of(read.touch.bytes)});
}

void Blocks::check(const Seal& seal) {
  if (hash_of(seal.read.touch.bytes) == seal.hash) return;
  log_.add(Conflict::SameBytes, seal.storage, seal.read, by_host("numpy", {}, seal.read.touch));
}

void Blocks::break_seals(bool all) {
  std::erase_if(seals_, [&](const Seal& seal) {
    const bool due = all || clocks_.finished(seal.read.call->moment);
    if (due) check(seal);
    return due;
  });
}

}  // namespace simcuda
