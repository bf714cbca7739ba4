// The operators behind RunningStats. The state is three tensors, so C++ and Python share all logic.
#include "ops/operator.h"
#include "ops/running_stats_format.h"

namespace rlguard::ops {
namespace {

struct State {
  Input count, mean, var;
};

State read_state(const Call& call, const char* count, const char* mean, const char* var) {
  State state;
  state.mean = call.tensor(mean, Kinds::kFloating);
  state.var = call.tensor_like(var, Kinds::kFloating, state.mean);
  state.count = call.tensor_like(count, Kinds::kInteger, state.mean);
  const at::ScalarType dtype = state.mean.tensor.scalar_type();
  if (dtype != at::kDouble && dtype != at::kFloat) {
    call.refuse(mean, "be float64 or float32", dtype_text(state.mean.tensor));
  }
  if (state.var.tensor.scalar_type() != dtype) {
    call.refuse(var, "have the dtype of the mean", dtype_text(state.var.tensor));
  }
  if (state.count.tensor.scalar_type() != at::kLong) {
    call.refuse(count, "be int64", dtype_text(state.count.tensor));
  }
  return state;
}

State own_state(const Call& call) { return read_state(call, "count", "mean", "var"); }

/// The state that is to join or replace `own`.
State other_state(const Call& call, const State& own) {
  call.tensor_like("other_mean", Kinds::kFloating, own.mean);
  return read_state(call, "other_count", "other_mean", "other_var");
}

Input read_batch(const Call& call, const State& state) {
  Input x = call.tensor("x", Kinds::kNumeric);
  const int64_t leading = x.tensor.dim() - state.mean.tensor.dim();
  if (leading < 0 || x.tensor.sym_sizes().slice(leading) != state.mean.tensor.sym_sizes()) {
    call.refuse_shape(x, "end in the shape of", state.mean);
  }
  return x;
}

/// Adds the job's rows, one for each element of the state, and `other`. The state is only written
/// once nothing can throw.
at::Tensor absorb(Job job, const State& state, const State& other) {
  const auto flat = [&](const Input& input) {
    return input.tensor.defined() && !job.pooled ? Input{input.tensor.reshape({-1})}
                                                 : Input{input.tensor};
  };
  job.float64 = has_float64(state.mean);
  job.row_inputs = {flat(state.count), flat(state.mean), flat(state.var),
                    flat(other.count), flat(other.mean), flat(other.var)};
  job.row_outputs = {per_row_or_pool(job, compute_dtype(job)),
                     per_row_or_pool(job, compute_dtype(job))};
  const at::Tensor used = per_row_or_pool(job, at::kLong);
  (job.pooled ? job.pool_used : job.row_used) = used;
  at::Tensor health = run<math::RunningUpdate>(job);
  state.mean.tensor.copy_(job.row_outputs[0].view_as(state.mean.tensor));
  state.var.tensor.copy_(job.row_outputs[1].view_as(state.mean.tensor));
  state.count.tensor.add_(other.count.tensor.defined() ? other.count.tensor
                                                       : used.view_as(state.mean.tensor));
  return health;
}

Tensors update(const Call& call) {
  const State state = own_state(call);
  const Input x = read_batch(call, state);
  Job job{.guard = call.guard(),
          .pooled = true,
          .mask = call.mask(x),
          .inputs = {x},
          .shown = x.tensor};
  if (job.guard.policy == math::Policy::kPropagate) {
    call.refuse("on_nonfinite", "keep bad values out of the state", "'propagate'");
  }
  if (x.tensor.is_meta()) return {run<math::RunningUpdate>(job)};
  if (state.mean.tensor.dim() == 0) return {absorb(job, state, {})};

  // The formula's rows run down the batch, but the rows that "skip_row" drops lie across it.
  at::Tensor screened;
  if (job.guard.policy == math::Policy::kSkipRow) {
    job.pooled = false;
    job.float64 = has_float64(x);
    job.valid = per_position(x.tensor, at::kBool);
    screened = run<math::Screen>(job);
    job.mask = std::exchange(job.valid, {});
  }
  const auto leading = x.tensor.sizes().slice(0, x.tensor.dim() - state.mean.tensor.dim());
  const at::DimVector sizes{c10::multiply_integers(leading), state.mean.tensor.numel()};
  job.dim = 0;
  job.pooled = false;
  job.inputs[0].tensor = x.tensor.reshape(sizes);
  if (job.mask.defined()) job.mask = job.mask.expand_as(x.tensor).reshape(sizes);
  const at::Tensor health = absorb(job, state, {});
  if (!screened.defined()) return {health};
  screened[kernels::kSaturated].copy_(health[kernels::kSaturated]);
  return {screened};
}

Tensors merge(const Call& call) {
  const State state = own_state(call);
  const State other = other_state(call, state);
  const at::Tensor& mean = state.mean.tensor;
  if (mean.is_meta()) return {};
  const at::Tensor no_batch = new_tensor(mean, {mean.numel(), 0}, mean.scalar_type());
  absorb({.guard = {.reports = false}, .inputs = {{no_batch}}}, state, other);
  return {};
}

Tensors load(const Call& call) {
  const State state = own_state(call);
  const int64_t version = call["version"].toInt();
  if (version != kRunningStatsVersion) {
    call.refuse("version", "be " + std::to_string(kRunningStatsVersion), std::to_string(version));
  }
  const State saved = other_state(call, state);
  if (state.mean.tensor.is_meta()) return {};
  const at::Tensor mean = saved.mean.tensor.to(state.mean.tensor.scalar_type());
  const at::Tensor var = saved.var.tensor.to(state.mean.tensor.scalar_type());
  const at::Tensor& count = saved.count.tensor;
  const auto require = [&](const at::Tensor& holds, const char* name, const char* expected) {
    if (!holds.all().item<bool>()) call.refuse(name, expected, "a damaged state");
  };
  require(count.ge(0), "count", "be at least 0");
  require(mean.isfinite(), "mean", "be finite");
  require(var.isfinite().logical_and(var.ge(0)), "var", "be finite and at least 0");
  require(count.gt(0).logical_or(mean.eq(0).logical_and(var.eq(0))), "mean and var",
          "be 0 where count is 0");
  state.count.tensor.copy_(count);
  state.mean.tensor.copy_(mean);
  state.var.tensor.copy_(var);
  return {};
}

at::ScalarType result_dtype(const Job& job) {
  return has_float64(job.inputs[0]) ? at::kDouble : at::kFloat;
}

Job normalize_job(const Call& call) {
  const State state = own_state(call);
  const Input x = read_batch(call, state);
  const auto aligned = [&](const Input& input) {
    return Input{input.tensor.expand_symint(x.tensor.sym_sizes())};
  };
  return {.guard = call.guard(),
          .float64 = has_float64({x, state.mean}),
          .mask = call.mask(x),
          .inputs = {x, aligned(state.count), aligned(state.mean), aligned(state.var)}};
}

math::RunningScaleParams normalize_params(const Call& call, const Job& job) {
  return {call.number("eps", kFiniteNonNegative), call.bound("clip", kPositive),
          largest_of(result_dtype(job))};
}

Tensors normalize_forward(const Call& call) {
  const Job job = normalize_job(call);
  return run_guarded<math::RunningNormalize>(job, normalize_params(call, job), result_dtype(job));
}

Tensors normalize_backward(const Call& call) {
  Job job = normalize_job(call);
  job.inputs.push_back(call.gradient(0));
  return run_gradient<math::RunningNormalizeGradient>(job, normalize_params(call, job),
                                                      {call.gradient_for(0, job.inputs[0])});
}

}  // namespace

Operators running_stats_operators() {
  const std::string state = "Tensor(a!) count, Tensor(b!) mean, Tensor(c!) var, ";
  const std::string other = "Tensor other_count, Tensor other_mean, Tensor other_var";
  return {
      {"running_stats_update", state + "Tensor x, Tensor? mask=None, *, str on_nonfinite='skip'",
       "Tensor", update},
      {"running_stats_merge", state + other, "()", merge},
      {"_running_stats_load", state + other + ", int version", "()", load},
      {"running_stats_normalize",
       "Tensor x, Tensor count, Tensor mean, Tensor var, Tensor? mask=None, *, float eps=1e-08, "
       "float? clip=None, str on_nonfinite='skip'",
       kGuardedResult,
       normalize_forward,
       {normalize_backward}},
  };
}

}  // namespace rlguard::ops
