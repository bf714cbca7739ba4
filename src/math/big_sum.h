#pragma once

#include "math/fields.h"

namespace rlguard::math {

/// The factor between the two halves of a BigSum, and its square root.
inline constexpr double kShrink = 0x1p-64;
inline constexpr double kHalfShrink = 0x1p-32;

/// A sum that outlives overflow, so that a mean that fits is found even if its sum does not.
template <class V>
struct BigSum {
  V plain;   ///< Of no use once it is not finite.
  V shrunk;  ///< The sum times kShrink.
  RLGUARD_FIELDS(plain, shrunk);
};

template <class V>
RLGUARD_INLINE BigSum<V> merge(const BigSum<V>& a, const BigSum<V>& b) {
  return {a.plain + b.plain, a.shrunk + b.shrunk};
}

template <class V, int N>
RLGUARD_INLINE Array<BigSum<V>, N> merge(const Array<BigSum<V>, N>& a,
                                         const Array<BigSum<V>, N>& b) {
  Array<BigSum<V>, N> sums{};
  repeat<N>([&](int k) { sums[k] = merge(a[k], b[k]); });
  return sums;
}

/// Completes the plain sums of a run. Only if one has overflowed is the run read again, through
/// `shrunk_terms(at)`: each term times kShrink, possibly infinite but never NaN.
template <int N, class Run, class Terms, class V>
RLGUARD_INLINE Array<BigSum<V>, N> big_sums(Run& run, const Array<V, N>& plain,
                                            Terms shrunk_terms) {
  V probe(0);
  repeat<N>([&](int k) { probe = probe + plain[k] * V(0); });
  auto again = from_fields<Array<V, N>>([](int) { return V(0); });
  if (any(is_nan(probe))) {
    // Terms stop at 2^32 times the largest finite value: a mean of 2^32 terms that holds such a one
    // cannot fit, and their shrunk sum cannot overflow.
    const V ceiling(kLargest<typename Run::Real> * kHalfShrink);
    run.each([&](auto& at) {
      const Array<V, N> terms = shrunk_terms(at);
      repeat<N>([&](int k) { at.add(again[k], within(terms[k], ceiling)); });
    });
  }
  Array<BigSum<V>, N> sums{};
  repeat<N>([&](int k) {
    sums[k] = {plain[k], select(is_finite(plain[k]), plain[k] * V(kShrink), again[k])};
  });
  return sums;
}

/// The BigSum of input `k` over a run, given its plain sum.
template <class Run, class V>
RLGUARD_INLINE BigSum<V> big_sum_of_input(Run& run, int k, V plain) {
  return big_sums<1>(run, Array<V, 1>{plain},
                     [&](auto& at) { return Array<V, 1>{at[k] * V(kShrink)}; })[0];
}

/// sum / divisor, which may be infinite; 0 unless the divisor is positive.
template <class V>
RLGUARD_INLINE V quotient(const BigSum<V>& sum, V divisor) {
  const MaskOf<V> fits = is_finite(sum.plain);
  return divide_or_zero(select(fits, sum.plain, sum.shrunk), divisor) *
         select(fits, V(1), V(1 / kShrink));
}

}  // namespace rlguard::math
