#include "trainer.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <torch/optim/adam.h>

#include <algorithm>
#include <chrono>
#include <cmath>

#include "guarded_math.h"
#include "policy.h"
#include "rollout.h"
#include "textbook_math.h"

namespace demo {
namespace {

constexpr int kEpochs = 3;
constexpr int kCheckpoints = 10;
constexpr double kLearningRate = 1e-3;

class Trainer {
 public:
  Trainer(RlMath& math, unsigned seed, Run& run) : math_(math), random_(seed), run_(run) {}

  /// Throws `c10::Error` if the run cannot go on.
  void step(const Faults& faults) {
    const Batch batch = roll_out(policy_, math_, faults, random_);
    const at::Tensor feature_mask = batch.mask.unsqueeze(-1);
    const at::Tensor inputs = math_.normalize_observations(batch.observations, feature_mask);
    const at::Tensor advantages = math_.advantages(batch.rewards);
    for (int epoch = 0; epoch < kEpochs; ++epoch) {
      optimizer_.zero_grad();
      const at::Tensor logits = policy_.logits(inputs, batch.banned);
      const PolicyLoss loss = math_.policy_loss(log_probs_of(batch.actions, logits),
                                                batch.log_probs, advantages, batch.mask);
      loss.value.backward();
      optimizer_.step();
      check_weights(loss.value);
      latest_.clip_fraction = loss.clip_fraction.item<double>();
      latest_.kl = loss.kl.item<double>();
    }
    math_.track_observations(batch.observations, feature_mask);
    record_ties(batch.rewards, advantages);
    latest_.reward = math_.mean_reward(batch.rewards).item<double>();
    ++latest_.step;
  }

  const Checkpoint& evaluate() {
    std::mt19937 fixed_episodes;
    const Batch batch = roll_out(policy_, math_, /*faults=*/{}, fixed_episodes);
    latest_.solved = (batch.rewards > 0).mean(at::kDouble).item<double>();
    return run_.curve.emplace_back(latest_);
  }

 private:
  void check_weights(const at::Tensor& loss) const {
    int64_t lost = 0;
    int64_t total = 0;
    for (const at::Tensor& parameter : policy_.parameters()) {
      lost += parameter.isfinite().logical_not().sum().item<int64_t>();
      total += parameter.numel();
    }
    const auto value = loss.item<double>();  // fmt would print a NaN's sign.
    TORCH_CHECK(lost == 0, fmt::format("a loss of {:.3g} left {} of {} weights nonfinite",
                                       std::isnan(value) ? NAN : value, lost, total));
  }

  void record_ties(const at::Tensor& rewards, const at::Tensor& advantages) {
    const at::Tensor groups = rewards.view({-1, kGroupSize});
    const at::Tensor tied = groups.amin(1, /*keepdim=*/true) == groups.amax(1, /*keepdim=*/true);
    const auto largest = advantages.view_as(groups).where(tied, 0).abs().max().item<double>();
    run_.largest_tied_advantage = std::max(run_.largest_tied_advantage, largest);
  }

  RlMath& math_;
  std::mt19937 random_;
  Run& run_;
  Policy policy_;
  torch::optim::Adam optimizer_{policy_.parameters(), kLearningRate};
  Checkpoint latest_{};
};

void record_health(const GuardedMath::HealthByInput& health_by_input, int step, Run& run) {
  for (const auto& [input, health] : health_by_input) {
    run.tallies[input].bad += health.bad().item<int64_t>();
    run.tallies[input].kept += health.kept().item<int64_t>();
    if (!health.ok().item<bool>()) run.findings.push_back({step, health.str()});
  }
}

template <class Work>
double microseconds_of(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

double median(std::vector<double> values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

/// In turns, so that a drifting machine affects both alike.
template <class Textbook, class Guarded>
Microseconds time_in_turns(int rounds, Textbook textbook, Guarded guarded) {
  std::vector<double> textbook_times(rounds), guarded_times(rounds);
  for (int round = 0; round < rounds; ++round) {
    textbook_times[round] = microseconds_of(textbook);
    guarded_times[round] = microseconds_of(guarded);
  }
  return {.textbook = median(textbook_times), .guarded = median(guarded_times)};
}

void reset_torch(unsigned seed) {
  at::set_num_threads(1);  // The tensors are too small to gain from more.
  at::manual_seed(seed);
}

}  // namespace

Run train(Formulas formulas, const Schedule& schedule, unsigned seed, const Progress& progress) {
  reset_torch(seed);
  Run run;
  TextbookMath textbook;
  GuardedMath guarded;
  Trainer trainer(formulas == Formulas::kGuarded ? static_cast<RlMath&>(guarded) : textbook, seed,
                  run);
  trainer.evaluate();

  const auto steps = static_cast<int>(schedule.size());
  const int checkpoint_interval = std::max(1, steps / kCheckpoints);
  for (int step = 1; step <= steps && !run.death; ++step) {
    try {
      trainer.step(schedule[step - 1]);
      record_health(guarded.take_health(), step, run);
      if (step % checkpoint_interval == 0 || step == steps) {
        const Checkpoint& checkpoint = trainer.evaluate();
        if (progress) progress(checkpoint);
      }
    } catch (const c10::Error& error) {
      run.death = {step, error.msg()};
    }
  }
  return run;
}

Microseconds time_losses(unsigned seed) {
  reset_torch(seed);
  TextbookMath textbook;
  GuardedMath guarded;
  std::mt19937 random(seed);
  const Batch batch = roll_out(Policy(), textbook, /*faults=*/{}, random);
  const at::Tensor advantages = textbook.advantages(batch.rewards);
  const at::Tensor log_probs = batch.log_probs.clone().requires_grad_();
  const auto loss_by = [&](RlMath& math) {
    log_probs.mutable_grad().reset();
    math.policy_loss(log_probs, batch.log_probs, advantages, batch.mask).value.backward();
  };
  return time_in_turns(501, [&] { loss_by(textbook); }, [&] { loss_by(guarded); });
}

Microseconds time_updates(unsigned seed) {
  TextbookMath textbook;
  GuardedMath guarded;
  Run unused;
  reset_torch(seed);
  Trainer plain(textbook, seed, unused);
  reset_torch(seed);
  Trainer ours(guarded, seed, unused);
  return time_in_turns(31, [&] { plain.step({}); }, [&] { ours.step({}); });
}

}  // namespace demo
