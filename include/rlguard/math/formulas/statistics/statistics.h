#pragma once

#include "rlguard/math/moments.h"
#include "rlguard/math/scaled_sum.h"
#include "rlguard/math/shapes.h"

namespace rlguard::math {

/// The base of formulas that start from the moments of their one input.
struct FromMoments : RowReduction {
  static constexpr int kInputs = 1;
  static constexpr bool kAddsInBlocks = true;
  template <class V>
  using State = Moments<V>;

  template <class Params, class Plan, class Run>
  RLGUARD_INLINE static State<typename Run::Lanes> reduce(const Params& /*params*/,
                                                          const Plan& /*plan*/, Run& run) {
    return reduce_moments(run, 0);
  }
};

/// The base of formulas that start from the comoments of their two inputs.
struct FromComoments : RowReduction {
  static constexpr int kInputs = 2;
  template <class V>
  using State = Comoments<V>;

  template <class Params, class Plan, class Run>
  RLGUARD_INLINE static State<typename Run::Lanes> reduce(const Params& /*params*/,
                                                          const Plan& /*plan*/, Run& run) {
    return reduce_comoments(run, 0, 1);
  }
};

struct StatsParams {
  double correction;
};

/// Row outputs: sum, mean, var, std, min, max.
struct Stats : FromMoments {
  static constexpr int kRowOutputs = 6;
  using Params = StatsParams;

  RLGUARD_INLINE static constexpr bool needs_values(const Params& /*params*/, int k) {
    return k > 0;
  }

  template <class T, class W>
  RLGUARD_INLINE static void finish(const Params& params, const Moments<W>& m, Row<Stats, W>& row) {
    row.out = {saturate<T>(quotient(m.sum, W(1)), row.saturated),
               mean_of(m),
               saturate<T>(variance_of(m, params.correction), row.saturated),
               saturate<T>(deviation_of(m, params.correction), row.saturated),
               m.low,
               m.high};
  }
};

/// Moments, and how many values lie at either extreme.
template <class V>
struct TiedMoments {
  Moments<V> moments;
  V lows, highs;
  RLGUARD_FIELDS(moments, lows, highs);
};

template <class V>
RLGUARD_INLINE TiedMoments<V> merge(const TiedMoments<V>& a, const TiedMoments<V>& b) {
  const Moments<V> m = merge(a.moments, b.moments);
  return {m, only(a.moments.low == m.low, a.lows) + only(b.moments.low == m.low, b.lows),
          only(a.moments.high == m.high, a.highs) + only(b.moments.high == m.high, b.highs)};
}

/// Row inputs: the incoming gradients of sum, mean, var, std, min and max. Ties share the last two.
struct StatsGradient : RowReduction {
  static constexpr int kInputs = 1;
  static constexpr int kOutputs = 1;
  static constexpr int kRowInputs = Stats::kRowOutputs;

  struct Params : StatsParams {
    bool extremes;  ///< False if neither of them has an incoming gradient.
  };
  template <class V>
  using State = TiedMoments<V>;
  template <class V>
  struct Plan {
    Centring<V> centred;
    V constant, slope, step;
    V low, of_low, high, of_high;
    RLGUARD_FIELDS(centred, constant, slope, step, low, of_low, high, of_high);
  };

  template <class Run, class V>
  RLGUARD_INLINE static State<V> reduce(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    State<V> tied{reduce_moments(run, 0), V(0), V(0)};
    if (!params.extremes) return tied;
    run.each([&](auto& at) {
      at.add(tied.lows, one_if<V>(at[0] == tied.moments.low));
      at.add(tied.highs, one_if<V>(at[0] == tied.moments.high));
    });
    return tied;
  }

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& params, const State<W>& tied,
                                       Row<StatsGradient, W>& row) {
    const Moments<W>& m = tied.moments;
    const auto fits = [](W value) { return abs(value) <= W(kLargest<T>); };
    const W variance = scaled_variance(m, params.correction);
    const MaskOf<W> spread = variance > W(0);
    const W share = W(1) / (m.count - W(params.correction));
    const W of_var =
        only(spread && fits(variance_of(m, params.correction)), W(2) * share * unit_for(m.unit));
    const W of_std =
        only(spread && fits(deviation_of(m, params.correction)), share / sqrt(variance));
    // Deviations in units can be as small as an ulp, so the slope can overflow where the gradient
    // does not. A large slope is therefore applied in two steps.
    const W step = select(fits(row.in[2] * of_var + row.in[3] * of_std), W(1), W(0x1p64));
    return {centring<T>(m),
            row.in[0] * one_if<W>(fits(quotient(m.sum, W(1)))) + row.in[1] / m.count,
            row.in[2] / step * of_var + row.in[3] / step * of_std,
            step,
            m.low,
            divide_or_zero(row.in[4], tied.lows),
            m.high,
            divide_or_zero(row.in[5], tied.highs)};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& plan, Run& run) {
    run.each([&](auto& at) {
      const V smooth = plan.constant + plan.centred(at[0]) * plan.slope * plan.step;
      if (!params.extremes) return at.put(0, smooth);
      at.put(0, smooth + only(at[0] == plan.low, plan.of_low) +
                    only(at[0] == plan.high, plan.of_high));
    });
  }
};

