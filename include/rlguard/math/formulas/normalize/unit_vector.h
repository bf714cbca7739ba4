#pragma once

#include "rlguard/math/moments.h"
#include "rlguard/math/shapes.h"

namespace rlguard::math {

/// The sum of a * b over a row, with each side in a unit of its own.
template <class V>
struct Dot {
  V a_unit, b_unit, sum;
  RLGUARD_FIELDS(a_unit, b_unit, sum);
};

template <class V>
RLGUARD_INLINE Dot<V> merge(const Dot<V>& first, const Dot<V>& second) {
  const V a_unit = min(first.a_unit, second.a_unit);
  const V b_unit = min(first.b_unit, second.b_unit);
  const auto rescaled = [&](const Dot<V>& dot) {
    return dot.sum * (a_unit * unit_for(dot.a_unit)) * (b_unit * unit_for(dot.b_unit));
  };
  return {a_unit, b_unit, rescaled(first) + rescaled(second)};
}

template <class Run, class V = typename Run::Lanes>
RLGUARD_INLINE V scan_unit(Run& run, int k) {
  V peak(0);
  run.each([&](auto& at) { at.raise(peak, abs(at[k])); });
  return unit_for(peak);
}

template <class Run, class V>
RLGUARD_INLINE Dot<V> scan_dot(Run& run, int a, V a_unit, int b, V b_unit) {
  V sum(0);
  run.each([&](auto& at) { at.add(sum, (at[a] * a_unit) * (at[b] * b_unit)); });
  return {a_unit, b_unit, sum};
}

/// Scales each row to a given length.
struct UnitVector : RowReduction {
  static constexpr int kInputs = 1;
  static constexpr int kOutputs = 1;

  struct Params {
    double length;
    bool fill_zero_rows;  ///< With equal values; otherwise they stay 0.
  };
  template <class V>
  using State = Dot<V>;
  template <class V>
  struct Plan {
    V unit, gain, base;
    RLGUARD_FIELDS(unit, gain, base);
  };

  template <class Run, class V>
  RLGUARD_INLINE static Dot<V> reduce(const Params& /*params*/, const Plan<V>& /*plan*/, Run& run) {
    const V unit = scan_unit(run, 0);
    return scan_dot(run, 0, unit, 0, unit);
  }

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& params, const Dot<W>& square,
                                       Row<UnitVector, W>& row) {
    const W base = params.fill_zero_rows ? only(square.sum == W(0), W(1) / sqrt(row.used)) : W(0);
    return {square.a_unit, divide_or_zero(W(1), sqrt(square.sum)), base};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& plan, Run& run) {
    const V length(params.length);
    run.each([&](auto& at) {
      at.put(0, within(at[0] * plan.unit * plan.gain + plan.base, V(1)) * length);
    });
  }
};

template <class V>
struct Projection {
  Dot<V> square, along;
  RLGUARD_FIELDS(square, along);
};

template <class V>
RLGUARD_INLINE Projection<V> merge(const Projection<V>& a, const Projection<V>& b) {
  return {merge(a.square, b.square), merge(a.along, b.along)};
}

/// Inputs: x and the incoming gradient g. The gradient is (g - x (x . g) / |x|^2) / |x|.
struct UnitVectorGradient : RowReduction {
  static constexpr int kInputs = 2;
  static constexpr int kOutputs = 1;

  RLGUARD_INLINE static constexpr Domain domain(int k) {
    return k == 0 ? Domain::kFinite : Domain::kUnchecked;
  }

  template <class V>
  using State = Projection<V>;
  template <class V>
  struct Plan {
    V x_unit, g_unit, slope, gain;
    UnitRatio<V> scale;
    RLGUARD_FIELDS(x_unit, g_unit, slope, gain, scale);
  };

  template <class Run, class V>
  RLGUARD_INLINE static Projection<V> reduce(const Params& /*params*/, const Plan<V>& /*plan*/,
                                             Run& run) {
    const V unit = scan_unit(run, 0);
    return {scan_dot(run, 0, unit, 0, unit), scan_dot(run, 0, unit, 1, scan_unit(run, 1))};
  }

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& /*params*/, const Projection<W>& state,
                                       Row<UnitVectorGradient, W>& /*row*/) {
    const Dot<W>& along = state.along;
    return {along.a_unit, along.b_unit, divide_or_zero(along.sum, state.square.sum),
            divide_or_zero(W(1), sqrt(state.square.sum)),
            UnitRatio<W>::of(along.a_unit, along.b_unit)};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& /*params*/, const Plan<V>& plan, Run& run) {
    run.each([&](auto& at) {
      const V residual = at[1] * plan.g_unit - at[0] * plan.x_unit * plan.slope;
      at.put(0, plan.scale(residual * plan.gain));
    });
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using unit_vector = math::FormulaList<math::UnitVector, math::UnitVectorGradient>;
}
