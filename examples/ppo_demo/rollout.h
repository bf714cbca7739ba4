// Plays a batch of episodes, as a rollout engine would, faults included.
#pragma once

#include <ATen/core/grad_mode.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "faults.h"
#include "maze.h"
#include "policy.h"
#include "rl_math.h"

namespace demo {

inline constexpr int64_t kEpisodes = 32 * kGroupSize;

/// One row per episode, padded to the longest that an episode can be.
struct Batch {
  at::Tensor observations = at::zeros({kEpisodes, maze::kMaxMoves, maze::kFeatures});
  at::Tensor banned = at::zeros({kEpisodes, maze::kMaxMoves, maze::kActions}, at::kBool);
  at::Tensor actions = at::zeros({kEpisodes, maze::kMaxMoves}, at::kLong);
  at::Tensor log_probs = at::zeros({kEpisodes, maze::kMaxMoves});
  at::Tensor mask = at::zeros({kEpisodes, maze::kMaxMoves}, at::kBool);
  at::Tensor rewards = at::zeros({kEpisodes});
};

using Episodes = std::vector<maze::Episode>;

inline Episodes start_episodes(std::mt19937& random) {
  Episodes episodes;
  while (std::ssize(episodes) < kEpisodes) {
    episodes.insert(episodes.end(), kGroupSize, maze::Episode(random));
  }
  return episodes;
}

inline void record_observations(const Episodes& episodes, int move, Batch& batch) {
  auto observations = batch.observations.accessor<float, 3>();
  auto banned = batch.banned.accessor<bool, 3>();
  auto mask = batch.mask.accessor<bool, 2>();
  for (int64_t row = 0; row < kEpisodes; ++row) {
    if (episodes[row].at_goal()) continue;
    mask[row][move] = true;
    std::ranges::copy(episodes[row].observe(), observations[row][move].data());
    for (int action = 0; action < maze::kActions; ++action) {
      banned[row][move][action] = episodes[row].is_banned(action);
    }
  }
}

inline void take_actions(Episodes& episodes, int move, Batch& batch) {
  const auto actions = batch.actions.accessor<int64_t, 2>();
  auto rewards = batch.rewards.accessor<float, 1>();
  for (int64_t row = 0; row < kEpisodes; ++row) {
    if (episodes[row].at_goal()) continue;
    const auto action = static_cast<int>(actions[row][move]);
    TORCH_CHECK(!episodes[row].is_banned(action), "the sampler chose a banned action");
    episodes[row].move(action);
    rewards[row] = episodes[row].reward();
  }
}

inline at::Tensor temperatures_with(const Faults& faults) {
  at::Tensor temperatures = at::ones({kEpisodes});
  if (faults.contains(Fault::kGreedyRows)) {
    // Engines ask for the best action with either value.
    temperatures.slice(0, 0, kEpisodes, 2 * kGroupSize).fill_(0);
    temperatures.slice(0, kGroupSize, kEpisodes, 2 * kGroupSize).fill_(-1);
  }
  return temperatures;
}

inline void damage(Batch& batch, const Faults& faults, std::mt19937& random) {
  // Drawn whatever the faults, so that clean and faulty runs go on to the same episodes.
  const auto episode = static_cast<int64_t>(random() % kEpisodes);
  const at::Tensor padding = batch.mask.logical_not();
  if (faults.contains(Fault::kNanPadding)) {
    batch.observations.masked_fill_(padding.unsqueeze(-1), NAN);
  }
  if (faults.contains(Fault::kInfPadding)) {
    batch.log_probs.masked_fill_(padding, -INFINITY);
  }
  if (faults.contains(Fault::kNanLogProb)) {
    const auto middle_move = batch.mask[episode].sum().item<int64_t>() / 2;
    batch.log_probs[episode][middle_move].fill_(NAN);
  }
  if (faults.contains(Fault::kEqualRewards)) {
    constexpr double kScoreWhenGraderTimesOut = 0.7;
    batch.rewards.slice(0, 0, 4 * kGroupSize).fill_(kScoreWhenGraderTimesOut);
  }
  if (faults.contains(Fault::kNanReward)) {
    batch.rewards[episode].fill_(NAN);
  }
}

inline Batch roll_out(const Policy& policy, RlMath& math, const Faults& faults,
                      std::mt19937& random) {
  const at::NoGradGuard no_grad;
  const at::Tensor temperatures = temperatures_with(faults);
  Episodes episodes = start_episodes(random);
  Batch batch;
  for (int move = 0; move < maze::kMaxMoves; ++move) {
    const auto now = [move](const at::Tensor& history) { return history.select(1, move); };
    record_observations(episodes, move, batch);
    const at::Tensor inputs =
        math.normalize_observations(now(batch.observations), now(batch.mask).unsqueeze(-1));
    const at::Tensor logits = policy.logits(inputs, now(batch.banned));
    const at::Tensor actions =
        math.apply_temperature(logits, temperatures).softmax(-1).multinomial(1).squeeze(-1);
    now(batch.actions).copy_(actions);
    now(batch.log_probs).copy_(log_probs_of(actions, logits));
    take_actions(episodes, move, batch);
  }
  damage(batch, faults, random);
  return batch;
}

}  // namespace demo
