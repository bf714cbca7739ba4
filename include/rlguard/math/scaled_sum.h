// The sum of a few Scaled terms, which may cancel.
#pragma once

#include "rlguard/math/scaled.h"

namespace rlguard::math {

template <class V>
RLGUARD_INLINE Scaled<V> operator+(const Scaled<V>& first, const Scaled<V>& second) {
  const Scaled<V> a = normalized(first), b = normalized(second);
  const V exponent = select(a.mantissa == V(0), b.exponent,
                            select(b.mantissa == V(0), a.exponent, max(a.exponent, b.exponent)));
  return normalized(Scaled<V>{
      shifted(a.mantissa, a.exponent - exponent) + shifted(b.mantissa, b.exponent - exponent),
      exponent});
}

template <class V>
RLGUARD_INLINE Scaled<V> operator-(const Scaled<V>& x) {
  return {-x.mantissa, x.exponent};
}

template <class V>
RLGUARD_INLINE Scaled<V> operator-(const Scaled<V>& a, const Scaled<V>& b) {
  return a + -b;
}

}  // namespace rlguard::math
