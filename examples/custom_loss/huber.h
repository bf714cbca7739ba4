// The Huber loss of a value against its target, and the share of errors beyond `delta`.
#pragma once

#include "rlguard/math/simple_loss.h"

namespace rlguard::math {

struct Huber {
  static constexpr int kInputs = 2;
  static constexpr int kTerms = 2;  // The loss, and one metric.
  struct Params {
    double delta = 1;
  };

  template <class V>
  RLGUARD_INLINE static Array<V, 2> terms(const Params& params, V value, V target) {
    const V error = abs(value - target), inner = min(error, V(params.delta));
    return {inner * (error - inner * V(0.5)), one_if<V>(error > inner)};
  }

  template <class V>
  RLGUARD_INLINE static V slope(const Params& params, V value, V target) {
    return within(value - target, V(params.delta));
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using huber = math::TokenLossFormulas<math::Simple<math::Huber>>;  // Named as this file is.
}
