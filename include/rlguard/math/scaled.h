// Numbers with an exponent of their own, for the rare products and sums that leave the range of T.
#pragma once

#include "rlguard/math/fields.h"

namespace rlguard::math {

/// mantissa * 2^exponent.
template <class V>
struct Scaled {
  V mantissa, exponent;
  RLGUARD_FIELDS(mantissa, exponent);
};

/// Exact. NaN and infinities stay in the mantissa, and so reach the result.
template <class V>
RLGUARD_INLINE Scaled<V> scaled(V x) {
  return {x * unit_for(x), exponent_of(x)};
}

/// The same number, with its mantissa brought into [1, 2).
template <class V>
RLGUARD_INLINE Scaled<V> normalized(const Scaled<V>& x) {
  return {x.mantissa * unit_for(x.mantissa), x.exponent + exponent_of(x.mantissa)};
}

template <class V>
RLGUARD_INLINE Scaled<V> only(MaskOf<V> mask, const Scaled<V>& x) {
  return {only(mask, x.mantissa), x.exponent};
}

/// a - b, even if that overflows.
template <class V>
RLGUARD_INLINE Scaled<V> exact_difference(V a, V b) {
  const MaskOf<V> fits = is_finite(a - b);
  const Scaled<V> x = scaled(select(fits, a - b, a * V(0.5) - b * V(0.5)));
  return {x.mantissa, x.exponent + one_if<V>(!fits)};
}

/// Up to five factors from `scaled` can be multiplied before the mantissa could underflow.
template <class V>
RLGUARD_INLINE Scaled<V> operator*(const Scaled<V>& a, const Scaled<V>& b) {
  return {a.mantissa * b.mantissa, a.exponent + b.exponent};
}

template <class V>
RLGUARD_INLINE Scaled<V> operator/(const Scaled<V>& a, const Scaled<V>& b) {
  return {a.mantissa / b.mantissa, a.exponent - b.exponent};
}

/// x * 2^exponent, which may be infinite. Three steps span the range of any lane type.
template <class V>
RLGUARD_INLINE V shifted(V x, V exponent) {
  const V most = exponent_of(V(kInfinity));
  const V first = within(exponent, most);
  const V second = within(exponent - first, most);
  const V third = within(exponent - first - second, most);
  return x * power_of_two(third) * power_of_two(second) * power_of_two(first);
}

template <class V>
RLGUARD_INLINE V value_of(const Scaled<V>& x) {
  return shifted(x.mantissa, x.exponent);
}

/// e^x within 5 ulp, up to the square of the largest T.
template <class T, class V>
RLGUARD_INLINE Scaled<V> scaled_exp(V x) {
  const Scaled<V> root = scaled(exp(min(x * V(0.5), V(kLargestExponent<T>))));
  return root * root;
}

}  // namespace rlguard::math
