// The formulas as trainers usually write them.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include "maze.h"
#include "rl_math.h"

namespace demo {

class TextbookMath final : public RlMath {
 public:
  void track_observations(const at::Tensor& observations, const at::Tensor& mask) override {
    const at::Tensor count = mask.sum();
    const at::Tensor mean = (observations * mask).sum({0, 1}) / count;
    const at::Tensor var = ((observations - mean).square() * mask).sum({0, 1}) / count;

    count_ += count;
    const at::Tensor share = count / count_;
    const at::Tensor shift = mean - mean_;
    mean_ += share * shift;
    var_ = (1 - share) * (var_ + share * shift.square()) + share * var;
  }

  at::Tensor normalize_observations(const at::Tensor& observations,
                                    const at::Tensor& mask) override {
    return (observations - mean_) / (var_ + 1e-8).sqrt() * mask;
  }

  at::Tensor apply_temperature(const at::Tensor& logits, const at::Tensor& temperatures) override {
    return logits / temperatures.unsqueeze(-1);
  }

  at::Tensor mean_reward(const at::Tensor& rewards) override { return rewards.mean(); }

  at::Tensor advantages(const at::Tensor& rewards) override {
    const at::Tensor groups = rewards.view({-1, kGroupSize});
    const at::Tensor mean = groups.mean(1, /*keepdim=*/true);
    const at::Tensor std = groups.std(1, /*unbiased=*/true, /*keepdim=*/true);
    return ((groups - mean) / (std + 1e-6)).flatten();
  }

  PolicyLoss policy_loss(const at::Tensor& log_probs, const at::Tensor& old_log_probs,
                         const at::Tensor& advantages, const at::Tensor& mask) override {
    const at::Tensor count = mask.sum();
    const auto masked_mean = [&](const at::Tensor& x) { return (x * mask).sum() / count; };
    const at::Tensor log_ratio = log_probs - old_log_probs;
    const at::Tensor ratio = log_ratio.exp();
    const at::Tensor cost = -advantages.unsqueeze(-1);
    const at::Tensor unclipped = cost * ratio;
    const at::Tensor clipped = cost * ratio.clamp(1 - kClip, 1 + kClip);
    return {.value = masked_mean(unclipped.maximum(clipped)),
            .clip_fraction = masked_mean(clipped > unclipped),
            .kl = -masked_mean(log_ratio.detach())};
  }

 private:
  at::Tensor count_ = at::zeros({});
  at::Tensor mean_ = at::zeros({maze::kFeatures});
  at::Tensor var_ = at::ones({maze::kFeatures});
};

}  // namespace demo
