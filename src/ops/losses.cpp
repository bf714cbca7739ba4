#include "ops/token_loss.h"

namespace rlguard::ops {
namespace {

LossJob policy_job(const Call& call) {
  const Input log_probs = call.tensor("log_probs", Kinds::kFloating);
  return {call,
          {log_probs, call.tensor_like("old_log_probs", Kinds::kFloating, log_probs),
           call.per_token_or_row("advantages", log_probs),
           call["weights"].isNone() ? constant(1) : call.per_token_or_row("weights", log_probs)},
          kTokenMean};
}

math::Ppo::Params ppo_params(const Call& call) {
  call.choice("kind", {"ppo"});
  return {call.bound("clamp", kPositive), 1 - call.number("clip_low", kNonNegative),
          1 + call.number("clip_high", kNonNegative),
          call.bound("dual_clip", {1, math::kInfinity, true, "greater than 1"})};
}

Tensors policy_forward(const Call& call) {
  return policy_job(call).forward<math::Ppo>(ppo_params(call));
}

Tensors policy_backward(const Call& call) {
  return policy_job(call).backward<math::Ppo>(ppo_params(call));
}

}  // namespace

Operators loss_operators() {
  return {
      {"policy_loss",
       c10::str("Tensor log_probs, Tensor old_log_probs, Tensor advantages, Tensor? mask=None, *, "
                "str kind='ppo', float clip_low=0.2, float clip_high=0.2, float? dual_clip=None, "
                "Tensor? weights=None, ",
                kLossOptions, ", float? clamp=20.0, str on_nonfinite='skip'"),
       kLossResult,
       policy_forward,
       {.kernel = policy_backward, .saved = kLossSaved}}};
}

}  // namespace rlguard::ops