/// Row output: the mean.
struct Mean : RowReduction {
  static constexpr int kInputs = 1;
  static constexpr int kRowOutputs = 1;
  template <class V>
  using State = BigSum<V>;

  RLGUARD_INLINE static constexpr bool needs_values(const Params& /*params*/, int /*k*/) {
    return true;
  }

  template <class Run, class V>
  RLGUARD_INLINE static BigSum<V> reduce(const Params& /*params*/, const Plan<V>& /*plan*/,
                                         Run& run) {
    V plain(0);
    run.each([&](auto& at) { at.add(plain, at[0]); });
    return big_sum_of_input(run, 0, plain);
  }

  template <class T, class W>
  RLGUARD_INLINE static void finish(const Params& /*params*/, const BigSum<W>& sum,
                                    Row<Mean, W>& row) {
    // A mean always fits; only rounding can carry it past the largest value.
    row.out[0] = within(quotient(sum, row.used), W(kLargest<T>));
  }
};

/// Row input: the incoming gradient.
struct MeanGradient : RowReduction {
  static constexpr int kInputs = 1;
  static constexpr int kOutputs = 1;
  static constexpr int kRowInputs = 1;
  template <class V>
  using Plan = Array<V, 1>;

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& /*params*/, const Nothing<W>& /*state*/,
                                       Row<MeanGradient, W>& row) {
    return {row.in[0] / row.used};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& /*params*/, const Plan<V>& plan, Run& run) {
    run.each([&](auto& at) { at.put(0, plan[0]); });
  }
};

/// 1 / (|x - mean| |y - mean|) in the comoments' units; 0 if either side is constant.
template <class V>
RLGUARD_INLINE V inverse_spreads(const Comoments<V>& m) {
  return divide_or_zero(V(1), sqrt(m.x.squares) * sqrt(m.y.squares));
}

template <class V>
RLGUARD_INLINE V correlation_of(const Comoments<V>& m) {
  return within(m.products * inverse_spreads(m), V(1));
}

/// Row output: the correlation.
struct Pearson : FromComoments {
  static constexpr int kRowOutputs = 1;

  RLGUARD_INLINE static constexpr bool needs_values(const Params& /*params*/, int /*k*/) {
    return true;
  }

  template <class T, class W>
  RLGUARD_INLINE static void finish(const Params& /*params*/, const Comoments<W>& m,
                                    Row<Pearson, W>& row) {
    row.out[0] = correlation_of(m);
  }
};

/// Row input: the incoming gradient. Outputs: the gradients of x and y.
struct PearsonGradient : FromComoments {
  static constexpr int kOutputs = 2;
  static constexpr int kRowInputs = 1;

  template <class V>
  struct Plan {
    Centring<V> x, y;
    V gain, y_on_x, x_on_y;  ///< The last two are regression slopes.
    UnitRatio<V> x_scale, y_scale;
    RLGUARD_FIELDS(x, y, gain, y_on_x, x_on_y, x_scale, y_scale);
  };

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& /*params*/, const Comoments<W>& m,
                                       Row<PearsonGradient, W>& row) {
    const W unit = min(unit_for(row.in[0]), W(kLargest<T>));
    return {centring<T>(m.x),
            centring<T>(m.y),
            row.in[0] * unit * inverse_spreads(m),
            divide_or_zero(m.products, m.x.squares),
            divide_or_zero(m.products, m.y.squares),
            UnitRatio<W>::of(m.x.unit, unit),
            UnitRatio<W>::of(m.y.unit, unit)};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& /*params*/, const Plan<V>& plan, Run& run) {
    run.each([&](auto& at) {
      const V x = plan.x(at[0]);
      const V y = plan.y(at[1]);
      at.put(0, plan.x_scale((y - plan.y_on_x * x) * plan.gain));
      at.put(1, plan.y_scale((x - plan.x_on_y * y) * plan.gain));
    });
  }
};

/// Inputs: predictions x, targets y. Row output: 1 - var(y - x) / var(y), or 0 if y is constant.
struct ExplainedVariance : FromComoments {
  static constexpr int kRowOutputs = 1;

  RLGUARD_INLINE static constexpr bool needs_values(const Params& /*params*/, int /*k*/) {
    return true;
  }

  template <class T, class W>
  RLGUARD_INLINE static void finish(const Params& /*params*/, const Comoments<W>& m,
                                    Row<ExplainedVariance, W>& row) {
    const Scaled<W> units = scaled(m.y.unit) / scaled(m.x.unit);
    const Scaled<W> explained = units * (scaled(W(2) * m.products) - units * scaled(m.x.squares));
    const W share = only(m.y.squares > W(0), value_of(explained / scaled(m.y.squares)));
    row.out[0] = saturate<T>(min(share, W(1)), row.saturated);
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using statistics =
    math::FormulaList<math::Stats, math::StatsGradient, math::Mean, math::MeanGradient,
                      math::Pearson, math::PearsonGradient, math::ExplainedVariance>;
}
