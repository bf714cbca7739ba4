// KL and Jensen-Shannon divergences between two rows of logits: one read finds each row's
// normaliser, and a second adds up terms that do not cancel.
#pragma once

#include "rlguard/math/exponential.h"
#include "rlguard/math/logits.h"

namespace rlguard::math {

struct DivergenceParams {
  double largest_p, largest_q;  ///< Of the logits' dtypes.
  bool jensen_shannon;
  double beta = 0.5;           ///< The share of p in Jensen and Shannon's mixture m.
  bool q_is_constant = false;  ///< It needs no gradient, which saves KL an exponential.
};

template <class V>
struct TwoSoftmaxes {
  Softmax<V> p, q;
  RLGUARD_FIELDS(p, q);
};

template <class V>
RLGUARD_INLINE TwoSoftmaxes<V> merge(const TwoSoftmaxes<V>& a, const TwoSoftmaxes<V>& b) {
  return {merge(a.p, b.p), merge(a.q, b.q)};
}

/// Row outputs: `high` and `sum` of each side; NaN in a bad row.
template <int kSides>
struct Normalizers : LogitReduction {
  static constexpr int kInputs = kSides;
  static constexpr int kRowOutputs = 2 * kSides;
  using Params = DivergenceParams;

  template <class V>
  using State = std::conditional_t<kSides == 2, TwoSoftmaxes<V>, Softmax<V>>;

  template <class Run, class V>
  RLGUARD_INLINE static State<V> reduce(const Params& params, const Nothing<V>& /*plan*/,
                                        Run& run) {
    if constexpr (kSides == 2) {
      using Side = SoftmaxScan<typename Run::Real, InputLogits, V>;
      Side p({0}, 0, V(1), V(-params.largest_p)), q({1}, 1, V(1), V(-params.largest_q));
      scan_together(run, p, q);
      return {p.result(run), q.result(run)};
    } else {
      return scan_softmax(run, InputLogits{0}, 0, V(1), V(-params.largest_p));
    }
  }

  template <class T, class W>
  RLGUARD_INLINE static void finish(const Params& params, const State<W>& sides,
                                    Row<Normalizers, W>& row) {
    const W lowest_p(-params.largest_p), lowest_q(-params.largest_q);
    if constexpr (kSides == 2) {
      const auto& [p, q] = sides;
      const W mark =
          only(epilogue(row, first_fault<W>(p.fault(lowest_p, 0), q.fault(lowest_q, 1))), W(kNan));
      row.out = {p.high + mark, p.sum + mark, q.high + mark, q.sum + mark};
    } else {
      const W mark = only(epilogue(row, sides.fault(lowest_p, 0)), W(kNan));
      row.out = {sides.high + mark, sides.sum + mark};
    }
  }
};

/// A token's two probabilities. Logs are kept at half their size, so that none overflows.
template <class T, class V>
class TokenPair {
 public:
  /// Halves of each side's `high` and log of `sum`, and the probability of each side's best token.
  struct Sides {
    Array<V, 4> halves;
    Array<V, 2> bans;  ///< The highest logit that is one.
    V best_p, best_q;

    RLGUARD_INLINE Sides(const DivergenceParams& params, const Array<V, 4>& given)
        : halves(given),
          bans{V(-params.largest_p), V(-params.largest_q)},
          best_p(exp_normal(V(-2) * given[1])),
          best_q(exp_normal(V(-2) * given[3])) {}
  };

  RLGUARD_INLINE TokenPair(const Sides& sides, V p_logit, V q_logit)
      : p_allowed_(p_logit > sides.bans[0]), q_allowed_(q_logit > sides.bans[1]) {
    const V p_gap = only(p_allowed_, p_logit * V(0.5) - sides.halves[0]);
    const V q_gap = only(q_allowed_, q_logit * V(0.5) - sides.halves[2]);
    const V lowest(-0.5 * kNormalExponent<T>), rate(2 * kLog2OfE);
    p_ = only(p_allowed_ && p_gap > lowest, exp2_normal(p_gap * rate) * sides.best_p);
    q_ = only(q_allowed_ && q_gap > lowest, exp2_normal(q_gap * rate) * sides.best_q);
    half_log_ratio_ = (p_gap - q_gap) - (sides.halves[1] - sides.halves[3]);
  }

