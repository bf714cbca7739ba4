// The parts of e^y that a subtraction would lose near 0.
#pragma once

#include "math/fields.h"

namespace rlguard::math {

constexpr double inverse_factorial(int n) {
  double factorial = 1;
  for (int k = 2; k <= n; ++k) factorial *= k;
  return 1 / factorial;
}

/// The sum of y^(n - kFirst) / n! for n from kFirst to kLast. Two terms at a time, which halves the
/// chain of dependent instructions.
template <int kFirst, int kLast, class V>
RLGUARD_INLINE V exp_series(V y) {
  constexpr double kEven = inverse_factorial(kFirst);
  constexpr double kOdd = inverse_factorial(kFirst + 1);
  if constexpr (kFirst == kLast) {
    return V(kEven);
  } else {
    return (V(kEven) + y * V(kOdd)) + (y * y) * exp_series<kFirst + 2, kLast>(y);
  }
}

/// Each is within 1e-6 of itself in float32, for any y that is not NaN.
template <class T, class V>
class Exponential {
 public:
  RLGUARD_INLINE Exponential(V y, V exp_y)
      : y_(y), exp_y_(exp_y), tail_(exp_series<2, sizeof(T) == 4 ? 10 : 20>(y)) {}

  RLGUARD_INLINE V value() const { return exp_y_; }
  RLGUARD_INLINE V minus_one() const {
    return select(small(), y_ + y_ * y_ * tail_, exp_y_ - V(1));
  }

  /// (e^y - 1 - y) * scale, which is never negative.
  RLGUARD_INLINE V remainder(V scale = V(1)) const {
    return select(small(), y_ * scale * y_ * tail_, (exp_y_ - V(1) - y_) * scale);
  }

 private:
  RLGUARD_INLINE MaskOf<V> small() const { return abs(y_) < V(1); }

  V y_, exp_y_, tail_;
};

/// For |y| <= kNormalExponent.
template <class T, class V>
RLGUARD_INLINE Exponential<T, V> normal_exponential(V y) {
  return {y, exp_normal(y)};
}

/// log(1 + x) for x > -1: the quotient makes up for the rounding of the sum.
template <class V>
RLGUARD_INLINE V log_one_plus(V x) {
  const V sum = V(1) + x;
  return select(sum == V(1), x, log(sum) * (x / (sum - V(1))));
}

}  // namespace rlguard::math
