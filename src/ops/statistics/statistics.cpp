#include "generated/statistics.h"
#include "rlguard/math/formulas/statistics/log_sum_exp.h"
#include "rlguard/math/formulas/statistics/statistics.h"
#include "runtime/composite.h"
#include "runtime/packing.h"

namespace rlguard::ops {
namespace {

/// Runs a formula, and gives its row outputs and the health.
template <class F>
Tensors run_reduced(Job job, const typename F::Params& params = {}) {
  add_row_outputs(job, F::kRowOutputs);
  Tensors results(job.row_outputs.begin(), job.row_outputs.end());
  results.push_back(run<F>(job, params));
  return results;
}

Job job_of_two(const Call& call, const Input& x, const Input& y) {
  return {.guard = call.guard(),
          .float64 = has_float64({x, y}),
          .pooled = true,
          .by_position = true,
          .mask = call.mask(x),
          .inputs = {x, y},
          .group = call.group()};
}

}  // namespace

Tensors forward(const MaskedStatsCall& call) {
  Job job = job_along(call, call.x, call.dim);
  const at::Tensor count = per_row_or_pool(job, at::kLong);
  (job.pooled ? job.pool_used : job.row_used) = count;
  Tensors results = run_reduced<math::Stats>(std::move(job), {call.correction});
  results.insert(results.end() - 1, count);
  return results;
}

Tensors backward(const MaskedStatsCall& call) {
  Job job = job_along(call, call.x, call.dim);
  for (int k = 0; k < math::StatsGradient::kRowInputs; ++k)
    job.row_inputs.push_back(call.gradient(k));
  const bool extremes = job.row_inputs[4].tensor.defined() || job.row_inputs[5].tensor.defined();
  return run_gradient<math::StatsGradient>(job, {{call.correction}, extremes},
                                           {call.gradient_for(0, call.x)});
}

Tensors forward(const MaskedMeanCall& call) {
  return run_reduced<math::Mean>(job_along(call, call.x, call.dim));
}

Tensors backward(const MaskedMeanCall& call) {
  Job job = job_along(call, call.x, call.dim);
  job.row_inputs = {call.gradient(0)};
  return run_gradient<math::MeanGradient>(job, {}, {call.gradient_for(0, call.x)});
}

Tensors differentiable_backward(const MaskedMeanCall& call, UnitGradients unit_gradients) {
  at::Tensor incoming = call.gradient(0).tensor;
  if (const at::Tensor offsets = call.offsets(); incoming.defined() && call.dim.has_value()) {
    incoming = offsets.defined()
                   ? incoming.index_select(
                         0, rows_of_positions(offsets.to(at::kLong), call.x.tensor.numel()))
                   : incoming.unsqueeze(*call.dim);
  }
  return {scaled_gradient(unit_gradients()[0], incoming)};
}

Tensors forward(const MaskedLogsumexpCall& call) {
  Job job = job_along(call, call.x, call.dim);
  add_row_outputs(job, 1);
  const at::Tensor sums =
      job.pooled ? new_tensor(job.data(), {2}, compute_dtype(job)) : stacked_per_row(job, 2);
  job.row_outputs.append({row_of(sums, 0), row_of(sums, 1)});
  return {job.row_outputs[0], run<math::LogSumExp>(job), sums};
}

Tensors backward(const MaskedLogsumexpCall& call) {
  Job job = job_along(call, call.x, call.dim);
  job.pooled = false;
  job.group = {};
  add_row_inputs(job, call.saved(0));
  job.row_inputs.push_back(call.gradient(0));
  return run_gradient<math::LogSumExpGradient>(job, {}, {call.gradient_for(0, call.x)});
}

Tensors forward(const ExplainedVarianceCall& call) {
  return run_reduced<math::ExplainedVariance>(job_of_two(call, call.predictions, call.targets));
}

Tensors forward(const PearsonCall& call) {
  return run_reduced<math::Pearson>(job_of_two(call, call.x, call.y));
}

Tensors backward(const PearsonCall& call) {
  Job job = job_of_two(call, call.x, call.y);
  job.row_inputs = {call.gradient(0)};
  return run_gradient<math::PearsonGradient>(
      job, {}, {call.gradient_for(0, call.x), call.gradient_for(1, call.y)});
}

}  // namespace rlguard::ops
