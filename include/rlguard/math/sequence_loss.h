// Any policy loss with one ratio for each row.
//
// A token's loss is a coefficient of its own times a factor of its row, which may depend on the
// sign of its advantage. So one read gives a few sums for each row, and the loss follows from
// those.
#pragma once

#include "rlguard/math/ratio.h"

namespace rlguard::math {

/// The first is always that of the log-ratio.
template <class V>
using RowSums = Array<BigSum<V>, 6>;

template <class W>
struct RowFactors {
  Scaled<W> positive, negative;                ///< By the sign of the advantage.
  MaskOf<W> positive_passes, negative_passes;  ///< Whether a gradient does.
  MaskOf<W> clamped;
  BigSum<W> loss;
  W clipped, clipped_lower;  ///< Counts of tokens.
};

/// A token's loss is its coefficient times its row's factor, and times this.
struct SequenceObjective : PolicyObjective {
  template <class T, class At>
  RLGUARD_INLINE static auto loss_factor(At& at) {
    return std::remove_cvref_t<decltype(at[0])>(1);
  }
  template <class At>
  RLGUARD_INLINE static auto exact_loss_factor(At& at) {
    return scaled(loss_factor<float>(at));
  }
};

template <class Objective>
RLGUARD_INLINE constexpr Domain sequence_domain(int k) {
  if (k == 3) return Objective::kWeights;
  return k < 3 ? Domain::kFinite : Domain::kUnchecked;
}

/// What a token's coefficient is multiplied by.
template <class V>
struct Factor {
  Scaled<V> exact;
  V plain;  ///< Through `undo_prescale`.
  RLGUARD_FIELDS(exact, plain);

  RLGUARD_INLINE static Factor of(const Scaled<V>& exact) {
    const V value = value_of(exact);
    return {exact,
            select(abs(exact.mantissa) > V(0) && value == V(0), V(kNan), undo_prescale(value))};
  }
};

template <class S>
struct BySign {
  S positive, negative;
  RLGUARD_FIELDS(positive, negative);

  template <class V>
  RLGUARD_INLINE S of(V advantage) const {
    return select_fields<V>(advantage < V(0), negative, positive);
  }
};

/// The loss and the metrics, as TokenLoss gives them.
template <class Objective>
struct SequenceLoss : ReducedLoss<Objective> {
  static constexpr int kOutputs = 1;
  using Params = LossParams<Objective>;
  template <class V>
  using State = RowSums<V>;
  static constexpr int kSavedPlanFields = 4;
  template <class V>
  struct Plan {
    BySign<Scaled<V>> of_slope;  ///< Saved for the gradient; 0 where none passes.
    BySign<Factor<V>> of_loss;
    RLGUARD_FIELDS(of_slope, of_loss);
  };

  RLGUARD_INLINE static constexpr Domain domain(int k) { return sequence_domain<Objective>(k); }

  template <class AnyPlan, class Run>
  RLGUARD_INLINE static State<typename Run::Lanes> reduce(const Params& params,
                                                          const AnyPlan& /*plan*/, Run& run) {
    return Objective::sums(params.objective, run);
  }

  template <class T, class W>
  RLGUARD_INLINE static LossTotal<W, 4> pool(const Params& params, const RowSums<W>& sums,
                                             Counts<W>& counts) {
    const RowFactors<W> row = Objective::template factors<T>(params.objective, sums, counts.used);
    counts.clamped = only(row.clamped, counts.used);
    const W zero(0);
    const Array<BigSum<W>, 4> terms{row.loss, BigSum<W>{row.clipped, zero},
                                    BigSum<W>{row.clipped_lower, zero},
                                    BigSum<W>{-sums[0].mantissa, sums[0].exponent}};
    return ReducedLoss<Objective>::template pool<T>(params, terms, counts);
  }

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> plan_row(const Params& params, const RowSums<W>& sums, W used) {
    const RowFactors<W> row = Objective::template factors<T>(params.objective, sums, used);
    return {{only(row.positive_passes, row.positive), only(row.negative_passes, row.negative)},
            {Factor<W>::of(row.positive), Factor<W>::of(row.negative)}};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& /*params*/, const Plan<V>& plan, Run& run) {
    const auto plain = [&](auto& at) RLGUARD_ALWAYS {
      return Objective::coefficient(at) * Objective::template loss_factor<typename Run::Real>(at) *
             plan.of_loss.of(at[2]).plain;
    };
    put_saturated(run, plain, [&](auto& at) {
      return Objective::exact_coefficient(at) * plan.of_loss.of(at[2]).exact *
             Objective::exact_loss_factor(at);
    });
  }
};

/// Has the operands of TokenLossGradient, and then as row inputs the factors that the loss saved.
template <class Objective>
struct SequenceLossGradient : Map {
  static constexpr int kInputs = 5;
  static constexpr int kOutputs = 1;
  static constexpr int kRowInputs = 7;
  static constexpr int kBehaviorInput = Objective::kBehaviorInput;
  using Params = LossParams<Objective>;

  RLGUARD_INLINE static constexpr Domain domain(int k) { return sequence_domain<Objective>(k); }

  template <class V>
  struct Plan {
    V live;
    BySign<Scaled<V>> of_slope;
    BySign<Factor<V>> of_gradient;
    RLGUARD_FIELDS(live, of_slope, of_gradient);
  };

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& params, const Array<W, kRowInputs>& in) {
    const GradientScale<W> scale = gradient_scale<W>(params.reduction, {in[0], in[1], in[2]});
    const Scaled<W> positive{in[3], in[4]}, negative{in[5], in[6]};
    const auto factor = [&](const Scaled<W>& of_slope) {
      return Factor<W>::of(only(scale.live > W(0), of_slope * scale.exact));
    };
    return {scale.live, {positive, negative}, {factor(positive), factor(negative)}};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& plan, Run& run) {
    const auto plain = [&](auto& at) RLGUARD_ALWAYS {
      // Without a reduction every token takes the exact path.
      if (params.reduction.per_token) return V(kNan);
      const V coefficient = Objective::if_passes(params.objective, at, Objective::coefficient(at));
      return coefficient * plan.of_gradient.of(at[2]).plain;
    };
    put_with_care(run, plain, [&](auto& at) {
      Scaled<V> coefficient = Objective::exact_coefficient(at);
      coefficient.mantissa = Objective::if_passes(params.objective, at, coefficient.mantissa);
      const V loss =
          value_of(coefficient * plan.of_slope.of(at[2]) * Objective::exact_loss_factor(at));
      const MaskOf<V> saturates = abs(loss) > V(kLargest<typename Run::Real>);
      const V incoming = params.reduction.per_token ? at[4] * one_if<V>(!saturates) : V(1);
      return only(plan.live > V(0),
                  finite_or_exact(plain(at), coefficient * plan.of_gradient.of(at[2]).exact *
                                                 scaled(incoming)));
    });
  }
};

template <class Objective>
using SequenceLossFormulas = FormulaList<SequenceLoss<Objective>, SequenceLossGradient<Objective>>;

}  // namespace rlguard::math
