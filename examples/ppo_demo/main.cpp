// Trains one maze policy three times from one seed: with the textbook formulas on clean data, with
// the same formulas through faults, and with rlguard through the same faults. Then lets
// a policy die, which rlguard must not hide.
#include <fmt/format.h>
#include <malloc.h>

#include <charconv>
#include <climits>
#include <cstdio>
#include <exception>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dead_policy.h"
#include "report.h"
#include "trainer.h"

namespace demo {
namespace {

constexpr unsigned kSeed = 1;
constexpr int kDefaultSteps = 250;
constexpr double kSolvedOnceLearned = 0.7;

std::optional<int> parse_steps(const std::vector<std::string>& arguments) {
  if (arguments.empty()) return kDefaultSteps;
  if (arguments.size() != 2 || arguments[0] != "--steps") return std::nullopt;
  const char* const end = arguments[1].data() + arguments[1].size();
  int steps = 0;
  const bool is_number = std::from_chars(arguments[1].data(), end, steps).ptr == end;
  return is_number && steps > 0 ? std::optional(steps) : std::nullopt;
}

Run train_aloud(std::string_view title, Formulas formulas, const Schedule& schedule) {
  fmt::print("\n{}\n", title);
  Run run = train(formulas, schedule, kSeed, print_progress);
  if (run.death) fmt::print("  step {:4}   dead\n", run.death->step);
  return run;
}

/// A run dies of its first fault, which says nothing about the others.
void try_each_fault_alone() {
  fmt::print("\nOne step with each fault alone\n");
  for (const FaultKind& kind : kFaultKinds) {
    const Schedule one_step{Faults{kind.fault}};
    print_single_fault(kind, train(Formulas::kTextbook, one_step, kSeed),
                       train(Formulas::kGuarded, one_step, kSeed));
  }
}

bool check_learned(std::string_view name, const Run& run) {
  const double solved = run.curve.back().solved;
  if (!run.death && solved >= kSolvedOnceLearned) return true;
  fmt::print("\nFAILED: the {} run {} at {:.0f}% solved; it should end at {:.0f}% or more.\n", name,
             run.death ? "died" : "ended", 100 * solved, 100 * kSolvedOnceLearned);
  return false;
}

bool check_dead_policy_is_stopped() {
  constexpr int kUpdates = 300;
  fmt::print("\nA dead policy: one weight is NaN, and the loop looks at no result\n");
  std::fflush(stdout);
  const std::optional<Event> stop = train_dead_policy(kUpdates, kSeed);
  if (stop) {
    fmt::print("  stopped at update {}: {}\n", stop->step, stop->what);
  } else {
    fmt::print("\nFAILED: it went on for all {} updates.\n", kUpdates);
  }
  return stop.has_value();
}

bool compare(int steps) {
  const int clean_steps = steps / 10;
  const Schedule faulty = random_schedule(steps, clean_steps, kSeed);
  fmt::print("PPO in a maze, {} steps. Faults begin after step {}.\n", steps, clean_steps);
  const Comparison runs{
      .clean =
          train_aloud("1. Textbook formulas, clean data", Formulas::kTextbook, Schedule(steps)),
      .textbook = train_aloud("2. Textbook formulas, faults", Formulas::kTextbook, faulty),
      .guarded = train_aloud("3. rlguard, the same faults", Formulas::kGuarded, faulty),
  };
  try_each_fault_alone();
  print_curves(runs);
  print_fate("The textbook run", runs.textbook, faulty);
  print_fate("The rlguard run", runs.guarded, faulty);
  print_findings(runs.guarded, faulty);
  const bool stopped = check_dead_policy_is_stopped();
  print_times("PPO loss and metrics of one batch, forward + backward", time_losses(kSeed));
  print_times("A whole update", time_updates(kSeed));

  const bool clean_learned = check_learned("clean", runs.clean);
  const bool guarded_learned = check_learned("rlguard", runs.guarded);
  return clean_learned && guarded_learned && stopped;
}

}  // namespace
}  // namespace demo

int main(int argc, char** argv) try {
  const std::optional<int> steps = demo::parse_steps({argv + 1, argv + argc});
  if (!steps) {
    fmt::print(stderr, "usage: rlguard_demo [--steps N], with N > 0 (default {})\n",
               demo::kDefaultSteps);
    return 2;
  }
  // Keeps freed memory, since page faults would otherwise decide the timings.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT_MAX);
  return demo::compare(*steps) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "rlguard_demo: %s\n", error.what());
  return 1;
}
