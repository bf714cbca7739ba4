// One PPO run, and the record that it leaves.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "faults.h"

namespace demo {

enum class Formulas : uint8_t { kTextbook, kGuarded };

struct Checkpoint {
  int step;
  double solved;  ///< The share of fresh, fault-free episodes that reach their goal.
  double reward;  ///< This and the next two are of the last training batch.
  double clip_fraction;
  double kl;
};

struct Event {
  int step;
  std::string what;
};

struct Tally {
  int64_t bad = 0;
  int64_t kept = 0;
};

struct Run {
  std::vector<Checkpoint> curve;
  std::optional<Event> death;
  std::vector<Event> findings;           ///< Each health record that was not ok.
  std::map<std::string, Tally> tallies;  ///< By the kind of input.
  double largest_tied_advantage = 0;     ///< In groups of equal rewards, where it should be 0.
};

using Progress = std::function<void(const Checkpoint&)>;

/// Takes one step for each entry of `schedule`, or as many as the run survives.
Run train(Formulas formulas, const Schedule& schedule, unsigned seed,
          const Progress& progress = {});

struct Microseconds {
  double textbook;
  double guarded;
};

/// The median time of the loss with its metrics and its backward pass, on one batch of episodes.
Microseconds time_losses(unsigned seed);
/// That of a whole update: the rollout, the advantages and every epoch.
Microseconds time_updates(unsigned seed);

}  // namespace demo
