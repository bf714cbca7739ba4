// The log-prob of one token in each row of logits, and the row's entropy. `Logits<T, V>` says how
// the logits are read.
#pragma once

#include "rlguard/math/logits.h"

namespace rlguard::math {

struct TokenLogProbParams {
  double largest_logit;  ///< Of the logits' dtype.
  double largest_result;
  double vocabulary;
  double first_token;  ///< Of the logits, which may be one rank's part of the vocabulary.
  /// The logits' factor is applied as a divisor of the temperature, and so of the cap.
  double scale = 1, softcap = kInfinity;
  bool has_support = false;
};

template <class V>
struct Picking {
  Softmax<V> softmax;
  V picked;  ///< The token's logit.
  RLGUARD_FIELDS(softmax, picked);
};

template <class V>
RLGUARD_INLINE Picking<V> merge(const Picking<V>& a, const Picking<V>& b) {
  return {merge(a.softmax, b.softmax), a.picked + b.picked};
}

/// Row inputs: the token, the temperature. Row outputs: the log-prob, the entropy, and then the
/// first row inputs of the gradient.
template <template <class, class> class Logits>
struct ScoreTokens : LogitReduction {
  static constexpr int kInputs = Logits<float, float>::kInputs;
  static constexpr int kRowInputs = 2;
  static constexpr int kSaved = 5;
  static constexpr int kRowOutputs = 2 + kSaved;
  using Params = TokenLogProbParams;

  template <class V>
  using State = Picking<V>;
  template <class V>
  struct Plan {
    V token, temperature;
    RLGUARD_FIELDS(token, temperature);
  };

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& params, const Array<W, 2>& in) {
    const W smallest(std::numeric_limits<T>::denorm_min());
    return {in[0] - W(params.first_token),
            round_to<T>(clamp(divisor_for<T>(in[1]) / W(params.scale), smallest, W(kLargest<T>)))};
  }

  template <class Run, class V>
  RLGUARD_INLINE static Picking<V> reduce(const Params& params, const Plan<V>& plan, Run& run) {
    const Logits<typename Run::Real, V> logits(params);
    Picking<V> state{scan_softmax(run, logits, 0, plan.temperature, V(-params.largest_logit)),
                     V(0)};
    Place<V>& flawed = state.softmax.flaw.place;
    flawed = {V(0), flawed.position() + V(params.first_token)};
    if (run.reaches(plan.token)) {
      run.each([&](auto& at) {
        at.add(state.picked, only(at.place().position() == plan.token, logits.allowed(at)));
      });
      state.picked = logits.capped(state.picked);
    }
    return state;
  }

  template <class T, class F, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& params, const Picking<W>& state,
                                       Row<F, W>& row) {
    const Softmax<W>& softmax = state.softmax;
    const W lowest(-params.largest_logit);
    const W token = row.in[0];
    const MaskOf<W> pickable =
        token >= W(0) && token < W(params.vocabulary) && state.picked > lowest;
    // In an empty support, the token is at fault.
    const MaskOf<W> bad =
        epilogue(row, first_fault<W>(params.has_support ? softmax.flaw : softmax.fault(lowest, 0),
                                     row_fault(!pickable, token, kInputs),
                                     row_fault(!is_finite(row.in[1]), row.in[1], kInputs + 1)));
    const MaskOf<W> scored = row.used > W(0) && !bad;
    const auto result = [&](W x) { return select(scored, x, only(bad, W(kNan))); };

    const W log_sum = log(max(softmax.sum, W(1)));
    const W mean = softmax.moment / softmax.sum;
    const W log_prob = tempered_gap(state.picked, softmax.high, softmax.temperature) - log_sum;
    const MaskOf<W> saturates = scored && log_prob < W(-params.largest_result);
    row.saturated = one_if<W>(saturates);
    row.out = {result(max(log_prob, W(-params.largest_result))),
               result(log_sum - mean),
               result(select(saturates, W(-1), token)),
               result(softmax.high),
               result(softmax.temperature),
               result(softmax.sum),
               result(mean)};
    return prepare<T>(params, row.in);
  }
};

/// Row inputs: the token, or -1 if its log-prob saturated; `high`, `temperature` and `sum` of the
/// Softmax; the mean of u; the incoming gradients of the log-prob and of the entropy.
///
/// With p = e^u / sum, the two derivatives are (one_hot - p) / T and -p (u - mean u) / T.
template <template <class, class> class Logits>
struct LogitsGradient : OverLogits<Map> {
  static constexpr int kInputs = Logits<float, float>::kInputs;
  static constexpr int kOutputs = 1;
  static constexpr int kRowInputs = ScoreTokens<Logits>::kSaved + 2;
  using Params = TokenLogProbParams;

