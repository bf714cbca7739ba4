// The unguarded LibTorch formulas that rlguard replaces. Each returns what its rlguard call does.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>

#include <cmath>
#include <vector>

namespace naive {

using at::Tensor;
using Tensors = std::vector<Tensor>;

inline Tensor masked_mean(const Tensor& x, const Tensor& mask, const Tensor& count) {
  return (x * mask).sum() / count;
}

/// The loss, `pg_clipfrac` and `ppo_kl`.
inline Tensors policy_loss(const Tensor& log_probs, const Tensor& old_log_probs,
                           const Tensor& advantages, const Tensor& mask) {
  const Tensor count = mask.count_nonzero();
  const Tensor log_ratio = log_probs - old_log_probs;
  const Tensor ratio = log_ratio.exp();
  const Tensor cost = -advantages;
  const Tensor unclipped = cost * ratio;
  const Tensor clipped = cost * ratio.clamp(0.8, 1.2);
  return {masked_mean(unclipped.maximum(clipped), mask, count),
          (clipped > unclipped).logical_and(mask).count_nonzero() / count,
          -masked_mean(log_ratio.detach(), mask, count)};
}

inline Tensor cispo(const Tensor& log_probs, const Tensor& old_log_probs, const Tensor& advantages,
                    const Tensor& mask) {
  const Tensor ratio = (log_probs.detach() - old_log_probs).exp().clamp(0.8, 1.2);
  return -masked_mean(ratio * advantages * log_probs, mask, mask.count_nonzero());
}

inline Tensor row_means(const Tensor& x, const Tensor& mask) {
  return (x * mask).sum(-1) / mask.sum(-1);
}

/// `advantages` has one value for each row.
inline Tensor gspo(const Tensor& log_probs, const Tensor& old_log_probs, const Tensor& advantages,
                   const Tensor& mask) {
  const Tensor ratio = row_means(log_probs - old_log_probs, mask).exp();
  return -(advantages * ratio).minimum(advantages * ratio.clamp(0.8, 1.2)).mean();
}

inline Tensor sapo(const Tensor& log_probs, const Tensor& old_log_probs, const Tensor& advantages,
                   const Tensor& mask) {
  const Tensor tau = 1.05 - 0.05 * (advantages > 0);
  const Tensor gate = (tau * ((log_probs - old_log_probs).exp() - 1)).sigmoid() * 4 / tau;
  return -row_means(advantages * gate, mask).mean();
}

inline Tensor gmpo(const Tensor& log_probs, const Tensor& old_log_probs, const Tensor& advantages,
                   const Tensor& mask) {
  const Tensor sign = advantages.sign();
  const Tensor clipped = sign * (sign * (log_probs - old_log_probs)).clamp_max(0.2);
  return -(row_means(advantages, mask) * row_means(clipped, mask).exp()).mean();
}

inline Tensor k3(const Tensor& log_probs, const Tensor& ref_log_probs, const Tensor& mask) {
  const Tensor log_ratio = ref_log_probs - log_probs;
  return masked_mean(log_ratio.exp() - log_ratio - 1, mask, mask.count_nonzero());
}

inline Tensor value_loss(const Tensor& values, const Tensor& old_values, const Tensor& returns,
                         const Tensor& mask) {
  const Tensor clipped = values.clamp(old_values - 0.2, old_values + 0.2);
  return masked_mean((values - returns).square().maximum((clipped - returns).square()), mask,
                     mask.count_nonzero()) /
         2;
}

inline Tensor discounted_returns(const Tensor& rewards, double gamma) {
  Tensor returns = rewards.t().contiguous();
  for (int64_t step = returns.size(0) - 2; step >= 0; --step)
    returns[step].add_(returns[step + 1], gamma);
  return returns.t();
}

inline Tensor td_errors(const Tensor& rewards, const Tensor& values, double gamma) {
  Tensor later = values.roll(-1, -1);
  later.select(-1, -1).zero_();
  return rewards + gamma * later - values;
}

/// The targets for the value function.
inline Tensor vtrace(const Tensor& rewards, const Tensor& values, const Tensor& log_probs,
                     const Tensor& behavior_log_probs, double gamma) {
  const Tensor ratio = (log_probs - behavior_log_probs).exp().clamp_max(1);
  const Tensor decay = (gamma * ratio).t().contiguous();
  const Tensor sums = (ratio * td_errors(rewards, values, gamma)).t().contiguous();
  for (int64_t step = sums.size(0) - 2; step >= 0; --step)
    sums[step].addcmul_(sums[step + 1], decay[step]);
  return values + sums.t();
}

/// The truncated weights and their effective sample size.
inline Tensors rollout_correction(const Tensor& log_probs, const Tensor& rollout,
                                  const Tensor& mask) {
  const Tensor weights = (log_probs - rollout).exp().clamp_max(2) * mask;
  return {weights, weights.sum().square() / (weights.square().sum() * mask.count_nonzero())};
}

/// Three of the drift metrics: `kl`, `k3_kl` and `training_ppl`.
inline Tensors rollout_metrics(const Tensor& log_probs, const Tensor& rollout, const Tensor& mask) {
  return {masked_mean(rollout - log_probs, mask, mask.count_nonzero()),
          k3(rollout, log_probs, mask), (-row_means(log_probs, mask)).exp().mean()};
}

inline Tensor tanh_normal_log_prob(const Tensor& u, const Tensor& loc, const Tensor& scale) {
  const Tensor normal = -((u - loc) / scale).square() / 2 - scale.log() - std::log(2 * M_PI) / 2;
  return normal + 2 * u.cosh().log();
}

inline Tensor sample_top_p(const Tensor& logits, double top_p) {
  const auto [sorted, order] = logits.softmax(-1).sort(-1, /*descending=*/true);
  const Tensor kept = sorted * (sorted.cumsum(-1) - sorted < top_p);
  return order.gather(-1, kept.multinomial(1)).squeeze(-1);
}

/// The sum of the log-probs of token 0 and of the entropies.
inline Tensor token_log_probs(const Tensor& logits) {
  const Tensor log_probs = logits.log_softmax(-1);
  return log_probs.select(-1, 0).sum() - (log_probs.exp() * log_probs).sum();
}

inline Tensor categorical_kl(const Tensor& p_logits, const Tensor& q_logits) {
  const Tensor p = p_logits.log_softmax(-1);
  return (p.exp() * (p - q_logits.log_softmax(-1))).sum();
}

inline Tensor categorical_js(const Tensor& p_logits, const Tensor& q_logits) {
  const Tensor p = p_logits.log_softmax(-1);
  const Tensor q = q_logits.log_softmax(-1);
  const Tensor middle = p.logaddexp(q) - std::log(2);
  return (p.exp() * (p - middle) + q.exp() * (q - middle)).sum() / 2;
}

/// The mean, variance, minimum and maximum.
inline Tensors masked_stats(const Tensor& x, const Tensor& mask) {
  const Tensor count = mask.count_nonzero();
  const Tensor mean = masked_mean(x, mask, count);
  return {mean, masked_mean((x - mean).square(), mask, count - 1), x.where(mask, INFINITY).min(),
          x.where(mask, -INFINITY).max()};
}

inline Tensor centered(const Tensor& x, const Tensor& mask, const Tensor& count) {
  return (x - masked_mean(x, mask, count)) * mask;
}

inline Tensor whiten(const Tensor& x, const Tensor& mask) {
  const Tensor count = mask.count_nonzero();
  const Tensor deviation = centered(x, mask, count);
  return deviation * (deviation.square().sum() / (count - 1) + 1e-8).rsqrt();
}

inline Tensor pearson(const Tensor& x, const Tensor& y, const Tensor& mask) {
  const Tensor count = mask.count_nonzero();
  const Tensor dx = centered(x, mask, count);
  const Tensor dy = centered(y, mask, count);
  return (dx * dy).sum() / (dx.square().sum() * dy.square().sum()).sqrt();
}

inline Tensor masked_log_ratio(const Tensor& log_p, const Tensor& log_q, const Tensor& mask) {
  return (log_p - log_q).clamp(-20, 20) * mask;
}

inline Tensor l2_normalize(const Tensor& x, const Tensor& mask) {
  const Tensor kept = x * mask;
  return kept / kept.norm(2, -1, /*keepdim=*/true).clamp_min(1e-12);
}

inline Tensor group_normalize(const Tensor& scores, int64_t group_size) {
  const Tensor groups = scores.view({-1, group_size});
  const Tensor std = groups.std(1, /*unbiased=*/true, /*keepdim=*/true);
  return ((groups - groups.mean(1, /*keepdim=*/true)) / (std + 1e-6)).flatten();
}

}  // namespace naive
