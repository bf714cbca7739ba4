#pragma once

#include "rlguard/math/formulas/statistics/statistics.h"

namespace rlguard::math {

/// Row inputs: the count, mean and variance of the stream so far, then those of another stream.
/// Row outputs: the mean and variance of both streams and the row together.
struct RunningUpdate : FromMoments {
  static constexpr int kRowInputs = 6;
  static constexpr int kRowOutputs = 2;
  static constexpr bool kWidens = true;

  template <class T, class W>
  RLGUARD_INLINE static void finish(const Params& /*params*/, const Moments<W>& batch,
                                    Row<RunningUpdate, W>& row) {
    const Moments<W> own = moments_of(row.in[0], row.in[1], row.in[2]);
    const Moments<W> other = moments_of(row.in[3], row.in[4], row.in[5]);
    const Moments<W> added = merge_unless_empty(other, other.count, batch, batch.count);
    const Moments<W> all = merge_unless_empty(own, own.count, added, added.count);
    const MaskOf<W> changes = added.count > W(0);
    row.out = {select(changes, mean_of(all), row.in[1]),
               saturate<T>(select(changes, variance_of(all, 0), row.in[2]), row.saturated)};
  }
};

struct RunningScaleParams {
  double eps;
  double clip;     ///< Infinite for none.
  double largest;  ///< Of the result's dtype.
};

/// Inputs: x, then the stream's count, mean and variance, and for the gradient the incoming one.
template <bool kGradient>
struct RunningScale : Map {
  static constexpr int kInputs = kGradient ? 5 : 4;
  static constexpr int kOutputs = 1;
  static constexpr bool kWidens = true;

  using Params = RunningScaleParams;

  RLGUARD_INLINE static constexpr Domain domain(int k) {
    return k == 0 ? Domain::kFinite : Domain::kUnchecked;
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    const bool clips = params.clip <= params.largest;
    const V bound(clips ? params.clip : params.largest);
    V variance(kNan), inverse(0), squares(0);
    const auto gain_at = [&](auto& at) RLGUARD_ALWAYS {
      // Often one variance serves all positions, and a root and a division cost more than the rest.
      if (any(!(at[3] == variance))) {
        variance = at[3];
        inverse = divide_or_zero(V(1), sqrt(variance + V(params.eps)));
      }
      return select(at[1] > V(0), inverse, V(1));
    };
    const auto put = [&](auto& at, V value, V gain) RLGUARD_ALWAYS {
      if constexpr (kGradient) {
        at.put(0, at[4] * only(abs(value) <= bound, gain));
      } else {
        at.put(0, within(value, bound));
      }
    };
    run.each([&](auto& at) RLGUARD_ALWAYS {
      const V gain = gain_at(at), value = (at[0] - at[2]) * gain;
      at.add(squares, value * value);
      put(at, value, gain);
    });
    if (!may_reach(squares, params.largest)) return;
    run.each_rarely([&](auto& at) {
      const V gain = gain_at(at), difference = at[0] - at[2];
      const V value = select(is_finite(difference), difference * gain,
                             (at[0] * V(0.5) - at[2] * V(0.5)) * gain * V(2));
      if (!kGradient && !clips) at.saturated(abs(value) > bound);
      put(at, value, gain);
    });
  }
};

using RunningNormalize = RunningScale<false>;
using RunningNormalizeGradient = RunningScale<true>;

}  // namespace rlguard::math

namespace rlguard::formulas {
using running_stats =
    math::FormulaList<math::RunningUpdate, math::RunningNormalize, math::RunningNormalizeGradient>;
}
