#pragma once

#include "math/token_loss.h"

namespace rlguard::math {

/// Inputs: log_probs, old_log_probs, advantages, weights.
/// Terms: the loss, pg_clipfrac, pg_clipfrac_lower, ppo_kl.
struct Ppo {
  static constexpr int kInputs = 4;
  static constexpr int kTerms = 4;
  /// Beyond this log-ratio, kLift no longer keeps a product from underflowing.
  static constexpr double kPlainRange = 22;

  static constexpr bool is_share(int term) { return term == 1 || term == 2; }

  struct Params {
    double clamp;      ///< Infinite for none.
    double low, high;  ///< The bounds on the ratio.
    double dual_clip;  ///< Infinite for none.
  };

  template <class T, class V>
  struct Bound {
    V limit, low, high, dual_clip;
    bool leaves_plain_range;

    template <class At>
    RLGUARD_INLINE MaskOf<V> is_clamped(At& at) const {
      return !(log_ratio(at) == at[0] - at[1]);
    }

    template <class At>
    RLGUARD_INLINE Array<V, kTerms> terms(At& at) const {
      const Token t = token(at);
      // Negative where the usual clip acts, and positive where the dual clip does.
      const V side = t.cost * (t.ratio - t.clipped);
      return {t.weighted_cost * t.clipped, one_if<V>(side < V(0)), one_if<V>(side > V(0)),
              -log_ratio(at)};
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_term(At& at, int term) const {
      const V finite_log_ratio = within(log_ratio(at), V(kLargest<T>));
      if (term > 0) return scaled(-finite_log_ratio);
      const Token t = token(at);
      return scaled(-at[2]) * scaled(at[3]) *
             select_fields<V>(t.clipped == t.ratio, scaled_exp<T>(finite_log_ratio),
                              scaled(t.clipped));
    }

    template <class At>
    RLGUARD_INLINE V slope(At& at) const {
      const Token t = token(at);
      return only(passes(at, t), t.weighted_cost * t.ratio);
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_slope(At& at) const {
      const Scaled<V> loss = exact_term(at, 0);
      return {only(passes(at, token(at)), loss.mantissa), loss.exponent};
    }

   private:
    /// A cost is minus the advantage, times kLift.
    struct Token {
      V cost, weighted_cost, ratio, clipped;
    };

    template <class At>
    RLGUARD_INLINE V log_ratio(At& at) const {
      return within(at[0] - at[1], limit);
    }

    template <class At>
    RLGUARD_INLINE Token token(At& at) const {
      const V cost = at[2] * V(-kLift);
      V weighted_cost = cost * at[3];
      V exponent = log_ratio(at);
      if (leaves_plain_range) {
        weighted_cost = select(abs(exponent) > V(kPlainRange), V(kNan), weighted_cost);
        exponent = within(exponent, V(kNormalExponent<T>));
      }
      const V ratio = exp_normal(exponent);
      const MaskOf<V> negative = at[2] < V(0);
      return {cost, weighted_cost, ratio,
              clamp(ratio, only(negative, low), select(negative, dual_clip, high))};
    }

    template <class At>
    RLGUARD_INLINE MaskOf<V> passes(At& at, const Token& t) const {
      return t.clipped == t.ratio && log_ratio(at) == at[0] - at[1];
    }
  };

  template <class T, class V>
  RLGUARD_INLINE static Bound<T, V> on(const Params& p) {
    return {V(p.clamp), V(p.low), V(p.high), V(p.dual_clip), p.clamp > kPlainRange};
  }
};

}  // namespace rlguard::math
