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

State named_state(const Call& call) { return read_state(call, "count", "mean", "var"); }

Input read_batch(const Call& call, const State& state) {
  Input x = call.tensor("x", Kinds::kNumeric);
  const int64_t leading = x.tensor.dim() - state.mean.tensor.dim();
  if (leading < 0 || x.tensor.sym_sizes().slice(leading) != state.mean.tensor.sym_sizes()) {
    call.refuse_shape(x, "end in the shape of", {state.mean.tensor, "this object"});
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
  const at::Tensor& count = state.count.tensor;
  const at::Tensor more = other.count.tensor.defined() ? other.count.tensor : used.view_as(count);
  count.add_(more.minimum(count.neg().add(INT64_MAX)));  // It stops there.
  return health;
}

Tensors update(const Call& call) {
  const State state = named_state(call);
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

  // The formula's rows run down the batch, but those of the health and of "skip_row" lie across it.
  job.pooled = false;
  job.float64 = has_float64(x);
  if (job.guard.policy == math::Policy::kSkipRow) job.valid = per_position(x.tensor, at::kBool);
  const at::Tensor screened = run<math::Screen>(job);
  if (job.valid.defined()) job.mask = std::exchange(job.valid, {});
  const auto leading = x.tensor.sizes().slice(0, x.tensor.dim() - state.mean.tensor.dim());
  const at::DimVector sizes{c10::multiply_integers(leading), state.mean.tensor.numel()};
  job.dim = 0;
  job.inputs[0].tensor = x.tensor.reshape(sizes);
  if (job.mask.defined()) job.mask = job.mask.expand_as(x.tensor).reshape(sizes);
  const at::Tensor health = absorb(job, state, {});

  screened[kernels::kSaturated].copy_(health[kernels::kSaturated]);
  return {screened};
}

Tensors merge(const Call& call) {
  const State state = named_state(call);
  const Input other_mean{call.tensor("other_mean", Kinds::kFloating).tensor, "other"};
  if (other_mean.tensor.sym_sizes() != state.mean.tensor.sym_sizes()) {
    call.refuse_shape(other_mean, "have the shape of", {state.mean.tensor, "this object"});
  }
  const State other = read_state(call, "other_count", "other_mean", "other_var");
  const at::Tensor& mean = state.mean.tensor;
  if (mean.is_meta()) return {};
  const at::Tensor no_batch = new_tensor(mean, {mean.numel(), 0}, mean.scalar_type());
  absorb({.guard = {.reports = false}, .inputs = {{no_batch}}}, state, other);
  return {};
}

/// Here "count", "mean" and "var" are the saved tensors, so that errors name the user's own keys.
Tensors load(const Call& call) {
  const State state = read_state(call, "own_count", "own_mean", "own_var");
  const int64_t version = call["version"].toInt();
  if (version != kRunningStatsVersion) {
    call.refuse("version", "be " + std::to_string(kRunningStatsVersion), std::to_string(version));
  }
  call.tensor_like("mean", Kinds::kFloating, {state.mean.tensor, "this object"});
  const State saved = named_state(call);
  if (state.mean.tensor.is_meta()) return {};
  const at::Tensor mean = saved.mean.tensor.to(state.mean.tensor.scalar_type());
  const at::Tensor var = saved.var.tensor.to(state.mean.tensor.scalar_type());
  const at::Tensor& count = saved.count.tensor;
  const auto require = [&](const Input& input, const at::Tensor& holds, const char* expected) {
    const at::Tensor wrong = input.tensor.masked_select(holds.logical_not());
    if (wrong.numel() > 0) call.refuse(input.name, expected, c10::str(wrong[0].item<double>()));
  };
  require(saved.count, count.ge(0), "be at least 0");
  require(saved.mean, mean.isfinite(), "be finite");
  require(saved.var, var.isfinite().logical_and(var.ge(0)), "be finite and at least 0");
  for (const Input& moment : {saved.mean, saved.var}) {
    require(moment, count.gt(0).logical_or(moment.tensor.eq(0)), "be 0 where count is 0");
  }
  state.count.tensor.copy_(count);
  state.mean.tensor.copy_(mean);
  state.var.tensor.copy_(var);
  return {};
}

at::ScalarType result_dtype(const Job& job) {
  return has_float64(job.inputs[0]) ? at::kDouble : at::kFloat;
}

Job normalize_job(const Call& call) {
  const State state = named_state(call);
  const Input x = read_batch(call, state);
  const auto aligned = [&](const Input& input) {
    return Input{input.tensor.expand_symint(x.tensor.sym_sizes())};
  };
  return {.guard = call.guard(),
          .float64 = has_float64({x, state.mean}),
          .by_position = true,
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
  return {
      {"running_stats_update", state + "Tensor x, Tensor? mask=None, *, str on_nonfinite='guard'",
       "Tensor health", update},
      {"running_stats_merge", state + "Tensor other_count, Tensor other_mean, Tensor other_var",
       "()", merge},
      {"_running_stats_load",
       "Tensor(a!) own_count, Tensor(b!) own_mean, Tensor(c!) own_var, Tensor count, Tensor mean, "
       "Tensor var, int version",
       "()", load},
      {"running_stats_normalize",
       "Tensor x, Tensor count, Tensor mean, Tensor var, Tensor? mask=None, *, float eps=1e-08, "
       "float? clip=None, str on_nonfinite='guard'",
       kGuardedResult,
       normalize_forward,
       {normalize_backward}},
  };
}

}  // namespace rlguard::ops
