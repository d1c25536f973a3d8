// What torch asks of a CUDA runtime: devices, streams and events. All of it is synchronous.
#pragma once

#include <c10/core/Device.h>

namespace simcuda {

// Of the calling thread.
c10::Device current_device();

// A negative index means the current device. Throws if there is no such device.
c10::DeviceIndex resolve_index(c10::DeviceIndex index);

// Keeps this process and its children off any real GPU. Throws if one is already in use.
void hide_real_gpus();

void register_runtime();

}  // namespace simcuda
