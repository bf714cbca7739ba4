// Each operation beside its naive LibTorch formula.
#pragma once

#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/stack.h>
#include <rlguard/rlguard.h>

#include <functional>
#include <string>
#include <vector>

#include "naive_formulas.h"

namespace bench {

using naive::Tensor;
using naive::Tensors;

struct Shape {
  int64_t rows;
  int64_t width;
};

struct Batch {
  explicit Batch(Shape shape) {
    at::manual_seed(0);
    const std::vector sizes{shape.rows, shape.width};
    x = at::randn(sizes) + 0.5;
    log_probs = -0.5 - 4 * at::rand(sizes);
    // On a grid, so that no ratio is within rounding of a clip bound, where the gradient jumps.
    old_log_probs = log_probs + (32 * at::randn(sizes) + 8).round() / 256;
    const Tensor lengths = at::linspace(0.54, 1, shape.rows) * shape.width;  // 23% padding.
    mask = at::arange(shape.width) < lengths.unsqueeze(1);
  }

  Tensor x;
  Tensor log_probs;
  Tensor old_log_probs;
  Tensor mask;
};

using Side = std::function<Tensors(const Batch&)>;

struct Workload {
  std::string name;
  Shape shape;
  Side guarded;
  Side naive;
};

inline Tensors guarded_ppo(const Batch& b) {
  const Tensor log_probs = b.log_probs.detach().requires_grad_();
  const auto loss = rlguard::policy_loss(log_probs, b.old_log_probs, b.x, b.mask);
  loss.value.backward();
  return {loss.value, loss.metrics.at("pg_clipfrac"), loss.metrics.at("ppo_kl"), log_probs.grad()};
}

inline Tensors naive_ppo(const Batch& b) {
  const Tensor log_probs = b.log_probs.detach().requires_grad_();
  Tensors results = naive::policy_loss(log_probs, b.old_log_probs, b.x, b.mask);
  results.front().backward();
  results.push_back(log_probs.grad());
  return results;
}

/// A loss of the log-probs, and its gradient.
inline Side with_gradient(Tensor (*loss_of)(const Tensor&, const Batch&)) {
  return [loss_of](const Batch& b) {
    const Tensor x = b.log_probs.detach().requires_grad_();
    const Tensor loss = loss_of(x, b);
    loss.backward();
    return Tensors{loss, x.grad()};
  };
}

#define LOSS(...) \
  with_gradient([](const Tensor& x, [[maybe_unused]] const Batch& b) { return __VA_ARGS__; })
#define RESULT(...) [](const Batch& b) { return Tensors{__VA_ARGS__}; }

inline Tensor guarded_log_probs(const Tensor& logits) {
  const auto scored =
      rlguard::token_log_probs(logits, logits.new_zeros({logits.size(0)}, at::kLong));
  return (scored.value + scored.entropy).sum();
}

inline Tensor guarded_head(const Tensor& hidden, const Tensor& weight) {
  const auto scored = rlguard::linear_token_log_probs(
      hidden, weight, hidden.new_zeros({hidden.size(0)}, at::kLong));
  return (scored.value + scored.entropy).sum();
}

/// Draws differ, but their mean logit is near 1.7, and that of all tokens is 0.5.
inline Tensor mean_logit(const Tensor& logits, const Tensor& tokens) {
  return (logits.gather(-1, tokens.unsqueeze(-1)).mean() - 1.7).round();
}

inline std::vector<Workload> workloads() {
  constexpr Shape kLogits{64, 151'936};
  constexpr Shape kTokens{512, 8192};
  return {
      {"ppo_forward_backward", kTokens, guarded_ppo, naive_ppo},
      {"ppo_forward_backward", {8, 1024}, guarded_ppo, naive_ppo},
      {"cispo_forward_backward", kTokens,
       LOSS(rlguard::policy_loss(x, b.old_log_probs, b.x, b.mask, {.kind = "cispo"}).value),
       LOSS(naive::cispo(x, b.old_log_probs, b.x, b.mask))},
      {"gspo_forward_backward", kTokens,
       LOSS(rlguard::policy_loss(x, b.old_log_probs, b.x.select(1, 0), b.mask, {.kind = "gspo"})
                .value),
       LOSS(naive::gspo(x, b.old_log_probs, b.x.select(1, 0), b.mask))},
      {"sapo_forward_backward", kTokens,
       LOSS(rlguard::policy_loss(x, b.old_log_probs, b.x, b.mask, {.kind = "sapo"}).value),
       LOSS(naive::sapo(x, b.old_log_probs, b.x, b.mask))},
      {"gmpo_forward_backward", kTokens,
       LOSS(rlguard::policy_loss(x, b.old_log_probs, b.x, b.mask, {.kind = "gmpo"}).value),
       LOSS(naive::gmpo(x, b.old_log_probs, b.x, b.mask))},
      {"reinforce_forward_backward", kTokens,
       LOSS(rlguard::policy_loss(x, {}, b.x, b.mask, {.kind = "reinforce"}).value),
       LOSS(-naive::masked_mean(b.x * x, b.mask, b.mask.count_nonzero()))},
      {"k3_forward_backward", kTokens, LOSS(rlguard::kl_estimate(x, b.old_log_probs, b.mask).value),
       LOSS(naive::k3(x, b.old_log_probs, b.mask))},
      {"value_loss_forward_backward", kTokens,
       LOSS(rlguard::value_loss(x, b.old_log_probs, b.x, b.mask, {.clip = 0.2}).value),
       LOSS(naive::value_loss(x, b.old_log_probs, b.x, b.mask))},
      {"aggregate_forward_backward", kTokens, LOSS(rlguard::aggregate(x, b.mask).value),
       LOSS(naive::masked_mean(x, b.mask, b.mask.count_nonzero()))},
      {"token_log_probs_forward_backward", kLogits, LOSS(guarded_log_probs(x)),
       LOSS(naive::token_log_probs(x))},
      {"categorical_kl_forward_backward", kLogits,
       LOSS(rlguard::categorical_kl(x, b.x).value.sum()), LOSS(naive::categorical_kl(x, b.x))},
      {"categorical_js_forward_backward", kLogits,
       LOSS(rlguard::categorical_js(x, b.x).value.sum()), LOSS(naive::categorical_js(x, b.x))},
      {"linear_token_log_probs_forward_backward",
       {32'000, 64},
       LOSS(guarded_head(b.x.slice(0, 0, 256) / 8, x)),
       LOSS(naive::token_log_probs((b.x.slice(0, 0, 256) / 8).mm(x.t())))},
      {"sample_top_p", kLogits, RESULT(mean_logit(b.x, rlguard::sample(b.x, {.top_p = 0.9}).value)),
       RESULT(mean_logit(b.x, naive::sample_top_p(b.x, 0.9)))},
      {"gae", kTokens,
       RESULT(rlguard::gae(b.x, b.log_probs, {}, {.gamma = 0.99, .lam = 0.95}).value),
       RESULT(naive::discounted_returns(naive::td_errors(b.x, b.log_probs, 0.99), 0.99 * 0.95))},
      {"vtrace", kTokens,
       RESULT(rlguard::vtrace(b.x, b.x, b.log_probs, b.old_log_probs, {}, {.gamma = 0.99}).returns),
       RESULT(naive::vtrace(b.x, b.x, b.log_probs, b.old_log_probs, 0.99))},
      {"rollout_correction", kTokens,
       [](const Batch& b) {
         const auto weights = rlguard::rollout_correction(b.log_probs, b.old_log_probs, b.mask);
         return Tensors{weights.value,
                        weights.metrics.at("rollout_corr/rollout_is_eff_sample_size")};
       },
       [](const Batch& b) {
         return naive::rollout_correction(b.log_probs, b.old_log_probs, b.mask);
       }},
      {"rollout_metrics", kTokens,
       [](const Batch& b) {
         const auto drift = rlguard::rollout_metrics(b.log_probs, b.old_log_probs, b.mask).metrics;
         return Tensors{drift.at("rollout_corr/kl"), drift.at("rollout_corr/k3_kl"),
                        drift.at("rollout_corr/training_ppl")};
       },
       [](const Batch& b) { return naive::rollout_metrics(b.log_probs, b.old_log_probs, b.mask); }},
      {"log1mexp", kTokens, RESULT(rlguard::log1mexp(b.log_probs).value),
       RESULT((-b.log_probs.exp()).log1p())},
      {"tanh_normal_log_prob", kTokens,
       RESULT(rlguard::tanh_normal_log_prob(b.x, b.old_log_probs, -b.log_probs).value),
       RESULT(naive::tanh_normal_log_prob(b.x, b.old_log_probs, -b.log_probs))},
      {"screen", kTokens,
       RESULT(rlguard::screen({b.x, b.log_probs}, b.mask).valid[0].to(at::kFloat)),
       RESULT((b.x.isfinite() & b.log_probs.isfinite() & b.mask)[0].to(at::kFloat))},
      {"discounted_returns", kTokens,
       RESULT(rlguard::discounted_returns(b.x, {}, {.gamma = 0.99}).value),
       RESULT(naive::discounted_returns(b.x, 0.99))},
      {"scan_tensors", kTokens,
       RESULT(rlguard::scan_tensors({b.x, b.log_probs}).norm.to(at::kFloat)),
       RESULT(at::stack({b.x.square().sum(), b.log_probs.square().sum()}).sqrt())},
      {"masked_stats", kTokens,
       [](const Batch& b) {
         const auto stats = rlguard::masked_stats(b.x, b.mask);
         return Tensors{stats.mean, stats.var, stats.min, stats.max};
       },
       [](const Batch& b) { return naive::masked_stats(b.x, b.mask); }},
      {"masked_mean", kTokens, RESULT(rlguard::masked_mean(b.x, b.mask).value),
       RESULT(naive::masked_mean(b.x, b.mask, b.mask.count_nonzero()))},
      {"whiten", kTokens, RESULT(rlguard::whiten(b.x, b.mask).value),
       RESULT(naive::whiten(b.x, b.mask))},
      {"masked_log_ratio", kTokens,
       RESULT(rlguard::masked_log_ratio(b.log_probs, b.old_log_probs, b.mask).value),
       RESULT(naive::masked_log_ratio(b.log_probs, b.old_log_probs, b.mask))},
      {"l2_normalize", kTokens, RESULT(rlguard::l2_normalize(b.x, b.mask).value),
       RESULT(naive::l2_normalize(b.x, b.mask))},
      {"pearson", kTokens, RESULT(rlguard::pearson(b.log_probs, b.old_log_probs, b.mask).value),
       RESULT(naive::pearson(b.log_probs, b.old_log_probs, b.mask))},
      {"group_normalize",
       {512, 8},
       RESULT(rlguard::group_normalize(b.x.flatten(), b.x.size(1)).value),
       RESULT(naive::group_normalize(b.x.flatten(), b.x.size(1)))},
      {"apply_temperature", kLogits, RESULT(rlguard::apply_temperature(b.x, 0.7).value),
       RESULT(b.x / 0.7)},
  };
}

}  // namespace bench
