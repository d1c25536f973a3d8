// Tells the order tracker what the host itself reads and writes.
#pragma once

#include <c10/core/TensorImpl.h>

namespace simcuda {

// Watching slows every operator, and only pinned memory can race with the host. So it starts with
// the first non-blocking copy of pinned memory.
void watch_host_operators(bool on);

// For what reads without an operator. `lends` says that the reader keeps a view that it can write.
void note_host_read(const char* name, const c10::TensorImpl& tensor, bool lends);
void note_host_read(const char* name, const void* storage, size_t size);

}  // namespace simcuda
