// The formulas for one position, to call from kernels of your own. This header needs no Torch and
// no library; under nvcc every function is `__host__ __device__`. T is float or double.
//
// They are the code of the operators, and keep their laws. What is in rlguard/math may change.
#pragma once

#include "rlguard/math/formulas/densities.h"
#include "rlguard/math/formulas/log_ratio.h"
#include "rlguard/math/formulas/losses/penalties.h"
#include "rlguard/math/formulas/losses/token_policies.h"
#include "rlguard/math/guard.h"
#include "rlguard/math/single.h"

namespace rlguard::scalar {

/// If an input is bad, `valid` is false and the slope 0. So is the value, unless it is a log-prob,
/// which is then NaN.
template <class T>
struct Result {
  T value;
  T slope;  ///< The derivative in the first argument.
  bool valid;
};

struct PolicyOptions {
  double clip_low = 0.2;
  double clip_high = 0.2;
  double dual_clip = math::kInfinity;
  double clamp = 20;
  double tau_pos = 1;
  double tau_neg = 1.05;
};

using KlKind = math::Kl::Kind;  ///< kK1, kAbs, kK2 or kK3.

namespace detail {

template <class Forward, class Backward, class T, class... Inputs>
RLGUARD_INLINE Result<T> mapped(const typename Forward::Params& params,
                                const typename Backward::Params& of_slope, Inputs... inputs) {
  const math::Single<Forward, T> forward(params, {}, inputs...);
  if (!forward.valid) return {forward.value, 0, false};
  return {forward.value, math::Single<Backward, T>(of_slope, {}, inputs..., T(1)).value, true};
}

template <class D, class T>
RLGUARD_INLINE Result<T> density(T x, T loc, T scale) {
  return mapped<math::Density<D>, math::DensityGradient<D>, T>({}, {math::kLargest<T>}, x, loc,
                                                               scale);
}

template <class Objective, class T, class... Inputs>
RLGUARD_INLINE Result<T> loss(const typename Objective::Params& objective, Inputs... inputs) {
  using Gradient = math::TokenLossGradient<Objective>;
  const math::LossParams<Objective> params{objective, {math::Reduction::kOne, false, true}};
  const math::Single<math::TokenLoss<Objective>, T> forward(params, {}, inputs...);
  const auto plan = Gradient::template prepare<T, T>(params, {{1, 1, 1}});
  return {forward.value, math::Single<Gradient, T>(params, plan, inputs..., T(1)).value,
          forward.valid};
}

RLGUARD_INLINE math::PolicyObjective::Params policy(const PolicyOptions& o) {
  return {o.clamp, o.clip_low, o.clip_high, o.dual_clip, o.tau_pos, o.tau_neg, true};
}

}  // namespace detail

template <std::floating_point T>
RLGUARD_INLINE Result<T> log_ratio(T log_p, T log_q, double clamp = 20) {
  return detail::mapped<math::LogRatio, math::LogRatioGradient, T>({clamp}, {clamp}, log_p, log_q);
}

template <std::floating_point T>
RLGUARD_INLINE Result<T> ppo(T log_prob, T old_log_prob, T advantage, T weight = 1,
                             const PolicyOptions& options = {}) {
  return detail::loss<math::Ppo, T>(detail::policy(options), log_prob, old_log_prob, advantage,
                                    weight);
}

template <std::floating_point T>
RLGUARD_INLINE Result<T> cispo(T log_prob, T old_log_prob, T advantage, T weight = 1,
                               const PolicyOptions& options = {}) {
  return detail::loss<math::Cispo, T>({detail::policy(options), false}, log_prob, old_log_prob,
                                      advantage, weight);
}

template <std::floating_point T>
RLGUARD_INLINE Result<T> sapo(T log_prob, T old_log_prob, T advantage, T weight = 1,
                              const PolicyOptions& options = {}) {
  return detail::loss<math::Sapo, T>(detail::policy(options), log_prob, old_log_prob, advantage,
                                     weight);
}

template <std::floating_point T>
RLGUARD_INLINE Result<T> kl_estimate(T log_prob, T ref_log_prob, KlKind kind = KlKind::kK3,
                                     double cap = math::kInfinity) {
  return detail::loss<math::Kl, T>({kind, false, cap, 20}, log_prob, ref_log_prob);
}

template <std::floating_point T>
RLGUARD_INLINE Result<T> value_loss(T value, T old_value, T target, double clip = 0.5) {
  return detail::loss<math::ClippedValueLoss, T>({clip, math::kInfinity}, value, old_value, target);
}

template <std::floating_point T>
RLGUARD_INLINE Result<T> log1mexp(T x) {
  return detail::mapped<math::Log1mexp<false>, math::Log1mexp<true>, T>({}, {}, x);
}

template <std::floating_point T>
RLGUARD_INLINE Result<T> normal_log_prob(T x, T loc, T log_scale) {
  return detail::density<math::Normal>(x, loc, log_scale);
}

template <std::floating_point T>
RLGUARD_INLINE Result<T> tanh_normal_log_prob(T u, T loc, T scale) {
  return detail::density<math::TanhNormal>(u, loc, scale);
}

}  // namespace rlguard::scalar
