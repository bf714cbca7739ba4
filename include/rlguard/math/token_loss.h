// Any loss that is a sum of terms per token, with every reduction, in one pass each way.
//
// An Objective has kInputs, kTerms (the loss, then its metrics) and Params, and `On<T, V>(params)`
// binds it to a lane type. That gives, for a position `at`:
//
//   terms(at)          the terms, with the loss times kPrescale; one that is not finite is asked
//   for exact_term(at, k)  again through this, which gives it as a Scaled slope(at)          the
//   loss's derivative in input 0, times kPrescale; and likewise exact_slope(at)
//
// `Objective::term(k)` says what values term k takes. An objective that
// clamps a log-ratio also has `is_clamped(at)`, and a `unclamped_range(params)` within which that
// is false.
#pragma once

#include "rlguard/math/big_sum.h"
#include "rlguard/math/shapes.h"

namespace rlguard::math {

/// Plain products are formed this much too large. Then only overflow, which is easy to see, can
/// spoil them: none underflows on the way to a result that fits.
inline constexpr double kPrescale = 0x1p56;

/// What turns a prescaled slope into a gradient; NaN if kPrescale is no protection at this scale.
template <class V>
RLGUARD_INLINE V undo_prescale(V scale) {
  const MaskOf<V> usual = (abs(scale) >= V(0x1p-70) && abs(scale) <= V(0x1p24)) || scale == V(0);
  return select(usual, scale * V(1 / kPrescale), V(kNan));
}

enum class Term : uint8_t {
  kAny,
  kShare,  ///< 0 or 1, which never needs care.
  kZero,
};

struct Reduction {
  enum Divisor : uint8_t { kOne, kTokens, kRows, kGiven };
  Divisor divisor;
  bool row_means;  ///< Each row's sum is first divided by its own count.
  bool per_token;  ///< No reduction.
};

template <class Objective>
struct LossParams {
  typename Objective::Params objective;
  Reduction reduction;
};

template <class Objective>
concept ClampsLogRatio = requires { &Objective::unclamped_range; };

template <class Objective>
inline constexpr int kBehaviorInputOf = -1;
template <class Objective>
  requires requires { Objective::kBehaviorInput; }
inline constexpr int kBehaviorInputOf<Objective> = Objective::kBehaviorInput;

template <class On, class At>
RLGUARD_INLINE void count_clamped(const On& objective, At& at) {
  if constexpr (!kIsUnclamped<At>) at.clamped(objective.is_clamped(at));
}

/// `x`, or 0 where the objective clamps the log-ratio.
template <class On, class At, class V>
RLGUARD_INLINE V unless_clamped(const On& objective, At& at, V x) {
  if constexpr (kIsUnclamped<At>) {
    return x;
  } else {
    return unless(objective.is_clamped(at), x);
  }
}

template <class V, int N>
struct LossTotal {
  Array<BigSum<V>, N> sums;
  V rows;
  RLGUARD_FIELDS(sums, rows);
};

template <class V, int N>
RLGUARD_INLINE LossTotal<V, N> merge(const LossTotal<V, N>& a, const LossTotal<V, N>& b) {
  return {merge(a.sums, b.sums), a.rows + b.rows};
}

/// `plain` where it is finite, and otherwise `exact`.
template <class V>
RLGUARD_INLINE V finite_or_exact(V plain, const Scaled<V>& exact) {
  return select(is_finite(plain), plain, value_of(exact));
}

/// Writes `plain(at)`, and then `careful(at)` instead if the sum of that was not finite.
template <class Run, class Plain, class Careful, class V = typename Run::Lanes>
RLGUARD_INLINE void put_with_care(Run& run, Plain plain, Careful careful) {
  V probe(0);
  run.each([&](auto& at) RLGUARD_ALWAYS {
    const V value = plain(at);
    at.add(probe, value);
    at.put(0, value);
  });
  if (any(!is_finite(probe))) run.each_rarely([&](auto& at) { at.put(0, careful(at)); });
}

/// Writes `plain(at)`, or where that is not finite `exact(at)`, a Scaled, saturated.
template <class Run, class Plain, class Exact, class V = typename Run::Lanes>
RLGUARD_INLINE void put_saturated(Run& run, Plain plain, Exact exact) {
  const V largest(kLargest<typename Run::Real>);
  put_with_care(run, plain, [&](auto& at) {
    const V value = finite_or_exact(plain(at), exact(at));
    at.saturated(abs(value) > largest);
    return within(value, largest);
  });
}

/// The base of a loss's forward formula. Row input: the given denominator.
/// Row outputs: the loss; what it was divided by, or 0 if it has no gradient; the metrics.
template <class Objective>
struct ReducedLoss : TotalReduction {
  static constexpr int kTerms = Objective::kTerms;
  static constexpr int kInputs = Objective::kInputs;
  static constexpr int kRowInputs = 1;
  static constexpr int kRowOutputs = 1 + kTerms;
  static constexpr int kBehaviorInput = kBehaviorInputOf<Objective>;
  using Params = LossParams<Objective>;

