// Running totals of the bytes that were allocated and copied. They never decrease.
#pragma once

#include <atomic>
#include <cstdint>

namespace simcuda {

// In the order in which the loaders ask for them.
enum Traffic { kAllocated, kMovedToDevices, kMovedToHost, kKindsOfTraffic };

inline std::atomic<uint64_t> traffic[kKindsOfTraffic];

}  // namespace simcuda
