#pragma once

#include "rlguard/math/shapes.h"

namespace rlguard::math {

struct LogRatioParams {
  double clamp;  ///< Infinite for none.
};

/// The bound on a log-ratio: the clamp, or else the largest finite value.
template <class T>
RLGUARD_INLINE double log_ratio_bound(double clamp) {
  return clamp < kLargest<T> ? clamp : kLargest<T>;
}

/// Inputs: log_p, log_q.
struct LogRatio : Map {
  static constexpr int kInputs = 2;
  static constexpr int kOutputs = 1;
  using Params = LogRatioParams;

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    const double limit = log_ratio_bound<typename Run::Real>(params.clamp);
    const bool clamps = limit == params.clamp;
    const V bound(limit);
    run.each([&](auto& at) {
      const V difference = at[0] - at[1];
      const MaskOf<V> cut = abs(difference) > bound;
      clamps ? at.clamped(cut) : at.saturated(cut);
      at.put(0, within(difference, bound));
    });
  }
};

/// Inputs: log_p, log_q, the incoming gradient. Outputs: the gradients of log_p and log_q.
struct LogRatioGradient : Map {
  static constexpr int kInputs = 3;
  static constexpr int kOutputs = 2;
  using Params = LogRatioParams;

  RLGUARD_INLINE static constexpr Domain domain(int k) {
    return k < 2 ? Domain::kFinite : Domain::kUnchecked;
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    const V bound(log_ratio_bound<typename Run::Real>(params.clamp));
    run.each([&](auto& at) {
      const V gradient = at[2] * one_if<V>(abs(at[0] - at[1]) <= bound);
      at.put(0, gradient);
      at.put(1, -gradient);
    });
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using log_ratio = math::FormulaList<math::LogRatio, math::LogRatioGradient>;
}