  template <class In>
  RLGUARD_INLINE static Array<V, 4> halves_of(const In& normalizers) {
    return from_fields<Array<V, 4>>([&](int k) {
      return V(0.5) * (k % 2 == 0 ? normalizers[k] : log(max(normalizers[k], V(1))));
    });
  }

  RLGUARD_INLINE V p() const { return p_; }
  RLGUARD_INLINE V q() const { return q_; }
  RLGUARD_INLINE V half_log_ratio() const { return half_log_ratio_; }

  /// Half of p log(p / q) + q - p, which is never negative.
  RLGUARD_INLINE V half_kl() const {
    const MaskOf<V> close = p_allowed_ && q_allowed_ && abs(half_log_ratio_) < V(0.5);
    const V log_ratio = half_log_ratio_ + half_log_ratio_, term = p_ * half_log_ratio_;
    // The series is within 7e-7 in float32.
    const V near = (term * log_ratio) * exp_series<2, sizeof(T) == 4 ? 9 : 19>(-log_ratio);
    const V far = V(0.5) * (q_ - p_) + term;
    return select(p_allowed_ && !q_allowed_, V(kInfinity), select(close, near, far));
  }

  /// beta log(p / m) and (1 - beta) log(q / m).
  RLGUARD_INLINE Array<V, 2> logs_over_mixture(double beta) const {
    const V far(1e4), of_p(beta), of_q(1 - beta);
    const V lead =
        select(q_allowed_, select(p_allowed_, within(V(2) * half_log_ratio_, far), -far), far);
    const V of_larger =
        -log_one_plus(select(lead > V(0), of_q, of_p) * decay_minus_one<T>(-abs(lead)));
    return {of_p * (of_larger + min(lead, V(0))), of_q * (of_larger - max(lead, V(0)))};
  }

 private:
  MaskOf<V> p_allowed_, q_allowed_;
  V p_, q_, half_log_ratio_;
};

/// For KL, the halves of the sums of p log(p / q) + q - p, and of p log(p / q).
template <class V>
struct DivergenceSums {
  V of_p, of_q;
  RLGUARD_FIELDS(of_p, of_q);
};

template <class V>
RLGUARD_INLINE DivergenceSums<V> merge(const DivergenceSums<V>& a, const DivergenceSums<V>& b) {
  return {a.of_p + b.of_p, a.of_q + b.of_q};
}

/// Row inputs: the Normalizers. Row outputs: the divergence; then its two parts, beta KL(p || m)
/// and (1 - beta) KL(q || m), or for KL its half, which is infinite if it saturated, and 0.
struct Divergence : OverLogits<RowReduction> {
  static constexpr int kInputs = 2;
  static constexpr int kRowInputs = Normalizers<2>::kRowOutputs;
  static constexpr int kRowOutputs = 3;
  using Params = DivergenceParams;

  template <class V>
  using State = DivergenceSums<V>;
  template <class V>
  using Plan = Array<V, 4>;

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& /*params*/, const Array<W, 4>& in) {
    return TokenPair<T, W>::halves_of(in);
  }

