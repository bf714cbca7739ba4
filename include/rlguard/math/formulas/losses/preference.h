// Preference losses: a sum for each response, then a loss for each pair of sums.
#pragma once

#include "rlguard/math/exponential.h"
#include "rlguard/math/guard.h"
#include "rlguard/math/scaled_sum.h"
#include "rlguard/math/token_loss.h"

namespace rlguard::math {

/// Inputs: log_probs, ref_log_probs. Row outputs: the BigSum of their differences.
struct RowDifference : RowReduction {
  static constexpr int kInputs = 2;
  static constexpr int kRowOutputs = 2;
  template <class V>
  using State = BigSum<V>;

  template <class Run, class V>
  RLGUARD_INLINE static BigSum<V> reduce(const Params& /*params*/, const Plan<V>& /*plan*/,
                                         Run& run) {
    V plain(0);
    run.each([&](auto& at) { at.add(plain, at[0] - at[1]); });
    return difference_sum(run, plain);
  }

  template <class T, class W>
  RLGUARD_INLINE static void finish(const Params& /*params*/, const BigSum<W>& sum,
                                    Row<RowDifference, W>& row) {
    row.out = {sum.mantissa, sum.exponent};
  }
};

template <class V>
struct Response {
  BigSum<V> sum;
  V length;
  RLGUARD_FIELDS(sum, length);
};

template <class S>
struct Pair {
  S chosen, rejected;
  RLGUARD_FIELDS(chosen, rejected);
};

/// A row has one pair, so one side is always empty.
template <class V>
RLGUARD_INLINE Pair<Response<V>> merge(const Pair<Response<V>>& a, const Pair<Response<V>>& /*b*/) {
  return a;
}

/// Each row is one position, whose inputs are the fields of a Pair of Responses. Row input: how
/// many tokens were bad. Row outputs: the loss; the number of pairs, or 0 if it has no gradient;
/// the metrics. Saved for each row: the loss's slopes in a token of either side.
struct PairLoss : TotalReduction {
  static constexpr int kInputs = 6;
  static constexpr int kRowInputs = 1;
  static constexpr int kMetrics = 4;
  static constexpr int kRowOutputs = 2 + kMetrics;
  static constexpr int kSavedPlanFields = 4;
  /// ORPO's odds are infinite at a mean log-prob of 0.
  static constexpr double kLikeliest = -0x1p-24;

  enum Kind : uint8_t { kDpo, kIpo, kHinge, kSimpo, kOrpo };
  struct Params {
    Kind kind;
    double beta, label_smoothing, margin;
    Policy policy;
    double largest;  ///< Of the result's dtype.
  };

  template <class V>
  using State = Pair<Response<V>>;
  template <class V>
  using Total = LossTotal<V, 1 + kMetrics>;
  template <class V>
  using Plan = Pair<Scaled<V>>;

  RLGUARD_INLINE static constexpr Domain domain(int k) {
    return k % 3 == 2 ? Domain::kPositive : Domain::kFinite;
  }

  template <class Run, class V>
  RLGUARD_INLINE static State<V> reduce(const Params& /*params*/, const Plan<V>& /*plan*/,
                                        Run& run) {
    auto fields = zeroed<V, Array<V, kInputs>>();
    run.each([&](auto& at) { repeat<kInputs>([&](int k) { at.add(fields[k], at[k]); }); });
    return from_fields<State<V>>([&](int k) { return fields[k]; });
  }

  template <class T, class W>
  RLGUARD_INLINE static Total<W> pool(const Params& params, const State<W>& pair,
                                      Counts<W>& /*counts*/) {
    const Terms<W> t = terms<T>(params, pair);
    const Scaled<W> margin = t.rewards.chosen - t.rewards.rejected;
    return {{to_big_sum(t.loss), to_big_sum(t.rewards.chosen), to_big_sum(t.rewards.rejected),
             BigSum<W>{one_if<W>(margin.mantissa > W(0)), W(0)}, to_big_sum(margin)},
            W(1)};
  }

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> plan_row(const Params& params, const State<W>& pair, W used) {
    return zero_if_unused(terms<T>(params, pair).slopes, used);
  }

  template <class T, class W>
  RLGUARD_INLINE static void finish(const Params& params, const Total<W>& total,
                                    Row<PairLoss, W>& row) {
    const W largest(params.largest);
    const W spoiled = poison_of<W>(params.policy, row.in[0] > W(0));
    const W dead = params.policy == Policy::kGuard
                       ? only(row.in[0] > W(0) && row.used == W(0), W(kNan))
                       : spoiled;
    repeat<1 + kMetrics>([&](int k) {
      const W mean = quotient(total.sums[k], row.used);
      row.saturated = row.saturated + one_if<W>(abs(mean) > largest);
      row.out[k == 0 ? 0 : k + 1] = within(mean, largest) + dead;
      if (k == 0) row.out[1] = only(abs(mean) <= largest, row.used) + spoiled;
    });
  }

