#pragma once

#include "rlguard/math/exponential.h"
#include "rlguard/math/shapes.h"

namespace rlguard::math {

/// Inputs: x, and for the gradient the incoming one.
template <bool kGradient>
struct Log1mexp : Map {
  static constexpr int kInputs = kGradient ? 2 : 1;
  static constexpr int kOutputs = 1;
  static constexpr double kSkipped = kGradient ? 0 : kNan;

  RLGUARD_INLINE static constexpr Domain domain(int k) {
    return k == 0 ? Domain::kNegative : Domain::kUnchecked;
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& /*params*/, const Plan<V>& /*plan*/, Run& run) {
    run.each([&](auto& at) {
      const V power = exp(at[0]);
      const V minus_one = decay_minus_one<typename Run::Real>(at[0]);
      if constexpr (kGradient) {
        at.put(0, at[1] * power / minus_one);
      } else {
        at.put(0, select(power > V(0.5), log(-minus_one), log_one_plus(-power)));
      }
    });
  }
};

struct TanhNormalParams {
  double largest;  ///< Of the result's dtype.
};

/// Inputs: u, loc, scale, and for their gradients the incoming one. The squash adds
/// -log(1 - tanh(u)^2) = 2 (|u| - log 2 + log(1 + e^(-2|u|))), which cannot cancel or overflow.
template <bool kGradient>
struct TanhNormal : Map {
  static constexpr int kInputs = kGradient ? 4 : 3;
  static constexpr int kOutputs = kGradient ? 3 : 1;
  static constexpr double kSkipped = kGradient ? 0 : kNan;

  using Params = TanhNormalParams;

  RLGUARD_INLINE static constexpr Domain domain(int k) {
    if (k == 2) return Domain::kPositive;
    return k < 2 ? Domain::kFinite : Domain::kUnchecked;
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    constexpr double kHalfLogTwoPi = 0.91893853320467274;
    constexpr double kLogFour = 1.3862943611198906;
    const V largest(params.largest);
    const V half(0.5);
    run.each([&](auto& at) {
      const V size = abs(at[0]);
      const V difference = at[0] - at[1];
      const MaskOf<V> fits = is_finite(difference);
      const V z =
          select(fits, difference, at[0] * half - at[1] * half) / at[2] * select(fits, V(1), V(2));
      // The two terms that can be huge meet at a quarter of their size.
      const V large = V(4) * (size * half - (z * half) * (z * V(0.25)));

      if constexpr (kGradient) {
        const MaskOf<V> live = abs(large) <= largest;
        const V incoming = at[3] * one_if<V>(live);
        const V pull = incoming * only(live, z);
        const V minus_one = decay_minus_one<typename Run::Real>(V(-2) * size);
        const V tanh_size = -minus_one / (V(2) + minus_one);
        // A subnormal z has too few digits to be divided again.
        const MaskOf<V> tiny = abs(z) < V(kSmallestNormal<typename Run::Real>);
        const V prescaled = incoming * (difference * V(0x1p60) / at[2]) / at[2] * V(0x1p-60);
        const V of_loc = select(tiny && is_finite(prescaled), prescaled, pull / at[2]);
        at.put(0, incoming * V(2) * select(at[0] < V(0), -tanh_size, tanh_size) - of_loc);
        at.put(1, of_loc);
        const V early = of_loc * only(live, z) - incoming / at[2];
        at.put(2, select(is_finite(early), early, (pull * only(live, z) - incoming) / at[2]));
      } else {
        at.saturated(abs(large) > largest);
        const V rest =
            V(2) * log_one_plus(exp(V(-2) * size)) - log(at[2]) - V(kHalfLogTwoPi + kLogFour);
        at.put(0, within(large + rest, largest));
      }
    });
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using densities = math::FormulaList<math::Log1mexp<false>, math::Log1mexp<true>,
                                    math::TanhNormal<false>, math::TanhNormal<true>>;
}
