// The parts of e^y that a subtraction would lose near 0.
#pragma once

#include "rlguard/math/fields.h"

namespace rlguard::math {

RLGUARD_INLINE constexpr double inverse_factorial(int n) {
  double factorial = 1;
  for (int k = 2; k <= n; ++k) factorial *= k;
  return 1 / factorial;
}

/// The sum of y^(n - kFirst) / n! for n from kFirst to kLast. Two terms at a time, which halves the
/// chain of dependent instructions.
template <int kFirst, int kLast, class V>
RLGUARD_INLINE constexpr V exp_series(V y) {
  constexpr double kEven = inverse_factorial(kFirst);
  constexpr double kOdd = inverse_factorial(kFirst + 1);
  const V pair = V(kEven) + y * V(kOdd);
  if constexpr (kFirst + 1 == kLast) {
    return pair;
  } else {
    return pair + (y * y) * exp_series<kFirst + 2, kLast>(y);
  }
}

/// e^y as 2^n (1 + r + r^2 tail), where y = n log 2 + r. Near 0, n is 0 and nothing cancels. Each
/// result is within 1e-6 of itself in float32, for |y| <= kNormalExponent.
template <class T, class V>
class Exponential {
 public:
  RLGUARD_INLINE explicit Exponential(V y)
      : n_(nearest_integer(y * V(kLog2OfE))),
        r_((y - n_ * V(kLogOfTwoHigh)) - n_ * V(kLogOfTwoLow)),
        power_(power_of_two(n_)),
        tail_(exp_series<2, sizeof(T) == 4 ? 7 : 13>(r_)) {}

  RLGUARD_INLINE V value() const { return power_ + power_ * fraction(); }
  RLGUARD_INLINE V minus_one() const { return (power_ - V(1)) + power_ * fraction(); }

  /// (e^y - 1 - y) * scale, which is never negative.
  RLGUARD_INLINE V remainder(V scale = V(1)) const {
    const V step = power_ - V(1);
    const V linear = (step - n_ * V(kLogOfTwo)) + step * r_;
    return linear * scale + (r_ * scale * r_) * (power_ * tail_);
  }

 private:
  RLGUARD_INLINE V fraction() const { return r_ + (r_ * r_) * tail_; }

  V n_, r_, power_, tail_;
};

/// `normal`, which is e^y from -kNormalExponent on, made right below that too.
template <class T, class V>
RLGUARD_INLINE V with_underflow(V y, V normal) {
  const MaskOf<V> tiny = y < V(-kNormalExponent<T>);
  return any(tiny) ? select(tiny, exp(y), normal) : normal;
}

/// e^y - 1 for y <= 0.
template <class T, class V>
RLGUARD_INLINE V decay_minus_one(V y) {
  return Exponential<T, V>(max(y, V(-kNormalExponent<T>))).minus_one();
}

/// log(1 + x) for x > -1: the quotient makes up for the rounding of the sum.
template <class V>
RLGUARD_INLINE V log_one_plus(V x) {
  const V sum = V(1) + x;
  return select(sum == V(1), x, log(sum) * (x / (sum - V(1))));
}

}  // namespace rlguard::math
