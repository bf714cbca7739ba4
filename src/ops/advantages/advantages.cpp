#include "generated/advantages.h"
#include "ops/advantages/episodes.h"
#include "rlguard/math/formulas/advantages/advantages.h"
#include "runtime/faults.h"
#include "runtime/packing.h"

namespace rlguard::ops {
namespace {

using Slots = math::Trace;

Input aligned_bootstrap(const Call& call, const Input& original, const Input& rewards,
                        int64_t dim) {
  Input bootstrap = original;
  if (!bootstrap.tensor.defined() || bootstrap.tensor.dim() == 0) return bootstrap;
  c10::SymDimVector sizes(rewards.tensor.sym_sizes());
  bootstrap.per_row = call.offsets().defined();
  if (bootstrap.per_row) {
    sizes = {call.offsets().sym_numel() - 1, 1};
    dim = 1;
  }
  if (!sizes.empty()) sizes[dim] = 1;
  if (bootstrap.tensor.dim() == std::ssize(sizes) - 1 && dim < bootstrap.tensor.dim()) {
    bootstrap.insert_dim(dim);
  }
  const auto given = bootstrap.tensor.sym_sizes();
  const c10::SymIntArrayRef wanted(sizes);
  if (given != wanted &&
      (sizes.empty() || dim + 1 != std::ssize(sizes) || given != wanted.slice(0, dim))) {
    call.refuse_shape(original, "hold one value for each row of", rewards);
  }
  return bootstrap;
}

Input for_each_row(const Input& bootstrap, int64_t dim) {
  const at::Tensor& given = bootstrap.tensor;
  const bool has_dim = given.defined() && !bootstrap.per_row && given.dim() > dim;
  return {has_dim ? given.squeeze(dim) : given, nullptr, bootstrap.fill};
}

/// What math::WidenedGae lacks.
struct Extras {
  Input log_probs, behavior_log_probs, done, terminated, next_values;
};

/// Flags at masked steps may hold anything.
void check_episode_flags(const Call& call, const Input& flags, const at::Tensor& mask,
                         int argument) {
  const at::Tensor& given = flags.tensor;
  if (!given.defined() || given.is_meta() || !given.is_signed()) return;
  call.check_flags(mask.defined() ? given.masked_fill(mask.logical_not(), 0) : given, argument);
}

void check_time_limits(const Call& call, const Job& job, const Extras& extras) {
  const at::Tensor &done = extras.done.tensor, &terminated = extras.terminated.tensor;
  if (!done.defined() || done.is_same(terminated) || extras.next_values.tensor.defined()) return;
  if (Episodes::shows_no_time_limit(job)) return;
  call.check_flags(Episodes(job, false).open_time_limits().to(at::kChar).neg(),
                   kernels::Culprit::kTimeLimit);
}

bool is_widened(const Job& job) { return !job.float64 && backend_for(job.data()) != nullptr; }

/// Each pass but the last only extends the advantages.
at::Tensor run_in_passes(Job job, math::TraceParams params) {
  job.has_stand_ins = false;
  Job inner = job;
  const bool drops = job.guard.policy == math::Policy::kSkipRow;
  inner.guard = {.policy = drops ? job.guard.policy : math::Policy::kSkip, .reports = false};
  inner.valid.reset();
  math::TraceParams earlier = params;
  earlier.gives_parts = true;
  earlier.steps = math::kMostStepsInPass;
  const at::ScalarType dtype = can_widen_sums(job) ? at::kDouble : compute_dtype(job);
  earlier.largest = largest_of(dtype);
  for (; params.steps > earlier.steps; params.steps -= earlier.steps) {
    inner.outputs = {per_position(job.data(), dtype), per_position(job.data(), dtype)};
    run<math::SplitTrace>(inner, earlier);
    for (const int k : {0, 1})
      job.inputs[Slots::kLogP + k] = inner.inputs[Slots::kLogP + k] = {inner.outputs[k]};
  }
  return run<math::SplitTrace>(job, params);
}

at::Tensor run_general(const Job& job, const math::TraceParams& params) {
  if (params.steps > math::kMostStepsInPass && !job.data().is_meta())
    return run_in_passes(job, params);
  return is_widened(job) ? run<math::WidenedTrace>(job, params)
                         : run<math::SplitTrace>(job, params);
}

at::Tensor run_episodes(Job job, const math::TraceParams& params) {
  const Guard guard = job.guard;
  const bool drops = guard.policy == math::Policy::kGuard;
  job.guard.raises = false;
  if (reads_without_waiting(job.data())) {
    at::Tensor health = run_general(job, params);
    if (health.const_data_ptr<int64_t>()[kernels::kBad] == 0) return health;
  }
  job.guard = guard;
  const Episodes episodes(job, params.has_next_values);
  Job repaired = episodes.without_unused_values();
  if (guard.policy == math::Policy::kSkip) episodes.keep_ends(repaired);
  const at::Tensor dropped = drops ? episodes.drop_bad_episodes(repaired) : at::Tensor();
  at::Tensor health = run_general(repaired, params);
  // A wrong call keeps nothing.
  if (drops) health[kernels::kKept].add_(dropped.mul(health[kernels::kKept].gt(0)));
  return health;
}

template <class C>
Tensors run_trace(const C& call, const Input& values, const Input& given_bootstrap,
                  const Extras& extras, math::TraceParams params) {
  const Input& rewards = call.rewards;
  const int64_t dim = call.dim.value_or(0);
  const Input bootstrap = aligned_bootstrap(call, given_bootstrap, rewards, dim);
  const auto& [log_probs, behavior, done, terminated, next_values] = extras;
  Job job{.guard = call.guard(),
          .float64 = has_float64({rewards, values, log_probs, behavior, next_values, bootstrap}),
          .dim = dim,
          .mask = call.mask(rewards),
          .inputs = {rewards, values}};
  const bool is_general = params.off_policy || params.has_next_values ||
                          terminated.tensor.defined() || params.steps > math::kMostStepsInPass ||
                          !is_widened(job);
  if (is_general) job.inputs.append({log_probs, behavior, done, terminated, next_values});
  job.inputs.push_back(bootstrap);
  job.row_inputs = {for_each_row(bootstrap, dim)};
  job = packed(call, std::move(job));

  params.largest = largest_of(compute_dtype(job));
  job.outputs = {per_position(job.data(), compute_dtype(job)),
                 per_position(job.data(), compute_dtype(job))};
  job.valid = per_position(job.data(), at::kBool);
  check_episode_flags(call, done, job.mask, kernels::Culprit::kDone);
  if (!terminated.tensor.is_same(done.tensor))
    check_episode_flags(call, terminated, job.mask, kernels::Culprit::kTerminated);
  if (has_float64({done, terminated}) && !job.data().is_meta()) {
    // In float32 work, a huge flag would be infinite.
    for (const int k : {Slots::kDone, Slots::kTerminated}) {
      if (at::Tensor& flags = job.inputs[k].tensor; flags.defined()) flags = flags.ne(0);
    }
  }
  const bool has_episodes =
      terminated.tensor.defined() && !job.data().is_meta() && job.data().numel() > 0;
  if (has_episodes) check_time_limits(call, job, extras);
  const auto run_under = [&](math::Policy policy) {
    // Without episodes, each row is one.
    job.guard.policy =
        policy == math::Policy::kGuard && !has_episodes ? math::Policy::kSkipRow : policy;
    if (has_episodes) return run_episodes(job, params);
    return is_general ? run_general(job, params) : run<math::WidenedGae>(job, params);
  };
  const math::Policy policy = job.guard.policy;
  // The counts are those of "skip", but a propagated NaN hides that a result would saturate.
  const at::Tensor skipped =
      policy == math::Policy::kPropagate ? run_under(math::Policy::kSkip) : at::Tensor();
  const at::Tensor health = run_under(policy);
  if (skipped.defined()) health[kernels::kSaturated].copy_(skipped[kernels::kSaturated]);
  return {job.outputs[0], job.outputs[1], job.valid, health};
}

template <class C>
Tensors run_with_values(const C& call, const Input& values, const Input& bootstrap, Extras extras,
                        math::TraceParams params) {
  extras.done = call.done;
  extras.terminated = call.terminated.tensor.defined() ? call.terminated : call.done;
  extras.next_values = call.next_values;
  params.gamma = call.gamma;
  params.lam = call.lam;
  params.has_next_values = call.next_values.tensor.defined();
  if (params.has_next_values && bootstrap.tensor.defined())
    call.refuse("bootstrap", "be left out when there are next_values", "both");
  return run_trace(call, values, bootstrap, extras, params);
}

}  // namespace

Tensors forward(const GaeCall& call) {
  constexpr int64_t kMostSteps = 1024;  // The time grows with them.
  if (const int64_t steps = call.steps.value_or(1); steps < 1 || steps > kMostSteps)
    call.refuse("steps", c10::str("be from 1 to ", kMostSteps), std::to_string(steps));
  return run_with_values(call, call.values, call.bootstrap, {},
                         {.steps = static_cast<int>(call.steps.value_or(0))});
}

Tensors forward(const DiscountedReturnsCall& call) {
  return run_trace(call, constant(0), call.bootstrap, {.done = call.done, .terminated = call.done},
                   {.gamma = call.gamma, .lam = 1});
}

Tensors forward(const VtraceCall& call) {
  math::TraceParams params{};
  params.off_policy = true;
  params.rho_bar = call.rho_bar;
  params.c_bar = call.c_bar;
  params.rho_pg_bar = call.rho_pg_bar;
  params.clamp = call.clamp;
  return run_with_values(call, call.values, call.bootstrap,
                         {call.log_probs, call.behavior_log_probs}, params);
}

Tensors forward(const RetraceCall& call) {
  return run_with_values(call, call.q_values, constant(0),
                         {call.log_probs, call.behavior_log_probs},
                         {.off_policy = true, .clamp = call.clamp, .retrace = true});
}

}  // namespace rlguard::ops
