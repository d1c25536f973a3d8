#include "clocks.h"

#include <algorithm>

namespace simcuda {

void Clock::merge(const Clock& other) {
  if (times_.size() < other.times_.size()) times_.resize(other.times_.size());
  for (size_t i = 0; i < other.times_.size(); ++i) times_[i] = std::max(times_[i], other.times_[i]);
}

Moment Clock::tick(size_t timeline) {
  if (times_.size() <= timeline) times_.resize(timeline + 1);
  return {timeline, ++times_[timeline]};
}

Moment Clocks::tick(StreamKey stream) {
  const size_t index = timeline(stream);
  return timelines_[index].clock.tick(index);
}

Clock Clocks::of_device(int device) const {
  Clock all;
  for (const Timeline& each : timelines_) {
    if (each.stream.device == device) all.merge(each.clock);
  }
  return all;
}

size_t Clocks::timeline(StreamKey stream) {
  int side_streams = 0;
  for (size_t index = 0; index < timelines_.size(); ++index) {
    const StreamKey known = timelines_[index].stream;
    if (known == stream) return index;
    side_streams += known.device == stream.device && known.id != 0;
  }
  timelines_.push_back({stream, stream.id == 0 ? 0 : side_streams + 1, {}});
  return timelines_.size() - 1;
}

}  // namespace simcuda
