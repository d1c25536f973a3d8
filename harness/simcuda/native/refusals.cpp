#include "refusals.h"

#include <ATen/core/Tensor.h>

#include <string_view>
#include <unordered_map>

namespace simcuda {
namespace {

using Dtypes = bool (*)(c10::ScalarType);

bool integers(c10::ScalarType dtype) { return c10::isIntegralType(dtype, /*includeBool=*/true); }
bool short_floats(c10::ScalarType dtype) { return dtype == at::kHalf || dtype == at::kBFloat16; }
bool every_dtype(c10::ScalarType) { return true; }

// From `dtypesIfCUDA` in torch's operator samples. An in-place operator goes by its plain name.
const std::unordered_map<std::string_view, Dtypes> kLacking = {
    {"_addmm_activation", integers},
    {"addbmm", integers},
    {"addmm", integers},
    {"addmv", integers},
    {"baddbmm", integers},
    {"bmm", integers},
    {"dot", integers},
    {"mm", integers},
    {"vdot", integers},
    {"_convolution", integers},
    {"convolution", integers},
    {"avg_pool2d", integers},
    {"avg_pool3d", integers},
    {"max_pool2d_with_indices", integers},
    {"max_pool3d_with_indices", integers},
    {"_pdist_forward", short_floats},
    {"histc", short_floats},
    {"igamma", short_floats},
    {"igammac", short_floats},
    {"histogram", every_dtype},
    {"_histogramdd_bin_edges", every_dtype},
    {"_histogramdd_from_bin_cts", every_dtype},
    {"_histogramdd_from_bin_tensors", every_dtype},
};

}  // namespace

void refuse_as_cuda_does(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  std::string_view name = schema.name();
  name.remove_prefix(std::string_view("aten::").size());
  if (name.ends_with('_')) name.remove_suffix(1);
  const auto entry = kLacking.find(name);
  if (entry == kLacking.end()) return;

  std::optional<c10::ScalarType> dtype;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!arguments[i].isTensor() || schema.arguments()[i].is_out()) continue;
    const at::Tensor& input = arguments[i].toTensor();
    if (!input.defined()) continue;
    // With nothing to compute CUDA returns early, and mixed dtypes are promoted or are another error.
    if (input.numel() == 0 || !entry->second(input.scalar_type())) return;
    dtype = input.scalar_type();
  }
  TORCH_CHECK_NOT_IMPLEMENTED(!dtype, '"', name, "_cuda\" not implemented for '", *dtype, "'");
}

}  // namespace simcuda
