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
    bootstrap.tensor = bootstrap.tensor.unsqueeze(dim);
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

/// `general` holds the inputs of math::Trace that follow the bootstrap.
Tensors run_trace(const Call& call, const Input& rewards, const Input& values,
                  std::vector<Input> general, math::TraceParams params) {
  const int64_t dim = call.dim(rewards).value_or(0);
  Job job{.guard = call.guard(),
          .dim = dim,
          .mask = call.mask(rewards),
          .inputs = {rewards, values, read_bootstrap(call, rewards, dim)}};
  const bool is_general =
      std::ranges::any_of(general, [](const Input& input) { return input.tensor.defined(); });
  general.resize(math::Trace<true>::kInputs - math::Trace<false>::kInputs);
  if (is_general) job.inputs.append(general.begin(), general.end());
  job.float64 = has_float64(job.inputs);
  job = packed(call, std::move(job));

  params.largest = largest_of(compute_dtype(job));
  job.outputs = {per_position(job.data(), compute_dtype(job)),
                 per_position(job.data(), compute_dtype(job))};
  job.valid = per_position(job.data(), at::kBool);
  const at::Tensor health =
      is_general ? run<math::Trace<true>>(job, params) : run<math::Trace<false>>(job, params);
  return {job.outputs[0], job.outputs[1], job.valid, health};
}

/// Reads done, terminated and next_values into `inputs`.
math::TraceParams read_episodes(const Call& call, const Input& rewards,
                                std::vector<Input>& inputs) {
  const Input done = optional_like(call, "done", rewards);
  inputs = {done, call["terminated"].isNone() ? done : optional_like(call, "terminated", rewards),
            optional_like(call, "next_values", rewards)};
  const bool has_next_values = inputs[2].tensor.defined();
  if (has_next_values && !call["bootstrap"].isNone())
    call.refuse("bootstrap", "be left out when there are next_values", "both");
  return {.gamma = call.number("gamma", kShare),
          .lam = call.number("lam", kShare),
          .has_next_values = has_next_values};
}

Tensors gae(const Call& call) {
  const Input rewards = call.tensor("rewards", Kinds::kNumeric);
  const Input values = call.tensor_like("values", Kinds::kNumeric, rewards);
  std::vector<Input> general;
  const math::TraceParams params = read_episodes(call, rewards, general);
  return run_trace(call, rewards, values, general, params);
}

Tensors discounted_returns(const Call& call) {
  const Input rewards = call.tensor("rewards", Kinds::kNumeric);
  const Input done = optional_like(call, "done", rewards);
  return run_trace(call, rewards, constant(0), {done, done},
                   {.gamma = call.number("gamma", kShare), .lam = 1});
}

Tensors vtrace(const Call& call) {
  const Input rewards = call.tensor("rewards", Kinds::kNumeric);
  const Input values = call.tensor_like("values", Kinds::kNumeric, rewards);
  std::vector<Input> general;
  math::TraceParams params = read_episodes(call, rewards, general);
  general.push_back(call.tensor_like("log_probs", Kinds::kFloating, rewards));
  general.push_back(call.tensor_like("behavior_log_probs", Kinds::kFloating, rewards));
  params.off_policy = true;
  params.rho_bar = call.number("rho_bar", kNonNegative);
  params.c_bar = call.number("c_bar", kShare);
  params.rho_pg_bar = call.number("rho_pg_bar", kNonNegative);
  params.clamp = call.number("clamp", {0, 20, true, "greater than 0 and at most 20"});
  return run_trace(call, rewards, values, general, params);
}

}  // namespace

Operators advantage_operators() {
  const std::string episodes =
      "Tensor? done=None, Tensor? terminated=None, Tensor? next_values=None, ";
  const std::string ends = "Tensor? bootstrap=None, int dim=-1, ";
  const std::string guard = "str on_nonfinite='skip_row'" + offsets_argument();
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
