// The runs that `explain` needs, and what it makes of them. C++ and Python each run the step.
#pragma once

#include "explain/observer.h"
#include "rlguard/explain.h"

namespace rlguard::explanation {

/// The first run finds the origins that may have reached the loss or a gradient. The second keeps
/// evidence of them, and shows whether the step repeats. If there are several, each further run
/// repairs all but one, until one is enough to spoil the step.
class Explainer {
 public:
  explicit Explainer(Model model) : model_(std::move(model)) {}

  /// Starts to observe, unless the answer is known.
  bool begin_run();
  /// After the backward pass.
  void end_run() { conclude(observer_->finish()); }
  /// Ends a run that threw. False if no bad value explains that.
  bool end_failed_run(const std::string& error);
  void abandon_run() { observer_.reset(); }

  Observer* observer() { return observer_.get(); }
  const Explanation& answer() const {
    TORCH_INTERNAL_ASSERT(answer_.has_value());
    return *answer_;  // NOLINT(bugprone-unchecked-optional-access)
  }

 private:
  Plan next_plan() const;
  void conclude(Trace trace);
  const Origin& suspect(size_t k) const { return runs_[0].origins[runs_[0].suspects[k]]; }

  Model model_;
  std::unique_ptr<Observer> observer_;
  std::vector<Trace> runs_;  ///< The first two.
  size_t cleared_ = 0;       ///< The suspects that did not spoil the step alone.
  std::string error_;
  std::optional<Explanation> answer_;
};

}  // namespace rlguard::explanation
