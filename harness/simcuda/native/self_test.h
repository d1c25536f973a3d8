// The simulator rests on private interfaces of torch, so it proves itself before it is trusted.
#pragma once

namespace simcuda {

// Throws unless this library was built against the release of torch that is loaded.
// Safe to call before anything is installed.
void check_torch_release();

// Throws unless the installed devices compute, keep apart, count and fail as they should.
void run_self_test();

}  // namespace simcuda
