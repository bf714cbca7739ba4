#include "ops/episodes.h"
#include "ops/operator.h"

namespace rlguard::ops {
namespace {

constexpr Range kShare{0, 1, false, "from 0 to 1"};

Input optional_like(const Call& call, const char* name, const Input& rewards) {
  return call[name].isNone() ? constant(0) : call.tensor_like(name, Kinds::kNumeric, rewards);
}

Input read_bootstrap(const Call& call, const Input& rewards, int64_t dim) {
  if (call["bootstrap"].isNone()) return constant(0);
  Input bootstrap = call.tensor("bootstrap", Kinds::kNumeric);
  if (bootstrap.tensor.dim() == 0) return bootstrap;
  c10::SymDimVector sizes(rewards.tensor.sym_sizes());
  bootstrap.per_row = !call["offsets"].isNone();
  if (bootstrap.per_row) {
    sizes = {call.tensor("offsets", Kinds::kInteger).tensor.sym_numel() - 1, 1};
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
    call.refuse_shape(call.tensor("bootstrap", Kinds::kNumeric), "hold one value for each row of",
                      rewards);
  }
  return bootstrap;
}

/// The inputs that only math::Trace<true> has.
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
  call.check_flags(Episodes(job, false).open_time_limits().to(at::kChar).neg(),
                   kernels::Culprit::kTimeLimit);
}

at::Tensor run_episodes(Job job, const math::TraceParams& params) {
  const Guard guard = job.guard;
  const bool drops = guard.policy == math::Policy::kGuard;
  job.guard.raises = false;
  if (reads_without_waiting(job.data())) {
    at::Tensor health = run<math::Trace<true>>(job, params);
    if (health.const_data_ptr<int64_t>()[kernels::kBad] == 0) return health;
  }
  job.guard = guard;
  const Episodes episodes(job, params.has_next_values);
  Job repaired = episodes.without_unused_values();
  if (guard.policy == math::Policy::kSkip) episodes.keep_ends(repaired);
  const at::Tensor dropped = drops ? episodes.drop_bad_episodes(repaired) : at::Tensor();
  at::Tensor health = run<math::Trace<true>>(repaired, params);
  // A wrong call keeps nothing.
  if (drops) health[kernels::kKept].add_(dropped.mul(health[kernels::kKept].gt(0)));
  return health;
}

Tensors run_trace(const Call& call, const Input& rewards, const Input& values, const Extras& extras,
                  math::TraceParams params) {
  const int64_t dim = call.dim(rewards).value_or(0);
  const Input bootstrap = read_bootstrap(call, rewards, dim);
  const auto& [log_probs, behavior, done, terminated, next_values] = extras;
  const bool is_general =
      params.off_policy || params.has_next_values || terminated.tensor.defined();
  Job job{.guard = call.guard(),
          .float64 = has_float64({rewards, values, log_probs, behavior, next_values, bootstrap}),
          .dim = dim,
          .mask = call.mask(rewards),
          .inputs = {rewards, values}};
  if (is_general) job.inputs.append({log_probs, behavior, done, terminated, next_values});
  job.inputs.push_back(bootstrap);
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
    for (const int k : {math::Trace<true>::kDone, math::Trace<true>::kTerminated}) {
      if (at::Tensor& flags = job.inputs[k].tensor; flags.defined()) flags = flags.ne(0);
    }
  }
  at::Tensor health;
  if (terminated.tensor.defined() && !job.data().is_meta() && job.data().numel() > 0) {
    check_time_limits(call, job, extras);
    health = run_episodes(job, params);
  } else {
    // Each row is one episode.
    if (job.guard.policy == math::Policy::kGuard) job.guard.policy = math::Policy::kSkipRow;
    health =
        is_general ? run<math::Trace<true>>(job, params) : run<math::Trace<false>>(job, params);
  }
  return {job.outputs[0], job.outputs[1], job.valid, health};
}

math::TraceParams read_episodes(const Call& call, const Input& rewards, Extras& extras) {
  extras.done = optional_like(call, "done", rewards);
  extras.terminated =
      call["terminated"].isNone() ? extras.done : optional_like(call, "terminated", rewards);
  extras.next_values = optional_like(call, "next_values", rewards);
  const bool has_next_values = extras.next_values.tensor.defined();
  if (has_next_values && !call["bootstrap"].isNone())
    call.refuse("bootstrap", "be left out when there are next_values", "both");
  return {.gamma = call.number("gamma", kShare),
          .lam = call.number("lam", kShare),
          .has_next_values = has_next_values};
}

Tensors gae(const Call& call) {
  const Input rewards = call.tensor("rewards", Kinds::kNumeric);
  const Input values = call.tensor_like("values", Kinds::kNumeric, rewards);
  Extras extras;
  const math::TraceParams params = read_episodes(call, rewards, extras);
  return run_trace(call, rewards, values, extras, params);
}

Tensors discounted_returns(const Call& call) {
  const Input rewards = call.tensor("rewards", Kinds::kNumeric);
  const Input done = optional_like(call, "done", rewards);
  return run_trace(call, rewards, constant(0), {.done = done, .terminated = done},
                   {.gamma = call.number("gamma", kShare), .lam = 1});
}

Tensors vtrace(const Call& call) {
  const Input rewards = call.tensor("rewards", Kinds::kNumeric);
  const Input values = call.tensor_like("values", Kinds::kNumeric, rewards);
  Extras extras;
  math::TraceParams params = read_episodes(call, rewards, extras);
  extras.log_probs = call.tensor_like("log_probs", Kinds::kFloating, rewards);
  extras.behavior_log_probs = call.tensor_like("behavior_log_probs", Kinds::kFloating, rewards);
  params.off_policy = true;
  params.rho_bar = call.number("rho_bar", kNonNegative);
  params.c_bar = call.number("c_bar", kShare);
  params.rho_pg_bar = call.number("rho_pg_bar", kNonNegative);
  params.clamp = call.number("clamp", {0, 20, true, "greater than 0 and at most 20"});
  return run_trace(call, rewards, values, extras, params);
}

}  // namespace

Operators advantage_operators() {
  const std::string episodes =
      "Tensor? done=None, Tensor? terminated=None, Tensor? next_values=None, ";
  const std::string ends = "Tensor? bootstrap=None, int dim=-1, ";
  const std::string guard = "str on_nonfinite='guard'" + offsets_argument();
  const char* returns = "(Tensor value, Tensor returns, Tensor valid, Tensor health)";
  return {
      {"gae",
       "Tensor rewards, Tensor values, Tensor? mask=None, *, float gamma=1.0, float lam=1.0, " +
           episodes + ends + guard,
       returns, gae},
      {"discounted_returns",
       "Tensor rewards, Tensor? mask=None, *, float gamma=1.0, Tensor? done=None, " + ends + guard,
       returns, discounted_returns},
      {"vtrace",
       "Tensor rewards, Tensor values, Tensor log_probs, Tensor behavior_log_probs, Tensor? "
       "mask=None, *, float gamma=1.0, "
       "float lam=1.0, float rho_bar=1.0, float c_bar=1.0, float rho_pg_bar=1.0, " +
           episodes + ends + "float clamp=20.0, " + guard,
       returns, vtrace},
  };
}

}  // namespace rlguard::ops
