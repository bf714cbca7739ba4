#include "generated/losses.h"
#include "rlguard/math/formulas/losses/penalties.h"
#include "rlguard/math/formulas/losses/sequence_policies.h"
#include "rlguard/math/formulas/losses/token_policies.h"

// The same kernel serves both directions.
namespace rlguard::ops {

Tensors forward(const PolicyLossCall& call) {
  using enum PolicyLossCall::Kind;
  const PolicyLossCall::Kind kind = call.kind.value;
  if (call.dual_clip < math::kInfinity && kind != kPpo && kind != kGspo) {
    call.refuse("dual_clip", "go with kind 'ppo' or 'gspo'",
                c10::str("kind '", call.kind.text, "'"));
  }
  const math::PolicyObjective::Params params{call.clamp,
                                             call.clip_low,
                                             call.clip_high,
                                             call.dual_clip,
                                             call.tau_pos,
                                             call.tau_neg,
                                             call.weights.tensor.defined()};
  // On-policy, the log-ratio is 0, and only its first term has a gradient.
  const bool on_policy = !call.old_log_probs.tensor.defined();
  LossJob job(call,
              {call.log_probs, on_policy ? call.log_probs : call.old_log_probs, call.advantages,
               call.weights},
              kind == kGspo || kind == kSapo || kind == kGmpo ? kSeqMeanTokenMean : kTokenMean);
  if (on_policy) job.on_policy();
  switch (kind) {
    case kPpo:
      return job.by_token<math::Ppo>(params);
    case kSapo:
      return job.by_token<math::Sapo>(params);
    case kGspo:
      return job.only_screens(2)
          .by<math::SequenceLoss<math::Gspo>, math::SequenceLossGradient<math::Gspo>>(params);
    case kGmpo:
      return job.by<math::SequenceLoss<math::Gmpo>, math::SequenceLossGradient<math::Gmpo>>(params);
    case kCispo:
      return job.by_token<math::Cispo>({params, false});
    default:
      if (!job.reduction().per_token) job.only_screens(2);
      return job.by_token<math::Cispo>({params, true});
  }
}

Tensors forward(const KlEstimateCall& call) {
  using enum math::Kl::Kind;
  constexpr math::Kl::Kind kKinds[] = {kK1, kAbs, kK2, kK3, kK1, kK2, kK3};
  static_assert(static_cast<size_t>(KlEstimateCall::Kind::kK1Plus) == std::size(kKinds));
  const auto chosen = static_cast<size_t>(call.kind.value);
  const math::Kl::Params params{kKinds[chosen % std::size(kKinds)],
                                call.straight_through || chosen >= std::size(kKinds), call.cap,
                                call.clamp};
  return LossJob(call, {call.log_probs, call.ref_log_probs})
      .of_difference()
      .by_token<math::Kl>(params);
}

Tensors forward(const AggregateCall& call) {
  return LossJob(call, call.x).only_screens(1).by_token<math::Identity>({});
}

Tensors backward(const PolicyLossCall& call) { return forward(call); }
Tensors backward(const KlEstimateCall& call) { return forward(call); }
Tensors backward(const AggregateCall& call) { return forward(call); }

}  // namespace rlguard::ops
