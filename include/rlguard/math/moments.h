// Means, variances and covariances that are accurate at any magnitude, offset and length.
#pragma once

#include "rlguard/math/big_sum.h"

namespace rlguard::math {

/// Values are multiplied by `unit`, a power of two, so that no square overflows or underflows.
/// The mean is `centre + offset`: two terms, because it is subtracted from values close to it.
template <class V>
struct Moments {
  V count, low, high;
  BigSum<V> sum;
  V unit, centre, offset;
  V squares;  ///< The sum of squared deviations from the mean, times unit^2.
  RLGUARD_FIELDS(count, low, high, sum, unit, centre, offset, squares);
};

/// Gives (x - mean) * unit for the values that the moments were taken from.
template <class V>
struct Centring {
  V unit, centre, offset;
  RLGUARD_FIELDS(unit, centre, offset);

  RLGUARD_INLINE V operator()(V x) const { return (x * unit - centre) - offset; }
};

template <class T, class W>
RLGUARD_INLINE Centring<W> centring(const Moments<W>& m) {
  const W centre = round_to<T>(m.centre + m.offset);
  return {m.unit, centre, (m.centre - centre) + m.offset};
}

/// A sum in two levels, for `each_in_blocks`.
template <class V>
struct BlockSum {
  V block, total;

  RLGUARD_INLINE BlockSum() : block(0), total(0) {}

