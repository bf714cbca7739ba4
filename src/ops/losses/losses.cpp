#include "ops/losses/losses.h"

#include "ops/statistics/quantiles.h"
#include "rlguard/math/formulas/losses/sequence_policies.h"
#include "rlguard/math/formulas/losses/trust_regions.h"

// The same kernel serves both directions.
namespace rlguard::ops {
namespace {

std::pair<double, double> read_pair(const Call& call, const char* name,
                                    const std::optional<std::vector<double>>& given,
                                    std::pair<double, double> usual, const Range& range) {
  if (!given.has_value()) return usual;
  if (given->size() != 2) call.refuse(name, "be a pair", c10::str(given->size(), " values"));
  return {call.number(name, given->front(), range), call.number(name, given->back(), range)};
}

/// Bool: at most a share of the used tokens, by their scores. Those that tie at the edge stay out.
at::Tensor select_tokens(Job job, const math::CovarianceScores::Params& params, double share) {
  if (job.data().is_meta()) return per_position(job.data(), at::kBool);
  const bool drops = job.guard.policy == math::Policy::kSkipRow;
  job.guard = {.policy = drops ? job.guard.policy : math::Policy::kSkip, .reports = false};
  job.row_inputs.clear();
  const Tensors scored = run_guarded<math::CovarianceScores>(job, params, compute_dtype(job));
  const at::Tensor edge = select_rank({.float64 = job.float64,
                                       .pooled = true,
                                       .by_position = true,
                                       .mask = scored[1],
                                       .inputs = {{scored[0]}}},
                                      {share, /*from_top=*/true});
  return scored[0].gt(edge.clamp_min(-largest_of(compute_dtype(job))));
}

Tensors run_covariance(const PolicyLossCall& call, LossJob& job,
                       math::PolicyObjective::Params params) {
  const bool drops = call.kind.value == PolicyLossCall::Kind::kClipCov;
  if (!drops) params.clip_low = params.clip_high = math::kInfinity;
  const auto band =
      read_pair(call, "cov_band", call.cov_band, {1, 5}, {-1e30, 1e30, false, "within 1e30 of 0"});
  if (band.second - band.first < 1e-30)
    call.refuse("cov_band", "rise", c10::str(band.first, " and ", band.second));
  return job
      .with_selection([&] {
        return select_tokens(job.job(), {params, drops, band.first, band.second}, call.cov_share);
      })
      .by_token<math::Covariance>({params, drops ? 1.0 : 0.0, drops ? 0 : call.beta});
}

Tensors run_vespo(const PolicyLossCall& call, LossJob& job,
                  const math::PolicyObjective::Params& params) {
  constexpr Range kModest{1e-4, 20, false, "from 0.0001 to 20"};
  const auto k = read_pair(call, "vespo_k", call.vespo_k, {2, 3}, kModest);
  const auto lambda = read_pair(call, "vespo_lambda", call.vespo_lambda, {3, 2}, kModest);
  if (!job.reduction().per_token) job.only_screens(2);
  return job.by<math::SequenceLoss<math::Vespo>, math::SequenceLossGradient<math::Vespo>>(
      {params, k.first, k.second, lambda.first, lambda.second});
}

}  // namespace

LossJob policy_job(const PolicyLossCall& call) {
  using enum PolicyLossCall::Kind;
  const PolicyLossCall::Kind kind = call.kind.value;
  // On-policy, the log-ratio is 0, and only its first term has a gradient.
  const bool on_policy = !call.old_log_probs.tensor.defined();
  LossJob job(call,
              {call.log_probs, on_policy ? call.log_probs : call.old_log_probs, call.advantages,
               call.weights},
              kind == kGspo || kind == kSapo || kind == kGmpo ? kSeqMeanTokenMean : kTokenMean);
  if (on_policy) job.on_policy();
  return job;
}

Tensors forward(const PolicyLossCall& call) {
  using enum PolicyLossCall::Kind;
  const PolicyLossCall::Kind kind = call.kind.value;
  const bool is_dppo = kind == kDppoTv || kind == kDppoKl;
  const bool has_dual_clip = call.dual_clip < math::kInfinity;
  if (has_dual_clip && kind != kPpo && kind != kGspo && !is_dppo) {
    call.refuse("dual_clip", "go with kind 'ppo' or 'gspo', or with DPPO",
                c10::str("kind '", call.kind.text, "'"));
  }
  constexpr double kDppoCap = 20;
  const math::PolicyObjective::Params params{call.clamp,
                                             call.clip_low,
                                             call.clip_high,
                                             is_dppo && !has_dual_clip ? kDppoCap : call.dual_clip,
                                             call.tau_pos,
                                             call.tau_neg,
                                             call.weights.tensor.defined()};
  LossJob job = policy_job(call);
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
    case kDppoTv:
      return job.by_token<math::TrustRegion>({params, math::TrustRegion::kTotalVariation});
    case kDppoKl:
      return job.by_token<math::TrustRegion>({params, math::TrustRegion::kBinaryKl});
    case kDro:
      return job.by_token<math::TrustRegion>({params, math::TrustRegion::kDro, call.beta});
    case kClipCov:
    case kKlCov:
      return run_covariance(call, job, params);
    case kVespo:
      return run_vespo(call, job, params);
    default:
      if (!job.reduction().per_token) job.only_screens(2);
      return job.by_token<math::Cispo>({params, true});
  }
}

math::Kl::Params kl_params(const KlEstimateCall& call) {
  using enum math::Kl::Kind;
  constexpr math::Kl::Kind kKinds[] = {kK1, kAbs, kK2, kK3, kK1, kK2, kK3};
  static_assert(static_cast<size_t>(KlEstimateCall::Kind::kK1Plus) == std::size(kKinds));
  const auto chosen = static_cast<size_t>(call.kind.value);
  return {kKinds[chosen % std::size(kKinds)], call.straight_through || chosen >= std::size(kKinds),
          call.cap, call.clamp};
}

Tensors forward(const KlEstimateCall& call) {
  return LossJob(call, {call.log_probs, call.ref_log_probs})
      .of_difference()
      .by_token<math::Kl>(kl_params(call));
}

Tensors forward(const AggregateCall& call) {
  return LossJob(call, call.x).only_screens(1).by_token<math::Identity>({});
}

Tensors backward(const PolicyLossCall& call) { return forward(call); }
Tensors backward(const KlEstimateCall& call) { return forward(call); }
Tensors backward(const AggregateCall& call) { return forward(call); }

}  // namespace rlguard::ops
