// Addresses that belong to one kind of memory for the life of the process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <utility>
#include <vector>

namespace simcuda {

// Libraries key tied weights by data_ptr(), and on real hardware a freed host address never comes
// back as a device address. So a range never unmaps what it has mapped. It maps only on demand, so
// that a capacity of many GiB fits under `ulimit -v`.
class AddressRange {
 public:
  // Each range of a process needs its own `slot`.
  explicit AddressRange(int slot);

  // The smallest free extent that fits, or null if the system maps no more.
  char* take(size_t size);
  void give_back(char* start, size_t size);
  bool contains(const void* address) const;

 private:
  bool grow(size_t size);
  void insert(char* start, size_t size);
  void erase(char* start, size_t size);

  uintptr_t next_hint_;
  std::vector<std::pair<uintptr_t, size_t>> mapped_;
  std::map<char*, size_t> free_by_start_;
  std::set<std::pair<size_t, char*>> free_by_size_;
};

// Hands the whole pages of an unused extent back to the system, and keeps their addresses.
void discard_pages(char* start, size_t size);

constexpr size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

}  // namespace simcuda
