// The policy losses with one ratio for each row.
#pragma once

#include "rlguard/math/scaled_sum.h"
#include "rlguard/math/sequence_loss.h"

namespace rlguard::math {

/// Sums: d; the prescaled cost where A > 0, and where A < 0; the counts of those tokens.
struct Gspo : SequenceObjective {
  static constexpr Domain kWeights = Domain::kFinite;

  template <class At>
  RLGUARD_INLINE static auto coefficient(At& at) {
    return at[2] * std::remove_cvref_t<decltype(at[2])>(-kPrescale) * at[3];
  }

  template <class At>
  RLGUARD_INLINE static auto exact_coefficient(At& at) {
    return exact_cost(at);
  }

  /// `x`, or 0 if the token's own clip stops its gradient.
  template <class At, class V>
  RLGUARD_INLINE static V if_passes(const Params& /*params*/, At& /*at*/, V x) {
    return x;
  }

  template <class Run, class V = typename Run::Lanes>
  RLGUARD_INLINE static RowSums<V> sums(const Params& /*params*/, Run& run) {
    const V zero(0);
    V d(0), positive(0), negative(0), positives(0), negatives(0);
    run.each([&](auto& at) {
      at.add(d, at[0] - at[1]);
      at.add(positive, only(at[2] > zero, coefficient(at)));
      at.add(negative, only(at[2] < zero, coefficient(at)));
      at.add(positives, one_if<V>(at[2] > zero));
      at.add(negatives, one_if<V>(at[2] < zero));
    });
    const auto prescaled = [](auto& at) { return exact_cost(at) * scaled(V(kPrescale)); };
    return {difference_sum(run, d),
            big_sum(run, positive, [&](auto& at) { return only(at[2] > zero, prescaled(at)); }),
            big_sum(run, negative, [&](auto& at) { return only(at[2] < zero, prescaled(at)); }),
            BigSum<V>{positives, zero},
            BigSum<V>{negatives, zero},
            BigSum<V>{zero, zero}};
  }

  template <class T, class W>
  RLGUARD_INLINE static RowFactors<W> factors(const Params& params, const RowSums<W>& sums,
                                              W used) {
    const W mean = quotient(sums[0], used);
    const MaskOf<W> clamped = abs(mean) > W(params.clamp);
    const Scaled<W> exact = scaled_exp<T>(within(mean, W(params.clamp)));
    const W ratio = value_of(exact);
    const W low(1 - params.clip_low), high(1 + params.clip_high), dual_clip(params.dual_clip);
    const MaskOf<W> negative_clips = ratio < low || ratio > dual_clip;
    const Scaled<W> positive = select_fields<W>(ratio > high, scaled(high), exact);
    const Scaled<W> negative =
        select_fields<W>(negative_clips, scaled(clamp(ratio, low, dual_clip)), exact);
    const auto part = [](const BigSum<W>& cost, const Scaled<W>& factor) {
      return to_big_sum(normalized(cost) * factor * scaled(W(1 / kPrescale)));
    };
    return {positive,
            negative,
            !(ratio > high || clamped),
            !(negative_clips || clamped),
            clamped,
            merge(part(sums[1], positive), part(sums[2], negative)),
            only(ratio > high, sums[3].mantissa) + only(ratio < low, sums[4].mantissa),
            only(ratio > dual_clip, sums[4].mantissa)};
  }
};

/// Sums: d; d clipped; A; log w; the counts of tokens beyond the clip with A > 0, and with A < 0.
struct Gmpo : SequenceObjective {
  static constexpr Domain kWeights = Domain::kNonNegative;

  template <class At>
  RLGUARD_INLINE static auto coefficient(At& at) {
    return std::remove_cvref_t<decltype(at[2])>(kPrescale);
  }

  template <class At>
  RLGUARD_INLINE static auto exact_coefficient(At& at) {
    return scaled(std::remove_cvref_t<decltype(at[2])>(1));
  }

  template <class At, class V>
  RLGUARD_INLINE static V if_passes(const Params& params, At& at, V x) {
    const V d = at[0] - at[1];
    return only(
        (at[2] > V(0) && d <= V(params.clip_high)) || (at[2] < V(0) && d >= V(-params.clip_low)),
        x);
  }

  template <class Run, class V = typename Run::Lanes>
  RLGUARD_INLINE static RowSums<V> sums(const Params& params, Run& run) {
    const V zero(0), low(-params.clip_low), high(params.clip_high);
    const auto clipped = [&](auto& at) {
      const V d = at[0] - at[1];
      return select(at[2] > zero, min(d, high), only(at[2] < zero, max(d, low)));
    };
    V d(0), u(0), advantage(0), log_weight(0), positives(0), negatives(0);
    run.each([&](auto& at) {
      const V log_ratio = at[0] - at[1];
      const MaskOf<V> beyond = log_ratio < low || log_ratio > high;
      at.add(d, log_ratio);
      at.add(u, clipped(at));
      at.add(advantage, at[2]);
      at.add(positives, one_if<V>(beyond && at[2] > zero));
      at.add(negatives, one_if<V>(beyond && at[2] < zero));
    });
    if (params.weighted) run.each([&](auto& at) { at.add(log_weight, log(at[3] + V(1e-10))); });
    const auto exact_clipped = [&](auto& at) {
      return select_fields<V>(is_finite(clipped(at)), scaled(clipped(at)),
                              exact_difference(at[0], at[1]));
    };
    return {difference_sum(run, d),
            big_sum(run, u, exact_clipped),
            big_sum_of_input(run, 2, advantage),
            BigSum<V>{log_weight, zero},
            BigSum<V>{positives, zero},
            BigSum<V>{negatives, zero}};
  }

