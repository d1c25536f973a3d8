// Accesses, and the races between them, as data. Nothing here depends on torch.
#pragma once

#include <map>
#include <memory>

#include "clocks.h"
#include "footprint.h"
#include "python_stack.h"

namespace simcuda {

// One block of memory.
struct Extent {
  int device;  // or kHost
  uintptr_t start;
  size_t size;
  uintptr_t copied_from = 0;  // the block that was last copied into it from elsewhere
};

// What a call does to one tensor.
struct Touch {
  Extent storage;
  Footprint bytes;
  std::vector<int64_t> shape;
  bool writes;
  // Indices or a mask choose among the bytes, so any one of them may be left alone.
  bool selective = false;
};

struct Call {
  std::string name;
  PythonStack stack;
  int device = kHost;
  int stream_number = 0;
  Moment moment = {};
};

struct Access {
  std::shared_ptr<const Call> call;
  Touch touch;
};

enum class Conflict {
  SameBytes,
  // The first access is to a block that was freed, and the second writes one that may replace it.
  Reuse,
  // The second access frees host memory that nothing holds back.
  Free,
};

class RaceLog {
 public:
  // A race between the same two calls in the code is only counted.
  void add(Conflict conflict, const Extent& storage, const Access& first, const Access& second,
           const PythonStack& freed_at = {});
  // A JSON list for `_races.py`, in the order found. The log is then empty.
  std::string take();

 private:
  struct Entry {
    std::string fields;
    uint64_t count;
  };

  std::map<std::string, size_t> index_by_key_;
  std::vector<Entry> entries_;
};

}  // namespace simcuda
