// Log-probs of logits that are soft-capped, or limited to a support.
#pragma once

#include "rlguard/math/exponential.h"
#include "rlguard/math/token_scoring.h"

namespace rlguard::math {

/// Inputs: the logits; the support, which is 0 at a token that counts as banned.
template <class T, class V>
class AdjustedLogits {
 public:
  static constexpr int kInputs = 2;

  RLGUARD_INLINE explicit AdjustedLogits(const TokenLogProbParams& params)
      : has_cap_(params.softcap < kInfinity),
        cap_(params.softcap),
        rate_(-2 / params.softcap),
        lowest_(-params.largest_logit) {}

  template <class At>
  RLGUARD_INLINE V allowed(At& at) const {
    return select(at[1] > V(0), V(at[0]), V(-kInfinity));
  }

  /// cap tanh(x / cap). A ban, a NaN and +inf stay what they are.
  RLGUARD_INLINE V capped(V x) const {
    if (!has_cap_) return x;
    const V minus_one = decay(x).minus_one();
    const V size = cap_ * minus_one / (V(-2) - minus_one);
    return select(x > lowest_ && x < V(kInfinity), select(x < V(0), -size, size), x);
  }

  /// Rounding must not lift a capped logit above the highest, nor leave that one below itself.
  RLGUARD_INLINE V up_to(V x, V highest, V capped_highest) const {
    if (!has_cap_) return x;
    const V y = capped(x);
    return select(y > capped_highest || x == highest, capped_highest, y);
  }

  /// `gradient` times the derivative of `capped`.
  RLGUARD_INLINE V through_cap(V x, V gradient) const {
    if (!has_cap_) return gradient;
    const V power = decay(x).value(), root = V(2) / (V(1) + power);
    return gradient * only(abs(x) * rate_ > V(-kNormalExponent<T>), power * root * root);
  }

 private:
  RLGUARD_INLINE Exponential<T, V> decay(V x) const {
    return Exponential<T, V>(max(abs(x) * rate_, V(-kNormalExponent<T>)));
  }

  bool has_cap_;
  V cap_, rate_, lowest_;
};

struct AdjustedLogProbs : ScoreTokens<AdjustedLogits> {};
struct AdjustedLogProbsGradient : LogitsGradient<AdjustedLogits> {};
struct AdjustedTemperatureGradient : RowTemperatureGradient<AdjustedLogits> {};

}  // namespace rlguard::math

namespace rlguard::formulas {
using adjusted_log_probs = math::FormulaList<math::AdjustedLogProbs, math::AdjustedLogProbsGradient,
                                             math::AdjustedTemperatureGradient>;
}
