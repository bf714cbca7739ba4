#pragma once

#include "rlguard/math/big_sum.h"
#include "rlguard/math/logits.h"

namespace rlguard::math {

struct TemperatureParams {
  double largest;  ///< Of the logits' dtype.
};

template <class V>
struct LogitRange {
  V high;            ///< The largest logit that is not NaN.
  V low;             ///< The smallest that is not banned; +inf if there is none.
  Place<V> peak;     ///< The first place of `high`, for greedy rows alone.
  BadValue<V> flaw;  ///< The first NaN or +inf.
  RLGUARD_FIELDS(high, low, peak, flaw);
};

template <class V>
RLGUARD_INLINE LogitRange<V> merge(const LogitRange<V>& a, const LogitRange<V>& b) {
  const MaskOf<V> a_leads = a.high > b.high || (a.high == b.high && a.peak < b.peak);
  return {max(a.high, b.high), min(a.low, b.low), select_fields<V>(a_leads, a.peak, b.peak),
          earlier_flaw(a.flaw, b.flaw)};
}

template <class V>
RLGUARD_INLINE V without_nan(V x) {
  return select(is_nan(x), V(-kInfinity), x);
}

template <class Run, class V>
RLGUARD_INLINE LogitRange<V> scan_range(Run& run, V lowest, MaskOf<V> greedy) {
  const V infinity(kInfinity);
  LogitRange<V> range{-infinity, infinity, {infinity, infinity}, no_flaw<V>()};
  run.each([&](auto& at) {
    const V x = at[0];
    at.raise(range.high, select(x < infinity, x, infinity));
    at.lower(range.low, select(x > lowest, x, infinity));
  });
  if (any(range.high == infinity)) {
    range.flaw = find_flaw(run, InputLogits{}, 0);
    range.high = -infinity;
    run.each_rarely([&](auto& at) { at.raise(range.high, without_nan(at[0])); });
  }
  if (any(greedy)) range.peak = find_first(run, [&](auto& at) { return at[0] == range.high; });
  return range;
}

template <class T, class W>
RLGUARD_INLINE MaskOf<W> is_greedy(W temperature) {
  const W rounded = round_to<T>(temperature);
  return is_finite(rounded) && rounded <= W(0);
}

/// Input: logits. Row input: the temperature. Row output: what the gradient is divided by, or 0 for
/// a row that has none.
struct Temperature : LogitReduction, Speculative {
  static constexpr int kInputs = 1;
  static constexpr int kOutputs = 1;
  static constexpr int kRowInputs = 1;
  static constexpr int kRowOutputs = 1;
  using Params = TemperatureParams;

  enum Mode : uint8_t {
    kDivide,  ///< logits / T.
    kShift,   ///< (logits - shift) / T, with NaN banned.
    kGreedy,  ///< All the mass on `peak`.
    kShare,   ///< The mass shared by the entries equal to `shift`: +inf, or a ban.
  };

  template <class V>
  using State = LogitRange<V>;
  template <class V>
  struct Plan {
    V mode, divisor, shift;
    Place<V> peak;
    RLGUARD_FIELDS(mode, divisor, shift, peak);
  };

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& /*params*/, const Array<W, 1>& in) {
    return {only(is_greedy<T>(in[0]), W(kGreedy)), divisor_for<T>(in[0]), W(0), {W(0), W(0)}};
  }

