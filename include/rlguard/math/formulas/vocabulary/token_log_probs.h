// Log-probs of logits as they are.
#pragma once

#include "rlguard/math/token_scoring.h"

namespace rlguard::math {

template <class T, class V>
struct PlainLogits : InputLogits {
  static constexpr int kInputs = 1;
  RLGUARD_INLINE explicit PlainLogits(const TokenLogProbParams& /*params*/) {}
};

struct TokenLogProbs : ScoreTokens<PlainLogits> {};
struct TokenLogProbsGradient : LogitsGradient<PlainLogits> {};
struct TokenTemperatureGradient : RowTemperatureGradient<PlainLogits> {};

}  // namespace rlguard::math

namespace rlguard::formulas {
using token_log_probs = math::FormulaList<math::TokenLogProbs, math::TokenLogProbsGradient,
                                          math::TokenTemperatureGradient>;
}
