// The targets of distributional critics: mass that falls between evenly spaced atoms.
#pragma once

#include "rlguard/math/shapes.h"

namespace rlguard::math {

/// Inputs: an atom's probability, the reward, the discount. The atom moves to reward + discount *
/// atom. Outputs: the index of the atom below that, and the mass for it and for the next.
struct SplitMass : Map {
  static constexpr int kInputs = 3;
  static constexpr int kOutputs = 3;
  static constexpr bool kWidens = true;

  struct Params {
    double low, step;
    double last;  ///< The index of the highest atom.
  };

  RLGUARD_INLINE static constexpr Domain domain(int k) {
    return k == 1 ? Domain::kFinite : Domain::kNonNegative;
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    const V low(params.low), step(params.step), last(params.last);
    run.each([&](auto& at) {
      const V moved = at[1] + at[2] * (low + at.place().position() * step);
      const V place = clamp((moved - low) / step, V(0), last);
      const V below = clamp(nearest_integer(place - V(0.5)), V(0), last - V(1));
      at.put(0, below);
      at.put(1, at[0] * (below + V(1) - place));
      at.put(2, at[0] * (place - below));
    });
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using projection = math::FormulaList<math::SplitMass>;
}
