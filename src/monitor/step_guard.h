// What the guards of C++ and Python share: all but their hooks.
#pragma once

#include "rlguard/monitor.h"
#include "rlguard/sentinel.h"

namespace rlguard::monitor {

/// A step is `judge`, then `check_weights` if that asks for it, then `conclude`. All ranks of the
/// group make the same calls, and throw together.
class StepGuard {
 public:
  enum Weights : uint8_t { kNone, kTrained, kAll };

  StepGuard(const NamedTensors& parameters, const SentinelOptions& options);

  Sentinel& sentinel() { return sentinel_; }
  /// Begins a new history for other parameters. The counts and the step's number go on.
  void follow(const NamedTensors& parameters);

  /// Says which weights are due for a check. Reading them at every step would double the cost, and
  /// a nonfinite one that matters soon spoils a gradient.
  Weights judge(const std::vector<at::Tensor>& gradients, const NumberOrTensor& loss_scale);
  /// Throws FaultError if one is not finite.
  void check_weights(const NamedTensors& weights) const;
  /// Copies a model's small floating buffers, such as a batch norm's running statistics.
  void keep(const std::vector<at::Tensor>& buffers);
  /// Reports or throws what `judge` found, and says whether the step may be taken. If not, the
  /// buffers that its forward passes made nonfinite get back the values that were kept.
  bool conclude(const std::vector<at::Tensor>& buffers);

  Monitor::Counters metrics() const;
  StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

 private:
  enum Count : uint8_t { kSteps, kSkippedSteps, kStreak, kOverflows, kNearAlarms, kCounts };

  void restore(const std::vector<at::Tensor>& buffers) const;

  SentinelOptions options_;
  Sentinel sentinel_;
  std::vector<std::string> names_;
  std::vector<at::Tensor> kept_;
  bool only_reports_;  ///< The mode "log" was asked for by name.
  std::vector<int64_t> counts_ = std::vector<int64_t>(kCounts);
  int64_t steps_to_weights_ = 0;
  std::string news_;  ///< Of a fault, until it is concluded.
  bool stops_ = false;
};

}  // namespace rlguard::monitor
