#include "report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <string>
#include <vector>

namespace demo {
namespace {

std::string curve_cell(const Run& run, size_t index) {
  constexpr int kBarWidth = 20;
  if (index >= run.curve.size()) return "dead";
  const double solved = run.curve[index].solved;
  return fmt::format("{:3.0f}% {}", 100 * solved,
                     std::string(std::lround(solved * kBarWidth), '#'));
}

std::string outcome(const Run& run) {
  if (run.death) return "dies: " + run.death->what;
  if (run.largest_tied_advantage > 0) {
    return fmt::format("goes on, with advantages of up to {:.2g} that should be 0",
                       run.largest_tied_advantage);
  }
  return run.findings.empty() ? "goes on" : "goes on, and reports " + run.findings.front().what;
}

}  // namespace

void print_progress(const Checkpoint& checkpoint) {
  fmt::print("  step {:4}   solved {:3.0f}%   reward {:.3f}   clipped {:.3f}   KL {:+.4f}\n",
             checkpoint.step, 100 * checkpoint.solved, checkpoint.reward, checkpoint.clip_fraction,
             checkpoint.kl);
  std::fflush(stdout);
}

void print_curves(const Comparison& runs) {
  constexpr std::string_view kRow = "  {:>4}   {:27}{:27}{}\n";
  fmt::print("\nEpisodes that reach their goal\n");
  fmt::print(kRow, "step", "textbook, clean data", "textbook, faults", "rlguard, same faults");
  for (size_t i = 0; i < runs.clean.curve.size(); ++i) {
    fmt::print(kRow, runs.clean.curve[i].step, curve_cell(runs.clean, i),
               curve_cell(runs.textbook, i), curve_cell(runs.guarded, i));
  }
}

void print_fate(std::string_view name, const Run& run, const Schedule& schedule) {
  if (!run.death) {
    fmt::print("\n{} took all {} steps.\n", name, schedule.size());
    return;
  }
  std::vector<std::string_view> faults;
  for (const FaultKind& kind : kFaultKinds) {
    if (schedule[run.death->step - 1].contains(kind.fault)) faults.push_back(kind.name);
  }
  fmt::print("\n{} died at step {}: {}.\n", name, run.death->step, run.death->what);
  fmt::print("  That batch had: {}.\n", fmt::join(faults, "; "));
}

void print_findings(const Run& run, const Schedule& schedule) {
  constexpr size_t kShown = 6;
  fmt::print("  The faults that it met:\n");
  for (const FaultKind& kind : kFaultKinds) {
    const auto has_it = [&](const Faults& faults) { return faults.contains(kind.fault); };
    fmt::print("    {:32}in {} steps\n", kind.name, std::ranges::count_if(schedule, has_it));
  }
  fmt::print(
      "  What it found (padding, ties and greedy rows are handled, and are no bad values):\n");
  for (const auto& [input, tally] : run.tallies) {
    fmt::print("    {:32}{} bad of {}\n", input, tally.bad, tally.kept);
  }
  fmt::print("  Where:\n");
  for (size_t i = 0; i < std::min(kShown, run.findings.size()); ++i) {
    fmt::print("    step {:4}   {}\n", run.findings[i].step, run.findings[i].what);
  }
  if (run.findings.size() > kShown) fmt::print("    and {} more\n", run.findings.size() - kShown);
}

void print_single_fault(const FaultKind& kind, const Run& textbook, const Run& guarded) {
  fmt::print("  {}\n    textbook {}\n    rlguard  {}\n", kind.name, outcome(textbook),
             outcome(guarded));
}

void print_times(std::string_view work, const Microseconds& times) {
  fmt::print("\n{}, median on one thread\n", work);
  fmt::print("  textbook {:.0f} us, rlguard {:.0f} us: {:.2f}x\n", times.textbook, times.guarded,
             times.textbook / times.guarded);
}

}  // namespace demo
