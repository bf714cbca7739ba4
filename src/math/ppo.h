#pragma once

#include "math/log_ratio.h"
#include "math/token_loss.h"

namespace rlguard::math {

/// a * b * c, in the order that only underflows if the result does, given a normal c.
template <class V>
RLGUARD_INLINE V ordered_product(V a, V b, V c) {
  const MaskOf<V> a_first = abs(a) >= V(1);
  return select(a_first, a, b) * c * select(a_first, b, a);
}

/// Inputs: log_probs, old_log_probs, advantages, weights.
/// Terms: the loss, pg_clipfrac, pg_clipfrac_lower, ppo_kl.
struct Ppo {
  static constexpr int kInputs = 4;
  static constexpr int kTerms = 4;

  static constexpr bool is_share(int term) { return term == 1 || term == 2; }

  struct Params {
    double clamp;      ///< Infinite for none.
    double low, high;  ///< The bounds on the ratio.
    double dual_clip;  ///< Infinite for none.
  };

  template <class T, class V>
  struct Bound {
    V limit, clamp_at, low, high, dual_clip;
    bool ratio_can_underflow;

    template <class At>
    RLGUARD_INLINE MaskOf<V> is_clamped(At& at) const {
      return abs(at[0] - at[1]) > clamp_at;
    }

    template <class At>
    RLGUARD_INLINE Array<V, kTerms> terms(At& at) const {
      const Token t = token(at);
      const MaskOf<V> capped = t.clipped < t.ratio;
      return {weighted(at, t.clipped), one_if<V>((capped && at[2] > V(0)) || t.clipped > t.ratio),
              one_if<V>(capped && at[2] < V(0)), -t.log_ratio};
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_term(At& at, int term) const {
      const Token t = token(at);
      if (term > 0) return scaled(-t.log_ratio);
      return scaled(-at[2]) * scaled(at[3]) *
             select_fields<V>(t.clipped == t.ratio, scaled_exp<T>(t.log_ratio), scaled(t.clipped));
    }

    template <class At>
    RLGUARD_INLINE V slope(At& at) const {
      const Token t = token(at);
      const V plain = weighted(at, t.ratio);
      const MaskOf<V> underflows = abs(plain) < V(kSmallestNormal<T>) && min(abs(at[2]), abs(at[3])) > V(0);
      return only(passes(at, t), select(underflows, V(kNan), plain));
    }

    template <class At>
    RLGUARD_INLINE Scaled<V> exact_slope(At& at) const {
      const Scaled<V> loss = exact_term(at, 0);
      return {only(passes(at, token(at)), loss.mantissa), loss.exponent};
    }

   private:
    struct Token {
      V log_ratio, ratio, clipped;
    };

    template <class At>
    RLGUARD_INLINE Token token(At& at) const {
      const V log_ratio = within(at[0] - at[1], limit);
      const V ratio = exp(log_ratio);
      const MaskOf<V> negative = at[2] < V(0);
      return {log_ratio, ratio, clamp(ratio, only(negative, low), select(negative, dual_clip, high))};
    }

    template <class At>
    RLGUARD_INLINE MaskOf<V> passes(At& at, const Token& t) const {
      return t.clipped == t.ratio && abs(at[0] - at[1]) <= limit;
    }

    template <class At>
    RLGUARD_INLINE V weighted(At& at, V ratio) const {
      if (ratio_can_underflow) ratio = select(ratio < V(kSmallestNormal<T>), V(kNan), ratio);
      return -ordered_product(at[2], at[3], ratio);
    }
  };

  template <class T, class V>
  RLGUARD_INLINE static Bound<T, V> on(const Params& p) {
    return {V(log_ratio_bound<T>(p.clamp)), V(p.clamp), V(p.low), V(p.high), V(p.dual_clip),
            p.clamp > kLargestExponent<T> - 2};
  }
};

}  // namespace rlguard::math
