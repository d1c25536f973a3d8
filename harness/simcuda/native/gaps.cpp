#include "gaps.h"

namespace simcuda {

void report_gap(const std::string& what) {
  // This library does not link Python, so the Python loader defines an operator that raises.
  if (const auto raise = c10::Dispatcher::singleton().findSchema({"offcheck_simcuda::gap", ""})) {
    torch::jit::Stack arguments{what};
    raise->callBoxed(arguments);
  }
  TORCH_CHECK(false, "simulated CUDA devices lack ", what);
}

void missing_kernel(const c10::OperatorHandle& op, torch::jit::Stack*) {
  report_gap("a kernel for " + c10::toString(op.operator_name()));
}

bool lacks_short_float(const c10::Error& error) {
  for (const char* sign : {"not implemented for 'Half'", "not implemented for 'BFloat16'",
                           "not implemented for 'ComplexHalf'", "support tensors of type: Half",
                           "support tensors of type: BFloat16", "Unsupported dtype Half",
                           "Unsupported dtype BFloat16"}) {
    if (error.msg().find(sign) != std::string::npos) return true;
  }
  return false;
}

}  // namespace simcuda
