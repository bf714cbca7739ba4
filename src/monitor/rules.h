// The tests that a Sentinel can apply to a tensor, given what it remembers of that tensor.
#pragma once

#include <memory>

#include "monitor/verdict.h"

namespace rlguard::monitor {

/// Magnitudes without the loss scale, one value for each gradient.
struct Readings {
  at::Tensor peak, runner_up, norm, nonzero, size;
};

/// One test of each gradient: the levels bound the distance of `value` from `centre`, in units of
/// `reach`.
struct Trial {
  Test test;
  at::Tensor value, centre, reach;
  std::pair<double, double> levels;
  bool waits = true;  ///< For the warm-up.
};

/// Beyond the elements of nearly any real gradient.
inline constexpr double kHugePeak = 1e3;

/// Up to here, a few large elements can pass for a tensor's usual shape.
inline constexpr double kFewElements = 256;

/// No change in training takes a peak this far, where `usual` is that of Rule::usual_peak.
inline at::Tensor absurd_peak(const at::Tensor& usual) { return usual.mul(1e7).clamp_min(1e6); }

class Rule {
 public:
  /// Refuses options that make no sense.
  static std::unique_ptr<const Rule> of(const SentinelOptions& options);

  Rule() = default;
  Rule(const Rule&) = delete;
  Rule& operator=(const Rule&) = delete;
  virtual ~Rule() = default;

  /// All that gives its memory a meaning.
  virtual std::string identity() const = 0;
  /// Of a tensor's memory, which starts as zeros.
  virtual int64_t width() const = 0;
  virtual int64_t usual_warmup() const = 0;

  /// `memory` has a row for each gradient, and `seen` counts what has entered it.
  virtual std::vector<Trial> trials(const Readings& now, const at::Tensor& memory,
                                    const at::Tensor& seen) const = 0;
  /// The size of each gradient's earlier peaks, roughly; 0 if there were none.
  virtual at::Tensor usual_peak(const at::Tensor& memory, const at::Tensor& seen) const = 0;
  /// What is remembered of each gradient: a row of values that are not negative. A row that is not
  /// finite is left out.
  virtual at::Tensor features(const Readings& now) const = 0;
  virtual at::Tensor remember(const at::Tensor& features, const at::Tensor& memory,
                              const at::Tensor& seen) const = 0;

  /// Bool: the gradients whose largest elements stand out well beyond any that did before.
  virtual at::Tensor is_concentrated(const Readings& now, const at::Tensor& /*memory*/) const {
    return now.peak.new_zeros({}, at::kBool);
  }

  /// Bool: the gradients that are remembered even from a faulty step.
  virtual at::Tensor is_harmless(const Readings& now, const at::Tensor& /*memory*/,
                                 const at::Tensor& /*seen*/) const {
    return now.peak.new_zeros({}, at::kBool);
  }
};

}  // namespace rlguard::monitor
