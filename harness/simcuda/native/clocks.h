// Vector clocks: which work each stream, and the host, has waited for. Nothing here depends on torch.
#pragma once

#include <cstdint>
#include <vector>

namespace simcuda {

constexpr int kHost = -1;  // in the place of a device's index

struct StreamKey {
  int device;
  int64_t id;  // 0 is the default stream
  bool operator==(const StreamKey&) const = default;
};

// The `time`th piece of work on a stream.
struct Moment {
  size_t timeline;
  uint64_t time;
};

// For each timeline, how much of its work comes before.
class Clock {
 public:
  bool includes(Moment moment) const {
    return moment.timeline < times_.size() && moment.time <= times_[moment.timeline];
  }
  void merge(const Clock& other);
  Moment tick(size_t timeline);

 private:
  std::vector<uint64_t> times_;
};

// All work is queued by the host, so whatever the host has waited for comes before all later work.
// For the same reason the host needs no timeline: what it did is before whatever comes next.
class Clocks {
 public:
  Moment tick(StreamKey stream);
  // The reference lasts until another stream is named.
  Clock& of(StreamKey stream) { return timelines_[timeline(stream)].clock; }
  Clock& of_host() { return host_; }
  Clock of_device(int device) const;

  bool finished(Moment moment) const { return host_.includes(moment); }
  bool precedes(Moment earlier, Moment latest) const {
    return finished(earlier) || timelines_[latest.timeline].clock.includes(earlier);
  }

  // 0 for a default stream. The others of a device count from 1, in the order of their first use.
  int number(Moment moment) const { return timelines_[moment.timeline].number; }

 private:
  struct Timeline {
    StreamKey stream;
    int number;
    Clock clock;
  };

  size_t timeline(StreamKey stream);

  std::vector<Timeline> timelines_;
  Clock host_;
};

}  // namespace simcuda
