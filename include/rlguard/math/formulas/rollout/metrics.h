#pragma once

#include "rlguard/math/exponential.h"
#include "rlguard/math/formulas/statistics/statistics.h"

namespace rlguard::math {

struct DriftParams {
  double clamp;
  double log_veto;  ///< -inf for none.
};

/// What is reduced over tokens.
template <class V>
struct TokenDrift {
  Comoments<V> probabilities;
  Moments<V> distance;
  BigSum<V> log_ratio;
  V k3, chi2, catastrophic;
  RLGUARD_FIELDS(probabilities, distance, log_ratio, k3, chi2, catastrophic);
};

template <class V>
RLGUARD_INLINE TokenDrift<V> merge(const TokenDrift<V>& a, const TokenDrift<V>& b) {
  return {merge(a.probabilities, b.probabilities),
          merge(a.distance, b.distance),
          merge(a.log_ratio, b.log_ratio),
          a.k3 + b.k3,
          a.chi2 + b.chi2,
          a.catastrophic + b.catastrophic};
}

template <class V>
struct RowDrift {
  TokenDrift<V> tokens;
  Array<BigSum<V>, 2> log_probs;
  RLGUARD_FIELDS(tokens, log_probs);
};

template <class V>
RLGUARD_INLINE RowDrift<V> merge(const RowDrift<V>& a, const RowDrift<V>& b) {
  return {merge(a.tokens, b.tokens), merge(a.log_probs, b.log_probs)};
}

template <class V>
struct BatchDrift {
  /// The terms of the means over rows, in the order of the results.
  static constexpr int kMeans = 6;

  TokenDrift<V> tokens;
  Array<BigSum<V>, kMeans> terms;
  V rows, highest, lowest, ppl_ratio, chi2, vetoed;
  RLGUARD_FIELDS(tokens, terms, rows, highest, lowest, ppl_ratio, chi2, vetoed);
};

template <class V>
RLGUARD_INLINE BatchDrift<V> merge(const BatchDrift<V>& a, const BatchDrift<V>& b) {
  return {merge(a.tokens, b.tokens), merge(a.terms, b.terms), a.rows + b.rows,
          max(a.highest, b.highest), min(a.lowest, b.lowest), a.ppl_ratio + b.ppl_ratio,
          a.chi2 + b.chi2,           a.vetoed + b.vetoed};
}

/// Inputs: log_probs, rollout_log_probs. Row outputs: the metrics, as their declaration lists
/// them.
struct RolloutMetrics : TotalReduction {
  static constexpr int kInputs = 2;
  static constexpr int kBehaviorInput = 1;
  static constexpr int kTemps = 3;
  static constexpr int kRowOutputs = 20;
  using Params = DriftParams;

  RLGUARD_INLINE static constexpr int fetching_pass(const Params& /*params*/, int k) {
    return k == kInputs ? 1 : 0;
  }

  template <class V>
  using State = RowDrift<V>;
  template <class V>
  using Total = BatchDrift<V>;

  template <class Run, class V>
  RLGUARD_INLINE static State<V> reduce(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    enum Temp : uint8_t { kTrained = kInputs, kRolledOut, kDistance };
    const V limit(params.clamp), log_veto(params.log_veto), ceiling(80);
    V trained(0), rolled_out(0), sum(0), k3(0), chi2(0), catastrophic(0);
    const auto probability = [&](V log_prob) RLGUARD_ALWAYS {
      return with_underflow<typename Run::Real>(log_prob, exp_normal(min(log_prob, ceiling)));
    };
    run.each([&](auto& at) {
      at.store_temp(kTrained, probability(at[0]));
      at.store_temp(kRolledOut, probability(at[1]));
      at.add(trained, at[0]);
      at.add(rolled_out, at[1]);
    });
    run.each([&](auto& at) {
      const V y = at[0] - at[1];
      const Exponential<typename Run::Real, V> e(within(y, limit));
      at.clamped(abs(y) > limit);
      at.add(sum, y);
      at.add(k3, e.remainder());
      at.add(chi2, e.minus_one() * (e.value() + V(1)));
      at.add(catastrophic, one_if<V>(y < log_veto));
      // The probabilities are usually so close that their difference would be mostly rounding.
      const MaskOf<V> close = abs(y) < min(limit, V(1)) && max(at[0], at[1]) <= ceiling;
      at.store_temp(kDistance, abs(select(close, at[kRolledOut] * e.minus_one(),
                                          at[kTrained] - at[kRolledOut])));
    });
    return {{reduce_comoments(run, kTrained, kRolledOut), reduce_moments(run, kDistance),
             difference_sum(run, sum), k3, chi2, catastrophic},
            {big_sum_of_input(run, 0, trained), big_sum_of_input(run, 1, rolled_out)}};
  }

  template <class T, class W>
  RLGUARD_INLINE static Total<W> pool(const Params& params, const State<W>& row,
                                      Counts<W>& counts) {
    const W limit(params.clamp);
    const auto mean = [&](const BigSum<W>& sum) { return normalized(sum) / scaled(-counts.used); };
    const Scaled<W> trained = mean(row.log_probs[0]);
    const Scaled<W> rolled_out = mean(row.log_probs[1]);
    const Scaled<W> gap = mean(row.tokens.log_ratio);
    const W twice_sum = W(2) * within(value_of(row.tokens.log_ratio), limit);
    return {row.tokens,
            {to_big_sum(trained), to_big_sum(scaled_exp<T>(value_of(trained))),
             to_big_sum(rolled_out), to_big_sum(scaled_exp<T>(value_of(rolled_out))),
             to_big_sum(gap), to_big_sum(Scaled<W>{abs(gap.mantissa), gap.exponent})},
            W(1),
            value_of(gap),
            value_of(gap),
            exp(within(value_of(gap), limit)),
            Exponential<T, W>(twice_sum).minus_one(),
            one_if<W>(row.tokens.catastrophic > W(0))};
  }

  /// The first says whether any token was used.
  RLGUARD_INLINE static constexpr bool needs_values(const Params& /*params*/, int k) {
    return k > 0;
  }

  template <class T, class W>
  RLGUARD_INLINE static void finish(const Params& /*params*/, const Total<W>& total,
                                    Row<RolloutMetrics, W>& row) {
    const TokenDrift<W>& tokens = total.tokens;
    const auto fit = [&](W x) { return saturate<T>(x, row.saturated); };
    const auto per_token = [&](W sum) { return divide_or_zero(sum, row.used); };
    const auto per_row = [&](W sum) { return divide_or_zero(sum, total.rows); };
    const auto mean = [&](int k) { return fit(quotient(total.terms[k], total.rows)); };
    row.out = {one_if<W>(row.used > W(0)),
               tokens.distance.high,
               mean_of(tokens.distance),
               deviation_of(tokens.distance, 1),
               correlation_of(tokens.probabilities),
               mean(0),
               mean(1),
               mean(2),
               mean(3),
               mean(4),
               mean(5),
               fit(total.highest),
               fit(total.lowest),
               per_row(total.ppl_ratio),
               per_row(total.chi2),
               fit(-quotient(tokens.log_ratio, row.used)),
               per_token(tokens.k3),
               per_token(tokens.chi2),
               per_row(total.vetoed),
               per_token(tokens.catastrophic)};
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using metrics = math::FormulaList<math::RolloutMetrics>;
}