  template <class T, class W>
  RLGUARD_INLINE static RowFactors<W> factors(const Params& params, const RowSums<W>& sums,
                                              W used) {
    const W mean = quotient(sums[1], used);
    const MaskOf<W> clamped = abs(mean) > W(params.clamp);
    const W exponent = within(mean, W(params.clamp)) + quotient(sums[3], used);
    const Scaled<W> total = normalized(sums[2]) * scaled(W(-1)) * scaled_exp<T>(exponent);
    const Scaled<W> each = normalized(total / scaled(max(used, W(1))));
    return {each,
            each,
            !clamped,
            !clamped,
            clamped,
            to_big_sum(total),
            sums[4].mantissa,
            sums[5].mantissa};
  }
};

/// -A log_prob times a constant: e^(lambda (1 - r)) r^k, where r is the product of the row's ratios
/// and weights. A token of weight 0 is left out. Sums: d; the prescaled -A log_prob where A > 0,
/// and where A < 0; log r.
struct Vespo : SequenceObjective {
  static constexpr Domain kWeights = Domain::kNonNegative;
  /// TRL's bounds on log r, and on the log of each weight.
  static constexpr double kLowest = -18.420680743952367, kHighest = 20;

  struct Params : PolicyObjective::Params {
    double k_pos, k_neg, lambda_pos, lambda_neg;
  };

  template <class At>
  RLGUARD_INLINE static auto coefficient(At& at) {
    using V = std::remove_cvref_t<decltype(at[2])>;
    return only(at[3] > V(0), at[2] * V(-kPrescale));
  }

  template <class At>
  RLGUARD_INLINE static auto exact_coefficient(At& at) {
    using V = std::remove_cvref_t<decltype(at[2])>;
    return scaled(only(at[3] > V(0), -at[2]));
  }

  template <class T, class At>
  RLGUARD_INLINE static auto loss_factor(At& at) {
    return overflowing_early<T>(at[0]);
  }

  template <class At>
  RLGUARD_INLINE static auto exact_loss_factor(At& at) {
    return scaled(at[0]);
  }

  template <class At, class V>
  RLGUARD_INLINE static V if_passes(const Params& /*params*/, At& /*at*/, V x) {
    return x;
  }

  template <class Run, class V = typename Run::Lanes>
  RLGUARD_INLINE static RowSums<V> sums(const Params& params, Run& run) {
    const V zero(0), limit(min(params.clamp, 0x1p60));
    V d(0), positive(0), negative(0), log_ratio(0);
    run.each([&](auto& at) {
      const V term = coefficient(at) * at[0];
      at.add(d, at[0] - at[1]);
      at.add(positive, only(at[2] > zero, term));
      at.add(negative, only(at[2] < zero, term));
      at.add(log_ratio, only(at[3] > zero, within(at[0] - at[1], limit)));
    });
    if (params.weighted) {
      run.each([&](auto& at) {
        at.add(log_ratio, only(at[3] > zero, clamp(log(at[3]), V(kLowest), V(kHighest))));
      });
    }
    const auto prescaled = [](auto& at) {
      return exact_coefficient(at) * scaled(at[0]) * scaled(V(kPrescale));
    };
    return {difference_sum(run, d),
            big_sum(run, positive, [&](auto& at) { return only(at[2] > zero, prescaled(at)); }),
            big_sum(run, negative, [&](auto& at) { return only(at[2] < zero, prescaled(at)); }),
            BigSum<V>{log_ratio, zero},
            BigSum<V>{zero, zero},
            BigSum<V>{zero, zero}};
  }

  template <class T, class W>
  RLGUARD_INLINE static RowFactors<W> factors(const Params& params, const RowSums<W>& sums,
                                              W used) {
    const W log_ratio = clamp(sums[3].mantissa, W(kLowest), W(kHighest));
    const W shortfall = W(1) - exp(log_ratio);
    // The square reaches far enough down for any advantage and log-prob.
    const auto factor = [&](double k, double lambda) {
      const Scaled<W> root = scaled_exp<T>(W(0.5) * (W(k) * log_ratio + W(lambda) * shortfall));
      return normalized(normalized(root) * root);
    };
    const Scaled<W> positive = factor(params.k_pos, params.lambda_pos);
    const Scaled<W> negative = factor(params.k_neg, params.lambda_neg);
    const Scaled<W> loss = normalized(sums[1]) * positive + normalized(sums[2]) * negative;
    const MaskOf<W> always = used >= W(0);
    return {positive, negative, always,
            always,   !always,  to_big_sum(loss * scaled(W(1 / kPrescale))),
            W(0),     W(0)};
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using sequence_policies =
    math::Joined<math::SequenceLossFormulas<math::Gspo>, math::SequenceLossFormulas<math::Gmpo>,
                 math::SequenceLossFormulas<math::Vespo>>;
}