  template <class Run, class V>
  RLGUARD_INLINE static LogitRange<V> reduce(const Params& params, const Plan<V>& plan, Run& run) {
    return scan_range(run, V(-params.largest), plan.mode == V(kGreedy));
  }

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& params, const LogitRange<W>& range,
                                       Row<Temperature, W>& row) {
    const W largest(params.largest);
    Plan<W> plan = prepare<T>(params, row.in);

    const MaskOf<W> bad =
        epilogue(row, first_fault<W>(range.flaw, row_fault(range.high <= -largest, range.high, 0),
                                     row_fault(!is_finite(row.in[0]), row.in[0], 1)));

    // A ban by the lowest finite value holds without a shift unless the peak would sink to it.
    const W high = range.high / plan.divisor;
    const W low = min(range.low, range.high) / plan.divisor;
    const MaskOf<W> sinks = plan.divisor < W(1) && high < -largest * W(0.99);
    const MaskOf<W> shifts = high > largest || low < -largest || sinks;
    const MaskOf<W> shares = !is_finite(range.high) || range.high <= -largest;
    const MaskOf<W> greedy = plan.mode == W(kGreedy);
    const MaskOf<W> scales = !shares && !greedy;

    plan.mode =
        select(scales, only(shifts || bad, W(kShift)), select(shares, W(kShare), plan.mode));
    plan.shift = only(shifts || shares, range.high);
    plan.peak = range.peak;
    row.remap = plan.mode;
    const W lowest_shifted = (min(range.low, range.high) - range.high) / plan.divisor;
    row.saturated = one_if<W>(scales && shifts && lowest_shifted < -largest);
    row.out[0] = only(scales && !bad, plan.divisor);
    return plan;
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& plan, Run& run) {
    const V banned(-kInfinity);
    const V lowest(-params.largest);
    const auto divided = [&](V x, V moved) {
      return select(x > lowest, max(moved / plan.divisor, lowest), x);
    };
    if (!any(plan.mode > V(kDivide))) {
      run.each([&](auto& at) { at.put(0, divided(at[0], at[0])); });
      return;
    }
    run.each([&](auto& at) {
      const V x = without_nan(at[0]);
      const MaskOf<V> wins = (plan.mode == V(kGreedy) && at.place() == plan.peak) ||
                             (plan.mode == V(kShare) && x == plan.shift);
      at.put(0, select(plan.mode > V(kShift), only(!wins, banned), divided(x, x - plan.shift)));
    });
  }
};

/// The base of both gradients. Inputs: the scaled logits and their incoming gradient. Row input:
/// the row output of Temperature.
template <class Shape>
struct FromScaledLogits : OverLogits<Shape> {
  static constexpr int kInputs = 2;
  static constexpr int kRowInputs = 1;
  using Params = TemperatureParams;

  /// False for banned and saturated entries; true for the NaN of a propagated row.
  template <class V>
  RLGUARD_INLINE static MaskOf<V> is_live(const Params& params, V logit) {
    return !(logit <= V(-params.largest));
  }
};

struct TemperatureLogitGradient : FromScaledLogits<Map> {
  static constexpr int kOutputs = 1;
  template <class V>
  using Plan = Array<V, 1>;

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& /*params*/, const Array<W, 1>& divisor) {
    return divisor;
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& divisor, Run& run) {
    const MaskOf<V> scales = !(divisor[0] == V(0));
    run.each(
        [&](auto& at) { at.put(0, only(scales && is_live(params, at[0]), at[1] / divisor[0])); });
  }
};

/// Row output: the gradient of the temperature, -sum(scaled * incoming) / T.
struct TemperatureGradient : FromScaledLogits<RowReduction> {
  static constexpr int kRowOutputs = 1;
  template <class V>
  using State = BigSum<V>;

  template <class Run, class V>
  RLGUARD_INLINE static BigSum<V> reduce(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    V plain(0);
    run.each([&](auto& at) { at.add(plain, only(is_live(params, at[0]), at[0] * at[1])); });
    return big_sum(run, plain, [&](auto& at) {
      const MaskOf<V> live = is_live(params, at[0]);
      return scaled(only(live, at[0])) * scaled(only(live, at[1]));
    });
  }

  template <class T, class W>
  RLGUARD_INLINE static void finish(const Params& /*params*/, const BigSum<W>& sum,
                                    Row<TemperatureGradient, W>& row) {
    const W divisor = row.in[0];
    row.out[0] = select(is_nan(divisor), divisor, only(divisor > W(0), -quotient(sum, divisor)));
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using temperature =
    math::FormulaList<math::Temperature, math::TemperatureLogitGradient, math::TemperatureGradient>;
}
