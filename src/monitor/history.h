// What a Sentinel remembers of each tensor, and what it makes of a step. Nothing here waits for a
// device.
#pragma once

#include "monitor/rules.h"
#include "monitor/saved_state.h"

namespace rlguard::monitor {

/// For each gradient, the test that it came nearest to failing, or failed by most.
struct Assessment {
  at::Tensor level, test;
  at::Tensor excess;     ///< 1 at the fault level.
  at::Tensor low, high;  ///< The range of the level below, or of kFine.
  at::Tensor misshapen;  ///< It fails some test other than kPeakTest.
  at::Tensor garbled;    ///< It is at fault, and no change in training could explain that.
};

/// What all ranks together made of a step, as 0-dim tensors.
struct Outcome {
  at::Tensor level;
  at::Tensor has_gradient, misshapen, garbled;  ///< Bool: true of some tensor.
};

class History {
 public:
  explicit History(const SentinelOptions& options);

  /// Makes room for `count` tensors on `device`.
  void fit(int64_t count, at::Device device);

  /// Bool: the gradients that are the first real ones of their tensors, whose earlier ones were
  /// far smaller. `sites` says which tensor each belongs to.
  at::Tensor first_real(const Readings& now, const at::Tensor& sites) const;

  /// Zeros for each repeat that is no larger and no more misshapen than an earlier sighting.
  Readings without_copies(const Readings& now, const at::Tensor& sites,
                          const at::Tensor& is_repeat) const;

  /// Where `is_first_real`, the history says nothing.
  Assessment assess(const Readings& now, const at::Tensor& sites,
                    const at::Tensor& is_first_real) const;

  /// Gives kOverflow for the kNonfinite step of a scaled loss, unless too many have come in a row.
  at::Tensor excuse_overflow(const at::Tensor& level) const;

  /// Ends a step. Gives its Sequel.
  at::Tensor advance(const Readings& now, const at::Tensor& sites, const at::Tensor& is_first_real,
                     const Outcome& outcome);

  void save(StateDict& state, int64_t count);
  /// Changes nothing if it throws.
  void load(const SealedState& state, int64_t count);

 private:
  /// The largest of each tensor's rows, which are not negative.
  at::Tensor largest_by_site(const at::Tensor& rows, const at::Tensor& sites) const;

  std::unique_ptr<const Rule> rule_;
  int64_t warmup_, patience_;
  at::Tensor memory_, seen_;
  at::Tensor faults_;    ///< In a row, and finite.
  at::Tensor failures_;  ///< Nonfinite or garbled steps in a row.
  at::Tensor surges_;    ///< Faults of size alone, since the last new baseline.
};

}  // namespace rlguard::monitor
