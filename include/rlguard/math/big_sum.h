// Sums that outlive overflow, so that a mean that fits is found even if its terms or its sum do
// not.
#pragma once

#include "rlguard/math/scaled.h"

namespace rlguard::math {

/// The exponent is 0 unless a run's sum came within 2^40 of overflow, so plain additions can merge
/// any number of runs.
template <class V>
using BigSum = Scaled<V>;

template <class V>
RLGUARD_INLINE BigSum<V> merge(const BigSum<V>& a, const BigSum<V>& b) {
  const V exponent = max(a.exponent, b.exponent);
  if (!any(exponent > V(0))) return {a.mantissa + b.mantissa, exponent};
  return {shifted(a.mantissa, a.exponent - exponent) + shifted(b.mantissa, b.exponent - exponent),
          exponent};
}

template <class V, int N>
RLGUARD_INLINE Array<BigSum<V>, N> merge(const Array<BigSum<V>, N>& a,
                                         const Array<BigSum<V>, N>& b) {
  Array<BigSum<V>, N> sums{};
  repeat<N>([&](int k) { sums[k] = merge(a[k], b[k]); });
  return sums;
}

/// A sum of one term.
template <class V>
RLGUARD_INLINE BigSum<V> to_big_sum(const Scaled<V>& term) {
  const V exponent = only(abs(term.mantissa) > V(0), max(term.exponent - V(64), V(0)));
  return {shifted(term.mantissa, term.exponent - exponent), exponent};
}

/// Completes the plain sum of a run. Only if that is very large or NaN is the run read again, for
/// `exact_term(at)`, a Scaled.
template <class Run, class Term, class V>
RLGUARD_INLINE BigSum<V> big_sum(Run& run, V plain, Term exact_term) {
  const MaskOf<V> fine = abs(plain) < V(kLargest<typename Run::Real> * 0x1p-40);
  if (!any(!fine)) return {plain, V(0)};
  V exponent(0), sum(0);
  run.each_rarely([&](auto& at) {
    const Scaled<V> term = exact_term(at);
    at.raise(exponent, only(abs(term.mantissa) > V(0), term.exponent - V(64)));
  });
  run.each_rarely([&](auto& at) {
    const Scaled<V> term = exact_term(at);
    at.add(sum, shifted(term.mantissa, term.exponent - exponent));
  });
  return {select(fine, plain, sum), only(!fine, exponent)};
}

/// The BigSum of input `k` over a run, given its plain sum.
template <class Run, class V>
RLGUARD_INLINE BigSum<V> big_sum_of_input(Run& run, int k, V plain) {
  return big_sum(run, plain, [&](auto& at) { return scaled(at[k]); });
}

/// The BigSum of input 0 minus input 1 over a run, given its plain sum.
template <class Run, class V>
RLGUARD_INLINE BigSum<V> difference_sum(Run& run, V plain) {
  return big_sum(run, plain, [](auto& at) { return exact_difference(at[0], at[1]); });
}

/// sum / divisor, which may be infinite; 0 unless the divisor is positive.
template <class V>
RLGUARD_INLINE V quotient(const BigSum<V>& sum, V divisor) {
  if (!any(sum.exponent > V(0))) return divide_or_zero(sum.mantissa, divisor);
  const Scaled<V> ratio = scaled(sum.mantissa) / scaled(divisor);
  return only(divisor > V(0), shifted(ratio.mantissa, ratio.exponent + sum.exponent));
}

}  // namespace rlguard::math
