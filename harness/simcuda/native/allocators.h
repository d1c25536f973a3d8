// Memory, behind the allocator interfaces of torch.
#pragma once

#include <c10/core/Allocator.h>

namespace simcuda {

// Allocates on the calling thread's current device.
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();

// Replaces torch's CUDA and CPU allocators.
void register_allocators();

// While one is alive, this thread's host allocations are the simulator's own. A real device would
// not make them, so they are not counted and take no part in address reuse.
class ScratchScope {
 public:
  ScratchScope();
  ~ScratchScope();
  static bool active();
  ScratchScope(const ScratchScope&) = delete;
  ScratchScope& operator=(const ScratchScope&) = delete;
};

}  // namespace simcuda