  template <class V>
  struct Plan {
    Weigher<V> weigher;
    V base, slope;  ///< Times the weight, and times the weight and its exponent.
    V token, one_hot;
    V last;  ///< A final factor, which is 1 unless the temperature is extreme.
    V high;
    RLGUARD_FIELDS(weigher, base, slope, token, one_hot, last, high);
  };

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& params, const Array<W, kRowInputs>& in) {
    const W token = in[0], high = in[1], temperature = in[2], sum = in[3], mean = in[4];
    const W last = select(temperature < W(0x1p-30), W(0x1p64),
                          select(temperature > W(0x1p30), W(0x1p-64), W(1)));
    const W of_log_prob = in[5] * one_if<W>(token >= W(0)) / (temperature * last);
    const W of_entropy = in[6] / (temperature * last);
    auto weigher = Weigher<W>::template of<T>(high, temperature, W(-params.largest_logit));
    // The NaN of a propagated row reaches its bans too.
    weigher.cutoff = weigher.cutoff + sum * W(0);
    return {weigher,
            (of_entropy * mean - of_log_prob) / sum,
            of_entropy * W(-kLogOfTwo) / sum,
            token - W(params.first_token),
            of_log_prob,
            last,
            high};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& plan, Run& run) {
    const Logits<typename Run::Real, V> logits(params);
    const auto spread = [&](V given) {
      const V x = logits.up_to(given, V(kNan), plan.high), exponent = plan.weigher.exponent(x);
      return unless(plan.weigher.drops(x),
                    exp2_normal(exponent) * (plan.base + plan.slope * exponent));
    };
    // Each logit is read once, since the gradient may take its place.
    if (run.reaches(plan.token) || any(!(plan.last == V(1)))) {
      run.each([&](auto& at) {
        const V x = logits.allowed(at);
        const V one_hot = only(at.place().position() == plan.token, plan.one_hot);
        at.put(0, logits.through_cap(x, spread(x) + one_hot) * plan.last);
      });
    } else {
      run.each([&](auto& at) {
        const V x = logits.allowed(at);
        at.put(0, logits.through_cap(x, spread(x)));
      });
    }
  }
};

template <class V>
struct Spread {
  V squares;  ///< The sum of e^u (u - mean u)^2.
  V picked;
  RLGUARD_FIELDS(squares, picked);
};

template <class V>
RLGUARD_INLINE Spread<V> merge(const Spread<V>& a, const Spread<V>& b) {
  return {a.squares + b.squares, a.picked + b.picked};
}

/// Has the row inputs of LogitsGradient. Row output: the gradient of the temperature.
///
/// The two derivatives are (mean u - the token's u) / T and the variance of u over T.
template <template <class, class> class Logits>
struct RowTemperatureGradient : OverLogits<RowReduction> {
  static constexpr int kInputs = Logits<float, float>::kInputs;
  static constexpr int kRowInputs = LogitsGradient<Logits>::kRowInputs;
  static constexpr int kRowOutputs = 1;
  using Params = TokenLogProbParams;

  template <class V>
  using State = Spread<V>;
  template <class V>
  struct Plan {
    Weigher<V> weigher;
    V mean, token, high;
    RLGUARD_FIELDS(weigher, mean, token, high);
  };

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& params, const Array<W, kRowInputs>& in) {
    return {Weigher<W>::template of<T>(in[1], in[2], W(-params.largest_logit)), in[4],
            in[0] - W(params.first_token), in[1]};
  }

  template <class Run, class V>
  RLGUARD_INLINE static Spread<V> reduce(const Params& params, const Plan<V>& plan, Run& run) {
    const Logits<typename Run::Real, V> logits(params);
    Spread<V> spread{V(0), V(0)};
    run.each([&](auto& at) {
      const V x = logits.up_to(logits.allowed(at), V(kNan), plan.high);
      const V exponent = plan.weigher.exponent(x);
      const V deviation = exponent * V(kLogOfTwo) - plan.mean;
      at.add(spread.squares,
             unless(plan.weigher.drops(x), exp2_normal(exponent) * deviation * deviation));
    });
    if (run.reaches(plan.token)) {
      run.each([&](auto& at) {
        at.add(spread.picked, only(at.place().position() == plan.token, at[0]));
      });
      spread.picked = logits.capped(spread.picked);
    }
    return spread;
  }

  template <class T, class F, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& params, const Spread<W>& spread,
                                       Row<F, W>& row) {
    const W token = row.in[0], high = row.in[1], temperature = row.in[2], sum = row.in[3],
            mean = row.in[4];
    const W of_log_prob =
        only(token >= W(0), mean - tempered_gap(spread.picked, high, temperature));
    row.out[0] =
        only(row.used > W(0), (row.in[5] * of_log_prob + row.in[6] * (spread.squares / sum)) /
                                  temperature / W(params.scale));
    return prepare<T>(params, row.in);
  }
};

}  // namespace rlguard::math
