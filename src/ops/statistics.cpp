#include "generated/statistics.h"
#include "rlguard/math/formulas/statistics.h"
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

Job pearson_job(const PearsonCall& call) {
  return {.guard = call.guard(),
          .float64 = has_float64({call.x, call.y}),
          .pooled = true,
          .by_position = true,
          .mask = call.mask(call.x),
          .inputs = {call.x, call.y},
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

Tensors forward(const PearsonCall& call) { return run_reduced<math::Pearson>(pearson_job(call)); }

Tensors backward(const PearsonCall& call) {
  Job job = pearson_job(call);
  job.row_inputs = {call.gradient(0)};
  return run_gradient<math::PearsonGradient>(
      job, {}, {call.gradient_for(0, call.x), call.gradient_for(1, call.y)});
}

}  // namespace rlguard::ops
