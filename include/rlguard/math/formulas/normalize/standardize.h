// Centring and scaling a row by its own moments: whitening and group advantages.
#pragma once

#include "rlguard/math/formulas/statistics/statistics.h"

namespace rlguard::math {

/// The base of formulas whose output is (x - mean) * gain + base.
struct Standardize : FromMoments {
  static constexpr int kOutputs = 1;

  template <class V>
  struct Plan {
    Centring<V> centred;
    V gain, base;
    RLGUARD_FIELDS(centred, gain, base);
  };

  template <class Params, class Run, class V>
  RLGUARD_INLINE static void map(const Params& /*params*/, const Plan<V>& plan, Run& run) {
    const V largest(kLargest<typename Run::Real>);
    run.each([&](auto& at) {
      const V value = plan.centred(at[0]) * plan.gain + plan.base;
      at.saturated(abs(value) > largest);
      at.put(0, within(value, largest));
    });
  }
};

struct WhitenParams {
  double root_eps;
  double correction;
  bool center;

  /// A unit in which neither the variance nor eps overflows.
  template <class W>
  RLGUARD_INLINE W unit(const Moments<W>& m) const {
    return min(m.unit, unit_for(W(root_eps)));
  }

  /// 1 / sqrt(var + eps) is `gain * unit`.
  template <class W>
  struct Inverse {
    W gain, unit;
  };

  /// With no variance eps stands alone, and may have underflowed in the moments' unit.
  template <class T, class W>
  RLGUARD_INLINE Inverse<W> inverse_deviation(const Moments<W>& m) const {
    const W variance = scaled_variance(m, correction);
    const MaskOf<W> spread = variance > W(0);
    const W floor = W(root_eps) * m.unit;
    const W deviation = select(spread, sqrt(variance + floor * floor), W(root_eps));
    return {min(divide_or_zero(W(1), deviation), W(kLargest<T>)), select(spread, m.unit, W(1))};
  }
};

struct Whiten : Standardize {
  using Params = WhitenParams;

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& params, const Moments<W>& moments,
                                       Row<Whiten, W>& /*row*/) {
    const Moments<W> m = in_unit(moments, params.unit(moments));
    const auto inverse = params.inverse_deviation<T>(m);
    return {centring<T>(m), min(inverse.gain * (inverse.unit * unit_for(m.unit)), W(kLargest<T>)),
            params.center ? W(0) : mean_of(moments)};
  }
};

/// Inputs: x and the incoming gradient g. With s = sqrt(var + eps), the gradient is
/// (g - mean g) / s - (x - mean x) cov(x, g) / s^3.
struct WhitenGradient : FromComoments {
  static constexpr int kOutputs = 1;
  using Params = WhitenParams;

  RLGUARD_INLINE static constexpr Domain domain(int k) {
    return k == 0 ? Domain::kFinite : Domain::kUnchecked;
  }

  template <class V>
  struct Plan {
    Centring<V> x, g;
    V slope, gain, base;
    UnitRatio<V> scale;
    RLGUARD_FIELDS(x, g, slope, gain, base, scale);
  };

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& params, const Comoments<W>& comoments,
                                       Row<WhitenGradient, W>& /*row*/) {
    const Comoments<W> m = in_units(comoments, params.unit(comoments.x), comoments.y.unit);
    const auto inverse = params.inverse_deviation<T>(m.x);
    const W covariance = m.products / (m.x.count - W(params.correction));
    const MaskOf<W> spread = scaled_variance(m.x, params.correction) > W(0);
    return {centring<T>(m.x),
            centring<T>(m.y),
            only(spread, covariance * inverse.gain * inverse.gain),
            inverse.gain,
            params.center ? W(0) : mean_of(m.y),
            UnitRatio<W>::of(inverse.unit, m.y.unit)};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& /*params*/, const Plan<V>& plan, Run& run) {
    run.each([&](auto& at) {
      const V residual = plan.g(at[1]) - plan.x(at[0]) * plan.slope;
      at.put(0, plan.scale(residual * plan.gain) + plan.base);
    });
  }
};

struct GroupNormalize : Standardize {
  struct Params {
    double eps;
    bool leave_one_out;
    bool scale;
  };

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& params, const Moments<W>& moments,
                                       Row<GroupNormalize, W>& /*row*/) {
    // x - mean(others) = (x - mean) * n / (n - 1).
    const W factor =
        params.leave_one_out ? divide_or_zero(moments.count, moments.count - W(1)) : W(1);
    if (!params.scale) return {centring<T>(moments), factor * unit_for(moments.unit), W(0)};
    const Moments<W> m = in_unit(moments, min(moments.unit, unit_for(W(params.eps))));
    const W divisor = sqrt(scaled_variance(m, 1)) + W(params.eps) * m.unit;
    return {centring<T>(m), min(divide_or_zero(factor, divisor), W(kLargest<T>)), W(0)};
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using standardize = math::FormulaList<math::Whiten, math::WhitenGradient, math::GroupNormalize>;
}
