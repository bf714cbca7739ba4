// Group advantages over a baseline other than the plain mean.
#pragma once

#include "rlguard/math/moments.h"
#include "rlguard/math/shapes.h"

namespace rlguard::math {

template <class V>
struct Baselines {
  Moments<V> moments;
  V runner_up;
  V weight_unit, weight;  ///< The sum of the weights is `weight / weight_unit`.
  V shift;                ///< The weighted mean less the plain one, in the moments' unit.
  RLGUARD_FIELDS(moments, runner_up, weight_unit, weight, shift);
};

template <class V>
RLGUARD_INLINE Baselines<V> merge(const Baselines<V>& a, const Baselines<V>& b) {
  const Moments<V> m = merge(a.moments, b.moments);
  const V unit = min(a.weight_unit, b.weight_unit);
  const auto weight_of = [&](const Baselines<V>& side) {
    return side.weight * (unit * unit_for(side.weight_unit));
  };
  const auto moment_of = [&](const Baselines<V>& side) {
    return weight_of(side) * (side.shift * (m.unit * unit_for(side.moments.unit)) +
                              gap(m, in_unit(side.moments, m.unit)));
  };
  const V weight = weight_of(a) + weight_of(b);
  return {m, max(min(a.moments.high, b.moments.high), max(a.runner_up, b.runner_up)), unit, weight,
          divide_or_zero(moment_of(a) + moment_of(b), weight)};
}

/// Inputs: scores, weights. The baseline is the weighted mean, or the plain one if all weights are
/// 0. For pass@k it is the runner-up, and nothing below that counts.
struct GroupBaseline : RowReduction {
  static constexpr int kInputs = 2;
  static constexpr int kOutputs = 1;

  struct Params {
    double eps;
    bool runner_up;
    bool scale;
  };
  template <class V>
  using State = Baselines<V>;
  template <class V>
  struct Plan {
    Centring<V> centred;
    V gain, floor;
    RLGUARD_FIELDS(centred, gain, floor);
  };

  RLGUARD_INLINE static constexpr Domain domain(int k) {
    return k == 0 ? Domain::kFinite : Domain::kNonNegative;
  }

  template <class Run, class V>
  RLGUARD_INLINE static State<V> reduce(const Params& /*params*/, const Plan<V>& /*plan*/,
                                        Run& run) {
    const Moments<V> m = reduce_moments(run, 0);
    const Centring<V> centred = centring<typename Run::Real>(m);
    V heaviest(0), leaders(0), lower(-kInfinity), weight(0), moment(0);
    run.each([&](auto& at) {
      at.raise(heaviest, at[1]);
      at.add(leaders, one_if<V>(at[0] == m.high));
      at.raise(lower, select(at[0] < m.high, V(at[0]), V(-kInfinity)));
    });
    const V unit = unit_for(heaviest);
    run.each([&](auto& at) {
      at.add(weight, at[1] * unit);
      at.add(moment, at[1] * unit * centred(at[0]));
    });
    return {m, select(leaders > V(1), m.high, lower), unit, weight, divide_or_zero(moment, weight)};
  }

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& params, const State<W>& state,
                                       Row<GroupBaseline, W>& /*row*/) {
    const Moments<W>& own = state.moments;
    const Moments<W> m = params.scale ? in_unit(own, min(own.unit, unit_for(W(params.eps)))) : own;
    Centring<W> centred = centring<T>(m);
    centred.offset = centred.offset + state.shift * (m.unit * unit_for(own.unit));
    if (params.runner_up) {
      const W second = select(m.count > W(1), state.runner_up, m.high);
      // A huge negative score must not set the unit of a small lead.
      const W unit = params.scale ? m.unit : min(unit_for(max(abs(second), abs(m.high))), W(1));
      centred = {unit, second * unit, W(0)};
    }
    const W divisor = sqrt(scaled_variance(m, 1)) + W(params.eps) * m.unit;
    const W gain = params.scale ? divide_or_zero(W(1), divisor) : unit_for(centred.unit);
    return {centred, min(gain, W(kLargest<T>)), W(params.runner_up ? 0 : -kInfinity)};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& /*params*/, const Plan<V>& plan, Run& run) {
    const V largest(kLargest<typename Run::Real>);
    run.each([&](auto& at) {
      const V value = max(plan.centred(at[0]), plan.floor) * plan.gain;
      at.saturated(abs(value) > largest);
      at.put(0, within(value, largest));
    });
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using baselines = math::FormulaList<math::GroupBaseline>;
}
