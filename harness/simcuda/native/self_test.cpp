#include "self_test.h"

#include <ATen/ops/full.h>
#include <torch/headeronly/version.h>

#include <stdexcept>
#include <string>

#include "memory.h"

extern "C" uint64_t aoti_torch_abi_version();

namespace simcuda {
namespace {

// So few that no kernel starts threads, which a later fork would lose.
constexpr int64_t kElements = 3;
constexpr uint64_t kBytes = kElements * sizeof(float);

void expect(bool holds, const std::string& otherwise) {
  if (holds) return;
  throw std::runtime_error("the self-test failed on torch " TORCH_VERSION ": " + otherwise);
}

template <class Error, class Action>
bool throws(Action action) {
  try {
    action();
    return false;
  } catch (const Error&) {
    return true;
  }
}

void test_device(const at::Tensor& twos, c10::DeviceIndex index) {
  const c10::Device device(c10::kCUDA, index);
  const at::Tensor moved = twos.to(device);
  expect(moved.device() == device, "a tensor went to the wrong device");
  expect(memory().device_counters(index).requested.live == kBytes, "device bytes are miscounted");
  expect(moved.mul(moved).sum().item<float>() == 4 * kElements, "arithmetic is wrong");
  expect(throws<c10::Error>([&] { moved.add(twos); }), "an operator mixed two devices");

  memory().fail_allocation(0);
  const bool failed = throws<c10::OutOfMemoryError>([&] { moved.clone(); });
  expect(memory().disarm() && failed, "an injected failure was lost");
}

// The top two bytes of an ABI version are the major and the minor number.
std::string release_of(uint64_t abi_version) {
  return std::to_string(abi_version >> 56) + "." + std::to_string(abi_version >> 48 & 0xFF);
}

}  // namespace

void check_torch_release() {
  const std::string built = release_of(TORCH_ABI_VERSION);
  const std::string loaded = release_of(aoti_torch_abi_version());
  if (built != loaded) {
    throw std::runtime_error("the library was built for torch " + built + ", but torch " + loaded +
                             " is loaded");
  }
}

void run_self_test() {
  {
    const at::Tensor twos = at::full({kElements}, 2, at::kFloat);
    expect(memory().host_usage().live >= kBytes, "host bytes are not counted");
    for (int index = 0; index < memory().device_count(); ++index) {
      test_device(twos, index);
      expect(memory().device_counters(index).requested.live == 0, "device memory leaks");
    }
  }
  memory().reset_peaks();
}

}  // namespace simcuda
