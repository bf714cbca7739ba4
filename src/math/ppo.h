#pragma once

#include "math/log_ratio.h"
#include "math/token_loss.h"

namespace rlguard::math {

/// Inputs: log_probs, old_log_probs, advantages, weights.
/// Terms: the loss, pg_clipfrac, pg_clipfrac_lower, ppo_kl.
struct Ppo {
  static constexpr int kInputs = 4;
  static constexpr int kTerms = 4;

  struct Params {
    double clamp;      ///< Infinite for none.
    double low, high;  ///< The bounds on the ratio.
    double dual_clip;  ///< Infinite for none.
  };

  template <class T, class V>
  struct Bound {
    V limit, clamp_at, low, high, dual_clip;

    template <class At>
    RLGUARD_INLINE MaskOf<V> is_clamped(At& at) const {
      return abs(at[0] - at[1]) > clamp_at;
    }

    template <class At>
    RLGUARD_INLINE Array<V, kTerms> terms(At& at) const {
      const Token t = token(at);
      return metrics(t, -at[2] * (at[3] * t.clipped), V(1));
    }

    template <class At>
    RLGUARD_INLINE Array<V, kTerms> shrunk_terms(At& at) const {
      const Token t = token(at);
      const V root = select(t.clipped == t.ratio, root_ratio(t), sqrt(t.clipped));
      const auto half = [&](V x) { return within(x * V(kHalfShrink) * root, V(kLargest<T>)); };
      return metrics(t, -half(at[2]) * half(at[3]), V(kShrink));
    }

    template <class At>
    RLGUARD_INLINE V gradient(At& at, V scale) const {
      const Token t = token(at);
      const MaskOf<V> passes = t.clipped == t.ratio && abs(at[0] - at[1]) <= limit;
      const V factor = -at[2] * scale;
      const V plain = factor * (at[3] * only(passes, t.ratio));
      if (!any(at.used() && !is_finite(plain))) return plain;
      // Small factors meet large ones first, so that only a true overflow is left.
      const V root = only(passes, root_ratio(t));
      const V other = (-at[2] * min(root, V(1)) * scale * max(root, V(1))) * (at[3] * root);
      return select(is_finite(plain), plain,
                    only(!(at[2] == V(0) || at[3] == V(0)), other) + scale * V(0));
    }

   private:
    struct Token {
      V advantage, log_ratio, ratio, clipped;
    };

    template <class At>
    RLGUARD_INLINE Token token(At& at) const {
      const V log_ratio = within(at[0] - at[1], limit);
      const V ratio = exp(log_ratio);
      const MaskOf<V> negative = at[2] < V(0);
      return {at[2], log_ratio, ratio,
              clamp(ratio, only(negative, low), select(negative, dual_clip, high))};
    }

    RLGUARD_INLINE static V root_ratio(const Token& t) {
      return exp(min(t.log_ratio * V(0.5), V(kLargestExponent<T>)));
    }

    RLGUARD_INLINE static Array<V, kTerms> metrics(const Token& t, V loss, V scale) {
      const MaskOf<V> negative = t.advantage < V(0);
      const MaskOf<V> capped = t.clipped < t.ratio;
      return {loss, only((capped && t.advantage > V(0)) || t.clipped > t.ratio, scale),
              only(capped && negative, scale), -t.log_ratio * scale};
    }
  };

  template <class T, class V>
  RLGUARD_INLINE static Bound<T, V> on(const Params& p) {
    return {V(log_ratio_bound<T>(p.clamp)), V(p.clamp), V(p.low), V(p.high), V(p.dual_clip)};
  }
};

}  // namespace rlguard::math
