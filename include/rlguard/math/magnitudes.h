// How large the elements of a tensor are, in a form that no finite values can overflow.
#pragma once

#include "rlguard/math/formula.h"

namespace rlguard::math {

/// Sizes are of the finite elements alone. Counts and indices are exact up to 2^53. All 0 when
/// empty.
struct Magnitudes {
  double peak;       ///< The first element of the largest magnitude, with its sign.
  double runner_up;  ///< The largest magnitude among the other elements.
  double energy;     ///< The sum of (x / peak)^2.
  double peak_index, nonzero;
  Array<double, 3> faults;  ///< The counts of NaN, +inf and -inf.
  double first_fault, first_fault_index;
  RLGUARD_FIELDS(peak, runner_up, energy, peak_index, nonzero, faults, first_fault,
                 first_fault_index);

  /// `squares` is the sum of (x * unit)^2.
  RLGUARD_INLINE void set_energy(double squares, double unit) {
    energy = divide_or_zero(squares, (peak * unit) * (peak * unit));
  }

  /// Faults must be counted in the order of their indices.
  RLGUARD_INLINE void count_fault(double value, int64_t index) {
    const double fault = fault_of(value);
    repeat<3>([&](int k) { faults[k] += fault == k + 1 ? 1 : 0; });
    if (first_fault > 0) return;
    first_fault = fault;
    first_fault_index = static_cast<double>(index);
  }
};

RLGUARD_INLINE Magnitudes merge(const Magnitudes& a, const Magnitudes& b) {
  const double a_size = abs(a.peak), b_size = abs(b.peak);
  const bool a_leads = a_size > b_size || (a_size == b_size && a.peak_index <= b.peak_index);
  const bool a_fails_first =
      b.first_fault == 0 || (a.first_fault > 0 && a.first_fault_index < b.first_fault_index);
  const double ratio = divide_or_zero(min(a_size, b_size), max(a_size, b_size));
  return {a_leads ? a.peak : b.peak,
          max(min(a_size, b_size), max(a.runner_up, b.runner_up)),
          a_leads ? a.energy + b.energy * ratio * ratio : b.energy + a.energy * ratio * ratio,
          a_leads ? a.peak_index : b.peak_index,
          a.nonzero + b.nonzero,
          from_fields<Array<double, 3>>([&](int k) { return a.faults[k] + b.faults[k]; }),
          a_fails_first ? a.first_fault : b.first_fault,
          a_fails_first ? a.first_fault_index : b.first_fault_index};
}

/// Keeps the two largest of the magnitudes that it is given.
template <class V>
RLGUARD_INLINE void rank_magnitude(V size, V& first, V& second) {
  second = max(second, min(first, size));
  first = max(first, size);
}

/// x * root^2, in two steps since the factor itself may not fit. A root of 0 clears NaN too.
template <class V>
RLGUARD_INLINE V rescaled(V x, V root) {
  return only(root > V(0), x * root * root);
}

}  // namespace rlguard::math
