#include "order.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "blocks.h"
#include "memory.h"

namespace simcuda::order {
namespace {

// As in c10/cuda/CUDAStream.h.
constexpr int kStreamsPerPool = 32;
constexpr int kPriorities = 4;

struct State {
  Clocks clocks;
  RaceLog log;
  std::optional<Blocks> blocks{std::in_place, clocks, log};
  // Clocks of different eras cannot be compared.
  uint64_t era = 1;
  int streams_given[kMaxDevices][kPriorities] = {};

  void begin_era() {
    clocks = {};
    blocks->forget_accesses();
    ++era;
    for (auto& of_device : streams_given) std::ranges::fill(of_device, 0);
  }

  void host_learns(const Clock& clock) {
    clocks.of_host().merge(clock);
    blocks->break_seals(/*all=*/false);
  }
};

std::atomic<bool> tracking = false;
std::atomic<int> overlaps = 0;
thread_local int observing_depth = 0;
std::mutex state_mutex;

// `locked()->member` holds the lock for one expression.
struct Locked {
  std::lock_guard<std::mutex> lock;
  State* state;
  State* operator->() const { return state; }
};

Locked locked() {
  // Never destroyed, because tensors outlive static destructors.
  static State* state = [] {
    const auto unlock = [] { state_mutex.unlock(); };
    pthread_atfork([] { state_mutex.lock(); }, unlock, unlock);
    return new State;
  }();
  return {std::lock_guard(state_mutex), state};
}

uintptr_t number_of(const void* address) { return reinterpret_cast<uintptr_t>(address); }

}  // namespace

void set_tracking(bool on) {
  const Locked state = locked();
  if (tracking.exchange(on) == on) return;
  state->blocks->break_seals(/*all=*/true);
  state->begin_era();
  state->blocks.emplace(state->clocks, state->log);
}

void reset() {
  const Locked state = locked();
  state->begin_era();
  state->log = {};
  overlaps = 0;
}

void note(Overlap overlap) { overlaps |= overlap; }

int take_overlaps() { return overlaps.exchange(0); }

std::string take_races() {
  const Locked state = locked();
  state->blocks->break_seals(/*all=*/true);
  return state->log.take();
}

void begin_observing() {
  // The observer's writes would break them.
  if (active()) locked()->blocks->break_seals(/*all=*/true);
  ++observing_depth;
}

void end_observing() { --observing_depth; }

bool active() { return tracking && observing_depth == 0; }

StreamKey next_stream(int device, int priority) {
  const Locked state = locked();
  const int level = std::clamp(-priority, 0, kPriorities - 1);
  int& given = state->streams_given[device][level];
  const int64_t pool = ((state->era - 1) * kMaxDevices + device) * kPriorities + level;
  given = given % kStreamsPerPool + 1;
  return {device, pool * kStreamsPerPool + given};
}

void record(Event& event, StreamKey stream) {
  if (!tracking) return;
  const Locked state = locked();
  event = {state->era, state->clocks.of(stream)};
}

void stream_waits(StreamKey waiter, const Event& event) {
  if (!active()) return;
  const Locked state = locked();
  if (event.era == state->era) state->clocks.of(waiter).merge(event.clock);
}

void stream_waits(StreamKey waiter, StreamKey awaited) {
  Event event;
  record(event, awaited);
  stream_waits(waiter, event);
}

void host_waits(const Event& event) {
  if (!active()) return;
  const Locked state = locked();
  if (event.era == state->era) state->host_learns(event.clock);
}

void host_waits(StreamKey stream) {
  if (!active()) return;
  const Locked state = locked();
  state->host_learns(state->clocks.of(stream));
}

void host_waits_for_device(int device) {
  if (!active()) return;
  const Locked state = locked();
  state->host_learns(state->clocks.of_device(device));
}

void perform(std::optional<StreamKey> stream, const std::string& name, std::vector<Touch> touches) {
  if (!active() || touches.empty()) return;
  const auto call = std::make_shared<Call>(Call{name, python_stack()});
  const Locked state = locked();
  if (stream) {
    if (stream->id != 0) note(kSideStream);
    call->device = stream->device;
    call->moment = state->clocks.tick(*stream);
    call->stream_number = state->clocks.number(call->moment);
  }
  for (Touch& touch : touches) state->blocks->access({call, std::move(touch)});
}

bool busy(const void* address) { return active() && locked()->blocks->busy(number_of(address)); }

void lend(const Extent& extent) {
  if (tracking) locked()->blocks->lend(extent);
}

void allocated(const void* start, size_t size, std::optional<StreamKey> stream) {
  if (!tracking || !start) return;
  locked()->blocks->allocate({stream ? stream->device : kHost, number_of(start), size}, stream, active());
}

void record_stream(const void* address, StreamKey stream) {
  if (tracking) locked()->blocks->record_stream(number_of(address), stream);
}

void releasing(const void* start, bool registered) {
  if (!tracking) return;
  // Most frees can be part of no race, and a stack is dear.
  const bool may_race = locked()->blocks->release_may_race(number_of(start));
  PythonStack stack = may_race ? python_stack() : PythonStack();
  locked()->blocks->release(number_of(start), registered, std::move(stack));
}

void unregistered(const void* address) {
  if (tracking) locked()->blocks->forget(number_of(address));
}

void empty_cache() {
  if (active()) locked()->blocks->forget_freed();
}

}  // namespace simcuda::order