  template <class Run, class V>
  RLGUARD_INLINE static State<V> reduce(const Params& params, const Plan<V>& halves, Run& run) {
    State<V> sums{V(0), V(0)};
    using Pair = TokenPair<typename Run::Real, V>;
    const typename Pair::Sides sides(params, halves);
    if (!params.jensen_shannon) {
      run.each([&](auto& at) {
        const Pair pair(sides, at[0], at[1]);
        at.add(sums.of_p, pair.half_kl());
        at.add(sums.of_q, pair.p() * pair.half_log_ratio());
      });
      return sums;
    }
    run.each([&](auto& at) {
      const Pair pair(sides, at[0], at[1]);
      const Array<V, 2> logs = pair.logs_over_mixture(params.beta);
      at.add(sums.of_p, pair.p() * logs[0]);
      at.add(sums.of_q, pair.q() * logs[1]);
    });
    return sums;
  }

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& params, const State<W>& sums,
                                       Row<Divergence, W>& row) {
    const W mark = only(is_nan(row.in[0]), W(kNan));
    if (params.jensen_shannon) {
      row.out = {clamp(sums.of_p + sums.of_q, W(0), W(kLogOfTwo)) + mark, sums.of_p, sums.of_q};
      return prepare<T>(params, row.in);
    }
    // Rounded normalisers leave q's total 2 * excess above p's, which adds excess^2 to the half.
    // A large excess is only the rounding of a large divergence.
    const W excess = sums.of_p - sums.of_q;
    const W half = max(sums.of_p - only(abs(excess) < W(1e-4), excess * excess), W(0));
    const W value = saturate<T>(W(2) * half, row.saturated);
    row.out = {value + mark, select(row.saturated > W(0), W(kInfinity), half), W(0)};
    return prepare<T>(params, row.in);
  }
};

/// Row inputs: the Normalizers, the two halves from Divergence, the incoming gradient. Outputs: the
/// gradients of both rows of logits.
struct DivergenceGradient : OverLogits<Map> {
  static constexpr int kInputs = 2;
  static constexpr int kOutputs = 2;
  static constexpr int kRowInputs = 7;
  using Params = DivergenceParams;

  template <class V>
  struct Plan {
    Array<V, 4> halves;
    V of_p, of_q, incoming;
    V mark;  ///< NaN in a bad row.
    RLGUARD_FIELDS(halves, of_p, of_q, incoming, mark);
  };

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& /*params*/, const Array<W, 7>& in) {
    const MaskOf<W> live = is_finite(in[4]);
    return {TokenPair<T, W>::halves_of(in), only(live, in[4]), in[5], in[6] * one_if<W>(live),
            only(is_nan(in[0]), W(kNan))};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& plan, Run& run) {
    using Pair = TokenPair<typename Run::Real, V>;
    const typename Pair::Sides sides(params, plan.halves);
    const auto put_side = [&](auto& at, int k, V gradient) RLGUARD_ALWAYS {
      at.put(k, only(at[k] > sides.bans[k], gradient) + plan.mark);
    };
    const auto put = [&](auto& at, V of_p, V of_q) RLGUARD_ALWAYS {
      put_side(at, 0, of_p);
      put_side(at, 1, of_q);
    };
    if (params.jensen_shannon) {
      return run.each([&](auto& at) {
        const Pair pair(sides, at[0], at[1]);
        const Array<V, 2> logs = pair.logs_over_mixture(params.beta);
        put(at, pair.p() * (logs[0] - plan.of_p) * plan.incoming,
            pair.q() * (logs[1] - plan.of_q) * plan.incoming);
      });
    }
    const auto of_p = [&](const Pair& pair) RLGUARD_ALWAYS {
      return (pair.p() * pair.half_log_ratio() - pair.p() * plan.of_p) * plan.incoming * V(2);
    };
    if (params.q_is_constant) {
      return run.each([&](auto& at) { put_side(at, 0, of_p(Pair(sides, at[0], at[1]))); });
    }
    run.each([&](auto& at) {
      const Pair pair(sides, at[0], at[1]);
      put(at, of_p(pair), (pair.q() - pair.p()) * plan.incoming);
    });
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using divergences =
    math::FormulaList<math::Normalizers<2>, math::Divergence, math::DivergenceGradient>;
}
