// A run whose model has died, in a loop that keeps every default and looks at no result.
#pragma once

#include <rlguard/rlguard.h>
#include <torch/optim/adam.h>

#include <optional>

#include "guarded_math.h"
#include "rollout.h"
#include "trainer.h"

namespace demo {

/// Gives the update at which the run was stopped, if it was.
inline std::optional<Event> train_dead_policy(int updates, unsigned seed) {
  rlguard::reset_faults();
  std::mt19937 random(seed);
  GuardedMath math;
  const Policy policy;
  torch::optim::Adam optimizer(policy.parameters());
  const Batch batch = roll_out(policy, math, /*faults=*/{}, random);
  const at::Tensor advantages = math.advantages(batch.rewards);
  policy.parameters().front().detach()[0][0].fill_(NAN);

  for (int update = 1; update <= updates; ++update) {
    try {
      optimizer.zero_grad();
      const auto scored = rlguard::token_log_probs(policy.logits(batch.observations, batch.banned),
                                                   batch.actions, batch.mask);
      rlguard::policy_loss(scored.value, batch.log_probs, advantages, scored.valid)
          .value.backward();
      optimizer.step();
    } catch (const rlguard::FaultError& error) {
      return Event{update, error.what()};
    }
  }
  return std::nullopt;
}

}  // namespace demo
