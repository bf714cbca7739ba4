#include "ops/token_loss.h"

namespace rlguard::ops {
namespace {

enum class Kind : uint8_t { kPpo, kGspo, kCispo, kSapo, kGmpo, kReinforce };

math::PolicyObjective::Params policy_params(const Call& call, Kind kind) {
  constexpr Range kTau{1e-3, 50, false, "from 0.001 to 50"};
  const double dual_clip = call.bound("dual_clip", {1, math::kInfinity, true, "greater than 1"});
  if (!call["dual_clip"].isNone() && kind != Kind::kPpo && kind != Kind::kGspo) {
    call.refuse("dual_clip", "go with kind 'ppo' or 'gspo'",
                "kind '" + call["kind"].toStringRef() + "'");
  }
  return {call.bound("clamp", kPositive),
          call.number("clip_low", kNonNegative),
          call.number("clip_high", kNonNegative),
          dual_clip,
          call.number("tau_pos", kTau),
          call.number("tau_neg", kTau),
          !call["weights"].isNone()};
}

Tensors policy_loss(const Call& call) {
  const Input log_probs = call.tensor("log_probs", Kinds::kFloating);
  // On-policy, the log-ratio is 0, and only its first term has a gradient.
  const Input old = call["old_log_probs"].isNone()
                        ? log_probs
                        : call.tensor_like("old_log_probs", Kinds::kFloating, log_probs);
  const Input advantages = call.per_token_or_row("advantages", log_probs);
  const Input weights =
      call["weights"].isNone() ? constant(1) : call.per_token_or_row("weights", log_probs);
  const auto kind =
      static_cast<Kind>(call.choice("kind", {"ppo", "gspo", "cispo", "sapo", "gmpo", "reinforce"}));
  const auto params = policy_params(call, kind);
  const bool by_rows = kind == Kind::kGspo || kind == Kind::kSapo || kind == Kind::kGmpo;
  LossJob job(call, {log_probs, old, advantages, weights},
              by_rows ? kSeqMeanTokenMean : kTokenMean);
  if (call["old_log_probs"].isNone()) job.on_policy();
  switch (kind) {
    case Kind::kPpo:
      return job.by_token<math::Ppo>(params);
    case Kind::kSapo:
      return job.by_token<math::Sapo>(params);
    case Kind::kGspo:
      return job.only_screens(2).by_sequence<math::Gspo>(params);
    case Kind::kGmpo:
      return job.by_sequence<math::Gmpo>(params);
    case Kind::kCispo:
      return job.by_token<math::Cispo>({params, false});
    default:
      if (job.reduces()) job.only_screens(2);
      return job.by_token<math::Cispo>({params, true});
  }
}

Tensors kl_estimate(const Call& call) {
  using enum math::Kl::Kind;
  const Input log_probs = call.tensor("log_probs", Kinds::kFloating);
  const Input reference = call.tensor_like("ref_log_probs", Kinds::kFloating, log_probs);
  constexpr math::Kl::Kind kKinds[] = {kK1, kAbs, kK2, kK3, kK1, kK2, kK3};
  const size_t chosen =
      call.choice("kind", {"k1", "abs", "k2", "k3", "kl", "mse", "low_var_kl",  //
                           "k1+", "abs+", "k2+", "k3+", "kl+", "mse+", "low_var_kl+"});
  const math::Kl::Params params{
      kKinds[chosen % std::size(kKinds)],
      call.flag("straight_through") || chosen >= std::size(kKinds), call.bound("cap", kPositive),
      call.number("clamp", {0, 80, true, "greater than 0 and at most 80"})};
  return LossJob(call, {log_probs, reference}, kTokenMean)
      .of_difference()
      .by_token<math::Kl>(params);
}

Tensors value_loss(const Call& call) {
  const Input values = call.tensor("values", Kinds::kFloating);
  const Input old = call.tensor_like("old_values", Kinds::kFloating, values);
  const Input returns = call.tensor_like("returns", Kinds::kNumeric, values);
  return LossJob(call, {values, old, returns}, kTokenMean)
      .by_token<math::ValueError>({call.bound("clip", kNonNegative)});
}

Tensors aggregate(const Call& call) {
  return LossJob(call, {call.tensor("x", Kinds::kNumeric)}, kTokenMean)
      .only_screens(1)
      .by_token<math::Identity>({});
}

/// The same kernel serves both directions.
Operator loss(const char* name, const std::string& leading, const std::string& trailing,
              Kernel kernel, int inputs = 1) {
  return {name,
          leading +
              "str? reduction=None, float? denominator=None, Tensor? denominator_tensor=None, " +
              trailing + "str on_nonfinite='guard'" + offsets_argument(),
          "(Tensor value, Tensor valid, Tensor metrics, Tensor health, Tensor divisor, Tensor "
          "row_counts, Tensor row_factors)",
          kernel,
          {.kernel = kernel, .inputs = inputs, .saved = 4}};
}

}  // namespace

Operators loss_operators() {
  return {
      loss("policy_loss",
           "Tensor log_probs, Tensor? old_log_probs, Tensor advantages, Tensor? mask=None, *, str "
           "kind='ppo', "
           "float clip_low=0.2, float clip_high=0.2, float? dual_clip=None, Tensor? weights=None, ",
           "float? clamp=20.0, float tau_pos=1.0, float tau_neg=1.05, ", policy_loss),
      loss("kl_estimate",
           "Tensor log_probs, Tensor ref_log_probs, Tensor? mask=None, *, str kind='k3', float? "
           "cap=None, bool straight_through=False, ",
           "float clamp=20.0, ", kl_estimate, 2),
      loss("value_loss",
           "Tensor values, Tensor old_values, Tensor returns, Tensor? mask=None, *, float? "
           "clip=0.5, ",
           "", value_loss),
      loss("aggregate", "Tensor x, Tensor? mask=None, *, ", "", aggregate)};
}

}  // namespace rlguard::ops
