#pragma once

#include "rlguard/math/shapes.h"

namespace rlguard::math {

/// The sum of e^(x - high).
template <class V>
struct ExpSum {
  V high, sum;
  RLGUARD_FIELDS(high, sum);
};

template <class V>
RLGUARD_INLINE ExpSum<V> merge(const ExpSum<V>& a, const ExpSum<V>& b) {
  const MaskOf<V> a_leads = a.high >= b.high;
  const V factor = exp(-abs(a.high - b.high));
  return {max(a.high, b.high), select(a_leads, a.sum + factor * b.sum, b.sum + factor * a.sum)};
}

/// Row outputs: the result, and the fields of the ExpSum.
struct LogSumExp : RowReduction {
  static constexpr int kInputs = 1;
  static constexpr int kRowOutputs = 3;
  template <class V>
  using State = ExpSum<V>;

  RLGUARD_INLINE static constexpr bool needs_values(const Params& /*params*/, int k) {
    return k == 0;
  }

  /// A weight below e^-87 is lost in the sum anyway.
  template <class Run, class V>
  RLGUARD_INLINE static State<V> reduce(const Params& /*params*/, const Plan<V>& /*plan*/,
                                        Run& run) {
    State<V> state{V(-kInfinity), V(0)};
    run.each([&](auto& at) { at.raise(state.high, at[0]); });
    run.each([&](auto& at) {
      at.add(state.sum, exp_normal(max(at[0] - state.high, V(-kNormalExponent<float>))));
    });
    return state;
  }

  template <class T, class W>
  RLGUARD_INLINE static void finish(const Params& /*params*/, const State<W>& state,
                                    Row<LogSumExp, W>& row) {
    row.out = {state.high + log(max(state.sum, W(1))), state.high, state.sum};
  }
};

/// Row inputs: the fields of the ExpSum, the incoming gradient.
struct LogSumExpGradient : Map {
  static constexpr int kInputs = 1;
  static constexpr int kOutputs = 1;
  static constexpr int kRowInputs = 3;
  template <class V>
  using Plan = Array<V, 2>;

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& /*params*/, const Array<W, 3>& in) {
    return {in[0], in[2] / in[1]};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& /*params*/, const Plan<V>& plan, Run& run) {
    run.each([&](auto& at) { at.put(0, exp(at[0] - plan[0]) * plan[1]); });
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using log_sum_exp = math::FormulaList<math::LogSumExp, math::LogSumExpGradient>;
}
