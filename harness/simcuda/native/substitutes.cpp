#include "substitutes.h"

#include <ATen/ops/_log_softmax.h>
#include <ATen/ops/_softmax.h>
#include <ATen/ops/abs.h>
#include <ATen/ops/cat.h>

#include "cpu_fallback.h"

namespace simcuda {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;
using Results = std::vector<c10::IValue>;

// The two factors that start at `first`, in the dtype that follows them. The checks are CUDA's.
std::pair<at::Tensor, at::Tensor> widened_factors(Arguments in, size_t first) {
  const at::Tensor &left = in[first].toTensor(), &right = in[first + 1].toTensor();
  const c10::ScalarType from = left.scalar_type(), to = in[first + 2].toScalarType();
  TORCH_CHECK(from == right.scalar_type(), "input dtypes must be the same");
  TORCH_CHECK(to == from || (to == at::kFloat && (from == at::kHalf || from == at::kBFloat16)),
              "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs");
  return {left.to(to), right.to(to)};
}

template <bool kBatched>
Results product(Arguments in) {
  const auto [left, right] = widened_factors(in, 0);
  return {kBatched ? left.bmm(right) : left.mm(right)};
}

template <bool kBatched>
Results sum_with_product(Arguments in) {
  const auto [left, right] = widened_factors(in, 1);
  const at::Tensor term = in[0].toTensor().to(left.scalar_type());
  const c10::Scalar beta = in[4].toScalar(), alpha = in[5].toScalar();
  return {kBatched ? term.baddbmm(left, right, beta, alpha) : term.addmm(left, right, beta, alpha)};
}

template <Results (*kCompute)(Arguments)>
Results into_last_argument(Arguments in) {
  const at::Tensor result = kCompute(in)[0].toTensor(), &out = in.back().toTensor();
  TORCH_CHECK(out.scalar_type() == result.scalar_type(),
              "out_dtype must be the same as the dtype of the provided out tensor");
  return {out.resize_(result.sizes()).copy_(result)};
}

// On CUDA, `softmax(half, dtype=float)` leaves the cast to the kernel, which the CPU's refuses.
template <bool kLogarithm>
Results softmax_with_cast(Arguments in) {
  const at::Tensor input = in[2].toBool() ? in[0].toTensor().to(at::kFloat) : in[0].toTensor();
  const int64_t dim = in[1].toInt();
  return {kLogarithm ? at::_log_softmax(input, dim, false) : at::_softmax(input, dim, false)};
}

// The next three take dtypes on CUDA that they do not take on the CPU.
Results absolute_into(Arguments in) {
  const at::Tensor& input = in[0].toTensor();
  at::Tensor out = in[1].toTensor();
  const bool truths = input.scalar_type() == at::kBool && out.scalar_type() == at::kBool;
  return {truths ? out.resize_(input.sizes()).copy_(input) : at::abs_out(out, input)};
}

Results counts_in_bins(Arguments in) {
  const at::Tensor& input = in[0].toTensor();
  const bool whole = c10::isIntegralType(input.scalar_type(), /*includeBool=*/false);
  return {(whole ? input.to(at::kDouble) : input)
              .histc(in[1].toInt(), in[2].toScalar(), in[3].toScalar())
              .to(input.scalar_type())};
}

Results sum_of_diagonal(Arguments in) {
  const at::Tensor& input = in[0].toTensor();
  return {(input.scalar_type() == at::kBool ? input.to(at::kLong) : input).trace()};
}

at::Tensor plus_bias(const c10::IValue& gates, const c10::IValue& bias) {
  const bool absent = bias.isNone() || !bias.toTensor().defined();
  return absent ? gates.toTensor() : gates.toTensor().add(bias.toTensor());
}

// The last result of either cell is the workspace that CUDA keeps for backward.
Results fused_lstm_cell(Arguments in) {
  const auto gates = plus_bias(in[0], in[3]).add(plus_bias(in[1], in[4])).chunk(4, 1);
  const at::Tensor input = gates[0].sigmoid(), forget = gates[1].sigmoid(),
                   candidate = gates[2].tanh(), output = gates[3].sigmoid();
  const at::Tensor cell = forget.mul(in[2].toTensor()).add(input.mul(candidate));
  return {output.mul(cell.tanh()), cell, at::cat({input, forget, candidate, output}, 1)};
}

Results fused_gru_cell(Arguments in) {
  const auto input = plus_bias(in[0], in[3]).chunk(3, 1), hidden = plus_bias(in[1], in[4]).chunk(3, 1);
  const at::Tensor reset = input[0].add(hidden[0]).sigmoid(),
                   update = input[1].add(hidden[1]).sigmoid(),
                   candidate = input[2].add(hidden[2].mul(reset)).tanh(), &old = in[2].toTensor();
  return {old.sub(candidate).mul(update).add(candidate),
          at::cat({reset, update, candidate, old, hidden[2]}, 1)};
}

template <Results (*kCompute)(Arguments)>
void substitute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_on_host(op, stack, [&] {
    const size_t count = op.schema().arguments().size();
    const Results results = kCompute(torch::jit::last(*stack, count));
    torch::jit::drop(*stack, count);
    stack->insert(stack->end(), results.begin(), results.end());
  });
}

// Its targets may be on the host, so it cannot have the check that all are on one device.
void answer_no(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  torch::jit::drop(*stack, op.schema().arguments().size());
  stack->emplace_back(false);
}

template <c10::BoxedKernel::BoxedKernelFunction* kKernel>
void add_kernel(torch::Library& library, const char* name) {
  library.impl(name, torch::CppFunction::makeFromBoxedFunction<kKernel>());
}

}  // namespace

void register_substitutes(torch::Library& library) {
  add_kernel<substitute<product<false>>>(library, "mm.dtype");
  add_kernel<substitute<product<true>>>(library, "bmm.dtype");
  add_kernel<substitute<sum_with_product<false>>>(library, "addmm.dtype");
  add_kernel<substitute<sum_with_product<true>>>(library, "baddbmm.dtype");
  add_kernel<substitute<into_last_argument<product<false>>>>(library, "mm.dtype_out");
  add_kernel<substitute<into_last_argument<product<true>>>>(library, "bmm.dtype_out");
  add_kernel<substitute<into_last_argument<sum_with_product<false>>>>(library, "addmm.dtype_out");
  add_kernel<substitute<into_last_argument<sum_with_product<true>>>>(library, "baddbmm.dtype_out");
  add_kernel<substitute<softmax_with_cast<false>>>(library, "_softmax");
  add_kernel<substitute<softmax_with_cast<true>>>(library, "_log_softmax");
  add_kernel<substitute<absolute_into>>(library, "abs.out");
  add_kernel<substitute<counts_in_bins>>(library, "histc");
  add_kernel<substitute<sum_of_diagonal>>(library, "trace");
  add_kernel<substitute<fused_lstm_cell>>(library, "_thnn_fused_lstm_cell");
  add_kernel<substitute<fused_gru_cell>>(library, "_thnn_fused_gru_cell");
  for (const char* name : {"_use_cudnn_ctc_loss", "_use_cudnn_ctc_loss.Tensor",
                           "_use_miopen_ctc_loss", "_use_miopen_ctc_loss.Tensor"}) {
    add_kernel<answer_no>(library, name);
  }
}

}  // namespace simcuda
