#include "refusals.h"

#include <ATen/core/Tensor.h>

#include <string_view>
#include <unordered_map>

namespace simcuda {
namespace {

// The operators that CUDA has only for floating and complex numbers, with its names for their kernels.
const std::unordered_map<std::string_view, const char*> kWithoutIntegers = {
    {"aten::_addmm_activation", "addmm_cuda"},
    {"aten::addbmm", "addmm_cuda"},
    {"aten::addbmm_", "addmm_cuda"},
    {"aten::addmm", "addmm_cuda"},
    {"aten::addmm_", "addmm_cuda"},
    {"aten::addmv", "addmv_impl_cuda"},
    {"aten::addmv_", "addmv_impl_cuda"},
    {"aten::baddbmm", "baddbmm_cuda"},
    {"aten::baddbmm_", "baddbmm_cuda"},
    {"aten::bmm", "baddbmm_cuda"},
    {"aten::dot", "dot"},
    {"aten::mm", "addmm_cuda"},
    {"aten::vdot", "dot"},
};

}  // namespace

void refuse_as_cuda_does(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  if (arguments.empty() || !arguments[0].isTensor() || !arguments[0].toTensor().defined()) return;
  const c10::ScalarType dtype = arguments[0].toTensor().scalar_type();
  if (!c10::isIntegralType(dtype, /*includeBool=*/true)) return;
  const auto kernel = kWithoutIntegers.find(schema.name());
  if (kernel == kWithoutIntegers.end()) return;
  // With nothing to compute, CUDA returns before it looks at the dtype.
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool input = arguments[i].isTensor() && !schema.arguments()[i].is_out();
    if (input && arguments[i].toTensor().defined() && arguments[i].toTensor().numel() == 0) return;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(false, '"', kernel->second, "\" not implemented for '", dtype, "'");
}

}  // namespace simcuda
