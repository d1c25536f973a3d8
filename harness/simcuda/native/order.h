// Follows the order that CUDA would have guaranteed, and finds the accesses that it leaves open.
// docs/reference/races.md has the rules. All of it is safe from any thread and across fork, and does nothing
// while tracking is off. Nothing here depends on torch.
#pragma once

#include <optional>

#include "race_log.h"

namespace simcuda::order {

// A change forgets the accesses, but not the races found.
void set_tracking(bool on);
// As if all work had finished and no race had been found.
void reset();
std::string take_races();

// The kinds of work that can race at all.
enum Overlap { kSideStream = 1, kNonBlockingCopy = 2 };
void note(Overlap overlap);
// Those since the last call or reset, as bits.
int take_overlaps();

// Between the two calls, this thread's accesses and waits do not count. They nest.
void begin_observing();
void end_observing();
// Whether this thread's accesses count now.
bool active();

// A stream from torch's rotation. Those from before a reset are not handed out again.
StreamKey next_stream(int device, int priority);

struct Event {
  uint64_t era = 0;
  Clock clock;
};

void record(Event& event, StreamKey stream);
void stream_waits(StreamKey waiter, const Event& event);
void stream_waits(StreamKey waiter, StreamKey awaited);
void host_waits(const Event& event);
void host_waits(StreamKey stream);
void host_waits_for_device(int device);

// One piece of work, on a stream or else at once on the host.
void perform(std::optional<StreamKey> stream, const std::string& name, std::vector<Touch> touches);
// Whether a stream may still be using the block at this address.
bool busy(const void* address);
// NumPy has been given a view of this block of torch's pinned memory.
void lend(const Extent& extent);

// Of device memory with its stream, or of pinned memory.
void allocated(const void* start, size_t size, std::optional<StreamKey> stream);
void record_stream(const void* address, StreamKey stream);
// Call it while the block is still there. `registered` is by cudaHostRegister.
void releasing(const void* start, bool registered);
void unregistered(const void* address);
void empty_cache();

}  // namespace simcuda::order
