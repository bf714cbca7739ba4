// What the token-level policy losses share.
#pragma once

#include "rlguard/math/token_loss.h"

namespace rlguard::math {

/// Beyond e to this power, kPrescale no longer keeps a product from underflowing.
inline constexpr double kPlainRange = 22;

/// Inputs: log_probs, old_log_probs, advantages, weights.
/// Terms: the loss, pg_clipfrac, pg_clipfrac_lower, ppo_kl.
struct PolicyObjective {
  static constexpr int kInputs = 4;
  static constexpr int kTerms = 4;
  static constexpr int kBehaviorInput = 1;

  struct Params {
    double clamp;  ///< Infinite for none.
    double clip_low, clip_high;
    double dual_clip;  ///< Infinite for none.
    double tau_pos, tau_neg;
    bool weighted;
  };

  static double unclamped_range(const Params& params) { return min(params.clamp, kPlainRange); }
};

/// -A * w, exactly.
template <class At>
RLGUARD_INLINE auto exact_cost(At& at) {
  return scaled(-at[2]) * scaled(at[3]);
}

/// A log-prob above 2^24 could bring back a factor that has underflowed, so it is made to overflow.
template <class T, class V>
RLGUARD_INLINE V overflowing_early(V log_prob) {
  constexpr double kHeadroom = sizeof(T) == 4 ? 0x1p104 : 0x1p1000;
  return log_prob * V(kHeadroom) * V(1 / kHeadroom);
}

template <class T, class V>
class Ratio {
 public:
  RLGUARD_INLINE explicit Ratio(const PolicyObjective::Params& params)
      : low(1 - params.clip_low),
        high(1 + params.clip_high),
        limit_(params.clamp),
        leaves_plain_range_(params.clamp > kPlainRange) {}

  template <class At>
  RLGUARD_INLINE MaskOf<V> is_clamped(At& at) const {
    return !(log_ratio(at) == at[0] - at[1]);
  }

 protected:
  /// A cost is minus the advantage, times kPrescale.
  struct Token {
    V cost, weighted_cost, ratio;
  };

  template <class At>
  RLGUARD_INLINE V log_ratio(At& at) const {
    return kIsUnclamped<At> ? at[0] - at[1] : within(at[0] - at[1], limit_);
  }

  template <class At>
  RLGUARD_INLINE V finite_log_ratio(At& at) const {
    return within(log_ratio(at), V(kLargest<T>));
  }

  template <class At>
  RLGUARD_INLINE Token token(At& at) const {
    const V cost = at[2] * V(-kPrescale);
    V weighted_cost = cost * at[3];
    V exponent = log_ratio(at);
    if (!kIsUnclamped<At> && leaves_plain_range_) {
      weighted_cost = select(abs(exponent) > V(kPlainRange), V(kNan), weighted_cost);
      exponent = within(exponent, V(kNormalExponent<T>));
    }
    return {cost, weighted_cost, exp_normal(exponent)};
  }

  /// `clipped`, which came from the token's ratio, without the limit on that ratio's range.
  template <class At>
  RLGUARD_INLINE Scaled<V> exact(At& at, const Token& t, V clipped) const {
    return select_fields<V>(clipped == t.ratio, scaled_exp<T>(finite_log_ratio(at)),
                            scaled(clipped));
  }

  V low, high;

 private:
  V limit_;
  bool leaves_plain_range_;
};

}  // namespace rlguard::math
