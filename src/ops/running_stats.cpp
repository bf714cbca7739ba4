// The operators behind RunningStats. The state is three tensors, so C++ and Python share all logic.
#include <ATen/ops/rsub.h>

#include "generated/running_stats.h"
#include "ops/running_stats_format.h"
#include "rlguard/math/formulas/running_stats.h"
#include "rlguard/math/formulas/screen.h"

namespace rlguard::ops {
namespace {

struct State {
  Input count, mean, var;
};

State checked(const Call& call, State state) {
  const at::ScalarType dtype = state.mean.tensor.scalar_type();
  if (dtype != at::kDouble && dtype != at::kFloat) {
    call.refuse(state.mean.name, "be float64 or float32", dtype_text(state.mean.tensor));
  }
  if (state.var.tensor.scalar_type() != dtype) {
    call.refuse(state.var.name, "have the dtype of the mean", dtype_text(state.var.tensor));
  }
  if (state.count.tensor.scalar_type() != at::kLong) {
    call.refuse(state.count.name, "be int64", dtype_text(state.count.tensor));
  }
  return state;
}

template <class C>
State state_of(const C& call) {
  return checked(call, {call.count, call.mean, call.var});
}

void check_batch(const Call& call, const Input& x, const State& state) {
  const int64_t leading = x.tensor.dim() - state.mean.tensor.dim();
  if (leading < 0 || x.tensor.sym_sizes().slice(leading) != state.mean.tensor.sym_sizes()) {
    call.refuse_shape(x, "end in the shape of", {state.mean.tensor, "this object"});
  }
}

/// Adds the job's rows, one for each element of the state, and `other`. The state is only written
/// once nothing can throw.
at::Tensor absorb(Job job, const State& state, const State& other) {
  const auto flat = [&](const Input& input) {
    return input.tensor.defined() && !job.pooled
               ? Input{reshaped(input.tensor, {input.tensor.numel()})}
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
  state.mean.tensor.copy_(reshaped(job.row_outputs[0], state.mean.tensor.sizes()));
  state.var.tensor.copy_(reshaped(job.row_outputs[1], state.mean.tensor.sizes()));
  const at::Tensor& count = state.count.tensor;
  const at::Tensor more =
      other.count.tensor.defined() ? other.count.tensor : reshaped(used, count.sizes());
  count.add_(more.minimum(at::rsub(count, INT64_MAX)));  // It stops there.
  return health;
}

at::ScalarType result_dtype(const Job& job) {
  return has_float64(job.inputs[0]) ? at::kDouble : at::kFloat;
}

Job normalize_job(const RunningStatsNormalizeCall& call) {
  const State state = state_of(call);
  const Input& x = call.x;
  check_batch(call, x, state);
  const auto aligned = [&](const Input& input) {
    const at::Tensor& own = input.tensor;
    return Input{own.dim() == 0 ? own : own.expand_symint(x.tensor.sym_sizes())};
  };
  return {.guard = call.guard(),
          .float64 = has_float64({x, state.mean}),
          .by_position = true,
          .mask = call.mask(x),
          .inputs = {x, aligned(state.count), aligned(state.mean), aligned(state.var)}};
}

math::RunningScaleParams normalize_params(const RunningStatsNormalizeCall& call, const Job& job) {
  return {call.eps, call.clip, largest_of(result_dtype(job))};
}

}  // namespace

Tensors forward(const RunningStatsUpdateCall& call) {
  const State state = state_of(call);
  const Input& x = call.x;
  check_batch(call, x, state);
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
  job.inputs[0].tensor = reshaped(x.tensor, sizes);
  if (job.mask.defined()) job.mask = job.mask.expand_as(x.tensor).reshape(sizes);
  const at::Tensor health = absorb(job, state, {});

  row_of(screened, kernels::kSaturated).copy_(row_of(health, kernels::kSaturated));
  return {screened};
}

Tensors forward(const RunningStatsMergeCall& call) {
  const State state = state_of(call);
  const Input other_mean{call.other_mean.tensor, "other"};
  if (other_mean.tensor.sym_sizes() != state.mean.tensor.sym_sizes()) {
    call.refuse_shape(other_mean, "have the shape of", {state.mean.tensor, "this object"});
  }
  const State other = checked(call, {call.other_count, call.other_mean, call.other_var});
  const at::Tensor& mean = state.mean.tensor;
  if (mean.is_meta()) return {};
  const at::Tensor no_batch = new_tensor(mean, {mean.numel(), 0}, mean.scalar_type());
  absorb({.guard = {.reports = false}, .inputs = {{no_batch}}}, state, other);
  return {};
}

Tensors forward(const RunningStatsLoadCall& call) {
  const State state = checked(call, {call.own_count, call.own_mean, call.own_var});
  if (call.version != kRunningStatsVersion) {
    call.refuse("version", "be " + std::to_string(kRunningStatsVersion),
                std::to_string(call.version));
  }
  const auto read = [&](const char* name, Kinds kinds, const at::Tensor& given, const Input& like) {
    return call.shaped_like(call.tensor(name, kinds, given), like);
  };
  const Input lead = read("mean", Kinds::kFloating, call.mean, {state.mean.tensor, "this object"});
  const State saved = checked(call, {read("count", Kinds::kInteger, call.count, lead), lead,
                                     read("var", Kinds::kFloating, call.var, lead)});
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

Tensors forward(const RunningStatsNormalizeCall& call) {
  const Job job = normalize_job(call);
  return run_guarded<math::RunningNormalize>(job, normalize_params(call, job), result_dtype(job));
}

Tensors backward(const RunningStatsNormalizeCall& call) {
  Job job = normalize_job(call);
  job.inputs.push_back(call.gradient(0));
  return run_gradient<math::RunningNormalizeGradient>(job, normalize_params(call, job),
                                                      {call.gradient_for(0, job.inputs[0])});
}

}  // namespace rlguard::ops
