// What torch asks of a CUDA runtime: devices, streams and events. Work is done when its call
// returns, so a wait only tells the order tracker.
#pragma once

#include <c10/core/Stream.h>

#include "clocks.h"

namespace simcuda {

// Of the calling thread.
c10::Device current_device();
StreamKey current_stream(c10::DeviceIndex index);

StreamKey key_of(const c10::Stream& stream);

// A negative index means the current device. Throws if there is no such device.
c10::DeviceIndex resolve_index(c10::DeviceIndex index);

// Keeps this process and its children off any real GPU. Throws if one is already in use.
void hide_real_gpus();

void register_runtime();

}  // namespace simcuda