  template <class V>
  using Total = LossTotal<V, kTerms>;

  /// With a given denominator, the loss is one part of a sum.
  RLGUARD_INLINE static constexpr bool needs_values(const Params& params, int k) {
    return k > 1 || (k == 0 && params.reduction.divisor != Reduction::kGiven);
  }

  template <class T, class W>
  RLGUARD_INLINE static Total<W> pool(const Params& params, Array<BigSum<W>, kTerms> sums,
                                      Counts<W>& counts) {
    if (params.reduction.row_means) sums[0].mantissa = sums[0].mantissa / counts.used;
    return {sums, W(1)};
  }

  template <class T, class F, class W>
  RLGUARD_INLINE static void finish(const Params& params, const Total<W>& total, Row<F, W>& row) {
    W divisor(1);
    if (params.reduction.divisor == Reduction::kTokens) divisor = row.used;
    if (params.reduction.divisor == Reduction::kRows) divisor = total.rows;
    if (params.reduction.divisor == Reduction::kGiven) {
      const W given = row.in[0];
      const MaskOf<W> good =
          given == W(0) || (given >= W(kSmallestNormal<T>) && given <= W(kLargest<T>));
      row.fault.kind = only(!good, fault_of(given));
      row.fault.argument = W(kInputs);
      divisor = only(good, given);
    }
    if (!params.reduction.per_token) {
      row.out[0] = saturate<T>(quotient(total.sums[0], divisor), row.saturated);
    }
    row.out[1] = only(row.saturated == W(0), divisor);
    repeat<kTerms - 1>([&](int k) {
      row.out[k + 2] = saturate<T>(quotient(total.sums[k + 1], row.used), row.saturated);
    });
  }
};

/// Output, only without a reduction: the loss per token.
template <class Objective>
struct TokenLoss : ReducedLoss<Objective> {
  static constexpr int kTerms = Objective::kTerms;
  static constexpr int kOutputs = 1;
  using Params = LossParams<Objective>;

  static double unclamped_range(const Params& params)
    requires ClampsLogRatio<Objective>
  {
    return Objective::unclamped_range(params.objective);
  }

  template <class V>
  using State = Array<BigSum<V>, kTerms>;
  template <class V>
  using Plan = Nothing<V>;