 private:
  template <class W>
  struct Terms {
    Scaled<W> loss;
    Pair<Scaled<W>> rewards, slopes;
  };

  template <class W>
  struct Curve {
    Scaled<W> value, slope;
  };

  /// -(1 - smoothing) log sigmoid(z) - smoothing log sigmoid(-z).
  template <class W>
  RLGUARD_INLINE static Curve<W> logistic(const Scaled<W>& z, double smoothing) {
    const MaskOf<W> wrong = z.mantissa < W(0);
    const W decay = exp(-abs(value_of(z))), lesser = decay / (W(1) + decay);
    return {z * scaled(select(wrong, W(smoothing - 1), W(smoothing))) + scaled(log_one_plus(decay)),
            scaled(select(wrong, lesser - W(1 - smoothing), W(smoothing) - lesser))};
  }

  /// Of a response with this mean log-prob.
  template <class T, class W>
  RLGUARD_INLINE static Curve<W> log_odds(const Scaled<W>& mean) {
    const MaskOf<W> is_cut = value_of(mean) > W(kLikeliest);
    const W rest = -decay_minus_one<T>(min(value_of(mean), W(kLikeliest)));
    return {select_fields<W>(is_cut, scaled(W(kLikeliest)), mean) - scaled(log(rest)),
            scaled(unless(is_cut, W(1) / rest))};
  }

  template <class T, class W>
  RLGUARD_INLINE static Terms<W> terms(const Params& params, const State<W>& pair) {
    const Scaled<W> beta = scaled(W(params.beta)), one = scaled(W(1));
    const bool by_sums = params.kind == kDpo || params.kind == kHinge;
    const auto share = [&](const Response<W>& side) {
      return by_sums ? one : one / scaled(max(side.length, W(1)));
    };
    const Pair<Scaled<W>> shares{share(pair.chosen), share(pair.rejected)};
    const Pair<Scaled<W>> sums{normalized(pair.chosen.sum), normalized(pair.rejected.sum)};
    const Pair<Scaled<W>> scores{sums.chosen * shares.chosen, sums.rejected * shares.rejected};
    const Pair<Scaled<W>> rewarded = params.kind == kIpo ? sums : scores;
    const Pair<Scaled<W>> rewards{beta * rewarded.chosen, beta * rewarded.rejected};

    if (params.kind == kOrpo) {
      const Curve<W> chosen = log_odds<T>(scores.chosen), rejected = log_odds<T>(scores.rejected);
      const Curve<W> loss = logistic(chosen.value - rejected.value, 0);
      const Scaled<W> slope = beta * loss.slope;
      return {beta * loss.value - scores.chosen,
              rewards,
              {(slope * chosen.slope - one) * shares.chosen,
               normalized(-slope * rejected.slope) * shares.rejected}};
    }
    const Scaled<W> lead = scores.chosen - scores.rejected;
    Curve<W> loss{};
    if (params.kind == kIpo) {
      const Scaled<W> error = lead - scaled(W(0.5 / params.beta));
      loss = {error * error, error * scaled(W(2))};
    } else if (params.kind == kHinge) {
      const Scaled<W> shortfall = one - beta * lead;
      const MaskOf<W> active = shortfall.mantissa > W(0);
      loss = {only(active, shortfall), only(active, -beta)};
    } else {
      loss = logistic(beta * lead - scaled(W(params.margin)), params.label_smoothing);
      loss.slope = normalized(loss.slope * beta);
    }
    return {loss.value, rewards, {loss.slope * shares.chosen, -loss.slope * shares.rejected}};
  }
};

/// Has the inputs of RowDifference, and an output for each. Row inputs: the incoming gradient, the
/// number of pairs, the row's Scaled slope.
struct PreferenceGradient : Map {
  static constexpr int kInputs = 2;
  static constexpr int kOutputs = 2;
  static constexpr int kRowInputs = 4;
  template <class V>
  using Plan = Array<V, 1>;

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& /*params*/, const Array<W, 4>& in) {
    const MaskOf<W> live = is_nan(in[1]) || (in[1] > W(0) && abs(in[2]) > W(0));
    return {only(live, value_of(scaled(in[0]) * Scaled<W>{in[2], in[3]} / scaled(in[1])))};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& /*params*/, const Plan<V>& plan, Run& run) {
    run.each([&](auto& at) {
      at.put(0, plan[0]);
      at.put(1, -plan[0]);
    });
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using preference = math::FormulaList<math::RowDifference, math::PairLoss, math::PreferenceGradient>;
}
