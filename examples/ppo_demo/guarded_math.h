// The same formulas from rlguard.
#pragma once

#include <rlguard/rlguard.h>

#include <map>
#include <string>
#include <utility>

#include "maze.h"
#include "rl_math.h"

namespace demo {

class GuardedMath final : public RlMath {
 public:
  using HealthByInput = std::map<std::string, rlguard::Health>;

  void track_observations(const at::Tensor& observations, const at::Tensor& mask) override {
    health_["observations"] += observation_stats_.update(observations, mask);
  }

  at::Tensor normalize_observations(const at::Tensor& observations,
                                    const at::Tensor& mask) override {
    // Padding comes out as 0, so its NaNs never enter the network.
    return observation_stats_.normalize(observations, mask).value;
  }

  at::Tensor apply_temperature(const at::Tensor& logits, const at::Tensor& temperatures) override {
    const auto scaled = rlguard::apply_temperature(logits, temperatures);
    health_["logits"] += scaled.health;
    return scaled.value;
  }

  at::Tensor mean_reward(const at::Tensor& rewards) override {
    return rlguard::masked_mean(rewards).value;
  }

  at::Tensor advantages(const at::Tensor& rewards) override {
    const auto advantages = rlguard::group_normalize(rewards, kGroupSize);
    health_["rewards"] = advantages.health;
    return advantages.value;
  }

  PolicyLoss policy_loss(const at::Tensor& log_probs, const at::Tensor& old_log_probs,
                         const at::Tensor& advantages, const at::Tensor& mask) override {
    const auto loss = rlguard::policy_loss(log_probs, old_log_probs, advantages, mask,
                                           {.clip_low = kClip, .clip_high = kClip});
    // Assigned, not added: every epoch of a step sees the same batch.
    health_["log-probs"] = loss.health;
    return {.value = loss.value,
            .clip_fraction = loss.metrics.at("pg_clipfrac"),
            .kl = loss.metrics.at("ppo_kl")};
  }

  /// What was seen since the last call.
  HealthByInput take_health() { return std::exchange(health_, {}); }

 private:
  rlguard::RunningStats observation_stats_ = rlguard::RunningStats({maze::kFeatures});
  HealthByInput health_;
};

}  // namespace demo
