// What goes wrong in real rollouts, and at which steps it does so here.
#pragma once

#include <array>
#include <cstdint>
#include <random>
#include <set>
#include <string_view>
#include <vector>

namespace demo {

enum class Fault : uint8_t {
  kNanPadding,
  kInfPadding,
  kNanLogProb,
  kNanReward,
  kEqualRewards,
  kGreedyRows
};

struct FaultKind {
  Fault fault;
  std::string_view name;
  double share_of_steps;
};

inline constexpr auto kFaultKinds = std::to_array<FaultKind>({
    {Fault::kNanPadding, "observations padded with NaN", 0.5},
    {Fault::kInfPadding, "old log-probs padded with -inf", 0.5},
    {Fault::kNanLogProb, "one NaN old log-prob", 0.1},
    {Fault::kNanReward, "one NaN reward", 0.1},
    {Fault::kEqualRewards, "groups of equal rewards", 0.25},
    {Fault::kGreedyRows, "greedy rows, banned actions", 0.25},
});

using Faults = std::set<Fault>;

/// The faults of each step of a run.
using Schedule = std::vector<Faults>;

inline Schedule random_schedule(int steps, int clean_steps, unsigned seed) {
  std::mt19937 random(seed);
  Schedule schedule(steps);
  for (int step = clean_steps; step < steps; ++step) {
    for (const FaultKind& kind : kFaultKinds) {
      if (std::bernoulli_distribution(kind.share_of_steps)(random)) {
        schedule[step].insert(kind.fault);
      }
    }
  }
  return schedule;
}

}  // namespace demo