  template <class Run, class V>
  RLGUARD_INLINE static State<V> reduce(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    const auto objective = typename Objective::template On<typename Run::Real, V>(params.objective);
    auto plain = from_fields<Array<V, kTerms>>([](int) { return V(0); });
    run.each([&](auto& at) RLGUARD_ALWAYS {
      const Array<V, kTerms> terms = objective.terms(at);
      if constexpr (ClampsLogRatio<Objective>) count_clamped(objective, at);
      repeat<kTerms>([&](int k) {
        if (Objective::term(k) != Term::kZero) at.add(plain[k], terms[k]);
      });
    });
    plain[0] = plain[0] * V(1 / kPrescale);
    State<V> sums{};
    repeat<kTerms>([&](int k) {
      sums[k] = Objective::term(k) != Term::kAny
                    ? BigSum<V>{plain[k], V(0)}
                    : big_sum(run, plain[k], [&](auto& at) { return objective.exact_term(at, k); });
    });
    return sums;
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    const auto objective = typename Objective::template On<typename Run::Real, V>(params.objective);
    put_saturated(
        run, [&](auto& at) RLGUARD_ALWAYS { return objective.terms(at)[0] * V(1 / kPrescale); },
        [&](auto& at) { return objective.exact_term(at, 0); });
  }
};

/// What a row's slopes are multiplied by.
template <class V>
struct GradientScale {
  V live;
  V plain;  ///< Through `undo_prescale`; 0 unless live.
  Scaled<V> exact;
  RLGUARD_FIELDS(live, plain, exact);
};

/// `in` holds the row inputs of TokenLossGradient.
template <class W>
RLGUARD_INLINE GradientScale<W> gradient_scale(const Reduction& reduction, const Array<W, 3>& in) {
  const W count = reduction.row_means ? in[2] : W(1);
  const W scale = in[0] / (in[1] * count);
  const MaskOf<W> live = !(in[1] == W(0)) && in[2] > W(0);
  return {one_if<W>(live),
          only(live, select(scale == W(0) && abs(in[0]) > W(0), W(kNan), undo_prescale(scale))),
          scaled(in[0]) / (scaled(in[1]) * scaled(count))};
}

/// Last input: the incoming gradient per token, or 1. Row inputs: the incoming gradient of a
/// reduced loss, or 1; the divisor that TokenLoss gave, or 1; the row's used tokens, or 1.
template <class Objective>
struct TokenLossGradient : Map {
  static constexpr int kInputs = Objective::kInputs + 1;
  static constexpr int kOutputs = 1;
  static constexpr int kRowInputs = 3;
  static constexpr int kBehaviorInput = kBehaviorInputOf<Objective>;
  using Params = LossParams<Objective>;

  RLGUARD_INLINE static constexpr Domain domain(int k) {
    return k < Objective::kInputs ? Domain::kFinite : Domain::kUnchecked;
  }

  static double unclamped_range(const Params& params)
    requires ClampsLogRatio<Objective>
  {
    return Objective::unclamped_range(params.objective);
  }

  template <class V>
  using Plan = GradientScale<V>;

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& params, const Array<W, 3>& in) {
    return gradient_scale(params.reduction, in);
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& plan, Run& run) {
    const auto objective = typename Objective::template On<typename Run::Real, V>(params.objective);
    const MaskOf<V> live = plan.live > V(0);
    const auto put = [&](auto plain, auto exact_scale) {
      put_with_care(run, plain, [&](auto& at) {
        return only(live, finite_or_exact(plain(at), objective.exact_slope(at) * exact_scale(at)));
      });
    };
    if (!params.reduction.per_token) {
      return put([&](auto& at) RLGUARD_ALWAYS { return objective.slope(at) * plan.plain; },
                 [&](auto& /*at*/) { return plan.exact; });
    }
    // A saturated loss has no gradient; the zero is NaN wherever it may have been.
    put(
        [&](auto& at) RLGUARD_ALWAYS {
          return only(live, objective.slope(at) * undo_prescale(at[kInputs - 1]) +
                                objective.terms(at)[0] * V(0));
        },
        [&](auto& at) {
          const V loss = finite_or_exact(objective.terms(at)[0] * V(1 / kPrescale),
                                         objective.exact_term(at, 0));
          return scaled(at[kInputs - 1] * one_if<V>(is_finite(loss)));
        });
  }
};

template <class Objective>
using TokenLossFormulas = FormulaList<TokenLoss<Objective>, TokenLossGradient<Objective>>;

}  // namespace rlguard::math