  RLGUARD_INLINE void close() {
    total = total + block;
    block = V(0);
  }
};

/// The moments of input `k` over a run, by two passes.
template <class Run, class V = typename Run::Lanes>
RLGUARD_INLINE Moments<V> reduce_moments(Run& run, int k) {
  const V count = run.used();
  V low(kInfinity), high(-kInfinity);
  BlockSum<V> values;
  run.each_in_blocks(
      [&](auto& at) {
        const V x = at[k];
        at.lower(low, x);
        at.raise(high, x);
        at.add(values.block, x);
      },
      [&] { values.close(); });
  const BigSum<V> sum = big_sum_of_input(run, k, values.total);
  const V unit = unit_for(max(abs(low), abs(high)));
  const V share = V(1) / count;

  V first(0), second(0);
  const auto add_deviations = [&](V from) RLGUARD_ALWAYS {
    BlockSum<V> deviations, squares;
    run.each_in_blocks(
        [&](auto& at) {
          const V deviation = at.if_used(at[k] * unit - from);
          at.add_unmasked(deviations.block, deviation);
          at.add_unmasked(squares.block, deviation * deviation);
        },
        [&] {
          deviations.close();
          squares.close();
        });
    first = deviations.total;
    second = squares.total;
  };
  // The clamp makes the centre of equal values exact, and so their variance 0.
  V mean = sum.mantissa * unit * share;
  if (any(sum.exponent > V(0))) mean = shifted(mean, sum.exponent);
  V centre = clamp(mean, low * unit, high * unit);
  add_deviations(centre);
  // If the spread is a few ulps, the sum's rounding can put the centre outside it. From the float
  // nearest to the mean, the subtraction below loses one bit at most.
  const V better = centre + first * share;
  const MaskOf<V> off_centre = V(2) * first * first > count * second && !(better == centre);
  if (any(off_centre)) {
    centre = select(off_centre, better, centre);
    add_deviations(centre);
  }
  const V offset = first * share;
  return {count, low, high, sum, unit, centre, offset, max(second - first * offset, V(0))};
}

/// Moments from their results; `low` and `high` are the mean.
template <class V>
RLGUARD_INLINE Moments<V> moments_of(V count, V mean, V variance) {
  const V unit = unit_for(max(abs(mean), sqrt(variance)));
  const V zero(0);
  return {count, mean, mean, {zero, zero}, unit, mean * unit, zero, variance * unit * unit * count};
}

/// The same moments in a unit that is no larger.
template <class V>
RLGUARD_INLINE Moments<V> in_unit(Moments<V> m, V unit) {
  const V ratio = unit * unit_for(m.unit);
  m.unit = unit;
  m.centre = m.centre * ratio;
  m.offset = m.offset * ratio;
  m.squares = m.squares * ratio * ratio;
  return m;
}

/// mean(b) - mean(a), for moments in one unit.
template <class V>
RLGUARD_INLINE V gap(const Moments<V>& a, const Moments<V>& b) {
  return (b.centre - a.centre) + (b.offset - a.offset);
}

/// Chan's pairwise update.
template <class V>
RLGUARD_INLINE Moments<V> merge(const Moments<V>& first, const Moments<V>& second) {
  const V unit = min(first.unit, second.unit);
  const Moments<V> a = in_unit(first, unit);
  const Moments<V> b = in_unit(second, unit);
  const V count = a.count + b.count;
  const V distance = gap(a, b);
  const V shift = distance * (b.count / count);
  // Moving the shift into the centre keeps the offset, and its rounding error, small.
  const V moved = a.offset + shift;
  const V centre = a.centre + moved;
  return {count,
          min(a.low, b.low),
          max(a.high, b.high),
          merge(a.sum, b.sum),
          unit,
          centre,
          (a.centre - centre) + moved,
          a.squares + b.squares + distance * shift * a.count};
}

template <class V>
RLGUARD_INLINE V mean_of(const Moments<V>& m) {
  return clamp((m.centre + m.offset) * unit_for(m.unit), m.low, m.high);
}

/// The variance times unit^2; 0 unless count > correction.
template <class V>
RLGUARD_INLINE V scaled_variance(const Moments<V>& m, double correction) {
  return divide_or_zero(m.squares, m.count - V(correction));
}

/// The variance, which may be infinite.
template <class V>
RLGUARD_INLINE V variance_of(const Moments<V>& m, double correction) {
  const V size = unit_for(m.unit);
  return scaled_variance(m, correction) * size * size;
}

template <class V>
RLGUARD_INLINE V deviation_of(const Moments<V>& m, double correction) {
  return sqrt(scaled_variance(m, correction)) * unit_for(m.unit);
}

template <class V>
struct Comoments {
  Moments<V> x, y;
  V products;  ///< The sum of products of deviations, times both units.
  RLGUARD_FIELDS(x, y, products);
};

/// The comoments of inputs `a` and `b` over a run.
template <class Run, class V = typename Run::Lanes>
RLGUARD_INLINE Comoments<V> reduce_comoments(Run& run, int a, int b) {
  using T = typename Run::Real;
  Comoments<V> m{reduce_moments(run, a), reduce_moments(run, b), V(0)};
  const Centring<V> x = centring<T>(m.x);
  const Centring<V> y = centring<T>(m.y);
  run.each([&](auto& at) { at.add(m.products, x(at[a]) * y(at[b])); });
  return m;
}

template <class V>
RLGUARD_INLINE Comoments<V> in_units(const Comoments<V>& m, V x_unit, V y_unit) {
  return {in_unit(m.x, x_unit), in_unit(m.y, y_unit),
          m.products * (x_unit * unit_for(m.x.unit)) * (y_unit * unit_for(m.y.unit))};
}

template <class V>
RLGUARD_INLINE Comoments<V> merge(const Comoments<V>& first, const Comoments<V>& second) {
  const Moments<V> x = merge(first.x, second.x);
  const Moments<V> y = merge(first.y, second.y);
  const Comoments<V> a = in_units(first, x.unit, y.unit);
  const Comoments<V> b = in_units(second, x.unit, y.unit);
  const V weight = a.x.count * (b.x.count / x.count);
  return {x, y, a.products + b.products + gap(a.x, b.x) * gap(a.y, b.y) * weight};
}

/// Multiplies by a ratio of two units in two steps, since the ratio itself may not fit.
template <class V>
struct UnitRatio {
  V root;
  RLGUARD_FIELDS(root);

  RLGUARD_INLINE static UnitRatio of(V above, V below) { return {sqrt(above) / sqrt(below)}; }
  RLGUARD_INLINE V operator()(V x) const { return x * root * root; }
};

}  // namespace rlguard::math
