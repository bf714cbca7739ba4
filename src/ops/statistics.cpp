#include "ops/operator.h"

namespace rlguard::ops {

Job job_along_dim(const Call& call, Kinds kinds) {
  const Input x = call.tensor("x", kinds);
  const std::optional<int64_t> dim = call.dim(x);
  return packed(call, {.guard = call.guard(),
                       .float64 = has_float64(x),
                       .dim = dim.value_or(-1),
                       .pooled = !dim.has_value(),
                       .by_position = !dim.has_value(),
                       .mask = call.mask(x),
                       .inputs = {x}});
}

Job job_along_dim_or_ranks(const Call& call) {
  Job job = job_along_dim(call, Kinds::kNumeric);
  if (!job.pooled && !call["group"].isNone()) {
    call.refuse("dim", "be left out when there is a group", std::to_string(call["dim"].toInt()));
  }
  job.group = call.group();
  return job;
}

namespace {

/// Runs a formula, and gives its row outputs and the health.
template <class F>
Tensors run_reduced(Job job, const typename F::Params& params = {}) {
  for (int k = 0; k < F::kRowOutputs; ++k) {
    job.row_outputs.push_back(per_row_or_pool(job, compute_dtype(job)));
  }
  Tensors results(job.row_outputs.begin(), job.row_outputs.end());
  results.push_back(run<F>(job, params));
  return results;
}

math::StatsParams stats_params(const Call& call) {
  return {call.number("correction", kFiniteNonNegative)};
}

Tensors stats_forward(const Call& call) {
  Job job = job_along_dim_or_ranks(call);
  const at::Tensor count = per_row_or_pool(job, at::kLong);
  (job.pooled ? job.pool_used : job.row_used) = count;
  Tensors results = run_reduced<math::Stats>(job, stats_params(call));
  results.insert(results.end() - 1, count);
  return results;
}

Tensors stats_backward(const Call& call) {
  Job job = job_along_dim_or_ranks(call);
  for (int k = 0; k < math::StatsGradient::kRowInputs; ++k)
    job.row_inputs.push_back(call.gradient(k));
  const bool extremes = job.row_inputs[4].tensor.defined() || job.row_inputs[5].tensor.defined();
  return run_gradient<math::StatsGradient>(job, {stats_params(call), extremes},
                                           {call.gradient_for(0, job.inputs[0])});
}

Tensors mean_forward(const Call& call) {
  return run_reduced<math::Mean>(job_along_dim_or_ranks(call));
}

Tensors mean_backward(const Call& call) {
  Job job = job_along_dim_or_ranks(call);
  job.row_inputs = {call.gradient(0)};
  return run_gradient<math::MeanGradient>(job, {}, {call.gradient_for(0, job.inputs[0])});
}

Job pearson_job(const Call& call) {
  const Input x = call.tensor("x", Kinds::kNumeric);
  const Input y = call.tensor_like("y", Kinds::kNumeric, x);
  return {.guard = call.guard(),
          .float64 = has_float64({x, y}),
          .pooled = true,
          .by_position = true,
          .mask = call.mask(x),
          .inputs = {x, y},
          .group = call.group()};
}

Tensors pearson_forward(const Call& call) { return run_reduced<math::Pearson>(pearson_job(call)); }

Tensors pearson_backward(const Call& call) {
  Job job = pearson_job(call);
  job.row_inputs = {call.gradient(0)};
  return run_gradient<math::PearsonGradient>(
      job, {}, {call.gradient_for(0, job.inputs[0]), call.gradient_for(1, job.inputs[1])});
}

}  // namespace

Operators statistics_operators() {
  return {
      {"masked_stats",
       "Tensor x, Tensor? mask=None, *, int? dim=None, float correction=1.0, str "
       "on_nonfinite='guard'" +
           offsets_argument() + group_argument(),
       "(Tensor sum, Tensor mean, Tensor var, Tensor std, Tensor min, Tensor max, Tensor count, "
       "Tensor health)",
       stats_forward,
       {.kernel = stats_backward, .outputs = math::Stats::kRowOutputs}},
      {"masked_mean",
       "Tensor x, Tensor? mask=None, *, int? dim=None, str on_nonfinite='guard'" +
           offsets_argument() + group_argument(),
       kReducedResult,
       mean_forward,
       {mean_backward}},
      {"pearson",
       "Tensor x, Tensor y, Tensor? mask=None, *, str on_nonfinite='guard'" + group_argument(),
       kReducedResult,
       pearson_forward,
       {.kernel = pearson_backward, .inputs = 2}},
  };
}

}  // namespace rlguard::ops
