// Quantiles and histograms, by counting the values below a few thresholds in each pass.
#pragma once

#include "rlguard/math/shapes.h"

namespace rlguard::math {

template <class V, int N>
struct Tallies {
  Array<V, N> of;
  RLGUARD_FIELDS(of);
};

template <class V, int N>
RLGUARD_INLINE Tallies<V, N> merge(const Tallies<V, N>& a, const Tallies<V, N>& b) {
  return from_fields<Tallies<V, N>>([&](int k) { return a.of[k] + b.of[k]; });
}

template <class Run, class V, int N>
RLGUARD_INLINE Tallies<V, N> count_below(Run& run, const Array<V, N>& thresholds) {
  auto tallies = from_fields<Tallies<V, N>>([](int) { return V(0); });
  run.each([&](auto& at) {
    const V x = select(at.if_used(V(1)) > V(0), V(at[0]), V(kInfinity));
    repeat<N>([&](int k) { at.add_unmasked(tallies.of[k], one_if<V>(x < thresholds[k])); });
  });
  return tallies;
}

template <class W>
RLGUARD_INLINE W rounded_down(W x) {
  const W nearest = nearest_integer(x);
  return nearest - one_if<W>(nearest > x);
}

/// A place in the rising order of n values, from 0.
struct Rank {
  double share;
  /// If set, the place has `share` of the values above it, and at least one. It may be -1.
  bool from_top = false;

  template <class W>
  RLGUARD_INLINE W among(W n) const {
    return from_top ? n - W(1) - max(rounded_down(W(share) * n), W(1)) : W(share) * (n - W(1));
  }
};

/// One digit of a radix select. A number is its binade, which counts up from -kBinades through 0
/// for the subnormals, and the fraction of that binade below it. Row inputs: these two, with the
/// digits found so far. Row outputs: the same with one more digit, and the number.
struct RankSearch : RowReduction {
  static constexpr int kInputs = 1;
  static constexpr int kRowInputs = 2;
  static constexpr int kRowOutputs = 3;
  static constexpr int kDigitBits = 3, kPivots = (1 << kDigitBits) - 1;
  template <class T>
  static constexpr int kBinades = 2 * ExponentBits<T>::kBias + 1;

  struct Params {
    Rank rank;
    double binade_step, fraction_step;  ///< Of this digit; one of them is 0.
  };
  template <class V>
  using State = Tallies<V, kPivots>;
  template <class V>
  using Plan = Array<V, kPivots>;

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& params, const Array<W, 2>& in) {
    return from_fields<Plan<W>>([&](int k) {
      return number<T>(in[0] + W((k + 1) * params.binade_step),
                       in[1] + W((k + 1) * params.fraction_step));
    });
  }

  template <class Run, class V>
  RLGUARD_INLINE static State<V> reduce(const Params& /*params*/, const Plan<V>& pivots, Run& run) {
    return count_below(run, pivots);
  }

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& params, const State<W>& below,
                                       Row<RankSearch, W>& row) {
    const W rank = rounded_down(params.rank.among(row.used));
    W digit(0);
    repeat<kPivots>([&](int k) { digit = digit + one_if<W>(below.of[k] <= rank); });
    const W binade = row.in[0] + digit * W(params.binade_step);
    const W fraction = row.in[1] + digit * W(params.fraction_step);
    row.out = {binade, fraction, number<T>(binade, fraction)};
    return below.of;  // Nothing is mapped.
  }

 private:
  /// Exact, and rising in both. The lowest is -inf, and all beyond the last binade are +inf.
  template <class T, class W>
  RLGUARD_INLINE static W number(W binade, W fraction) {
    const MaskOf<W> negative = binade < W(0);
    const W field = select(negative, W(-1) - binade, binade);
    const W width =
        power_of_two(clamp(field, W(1), W(kBinades<T> - 1)) - W(ExponentBits<T>::kBias));
    const W size = width * (one_if<W>(field > W(0)) + select(negative, W(1) - fraction, fraction));
    return select(negative, -size, select(field < W(kBinades<T>), size, W(kInfinity)));
  }
};

template <class V>
struct Successor {
  V at_most, next;
  RLGUARD_FIELDS(at_most, next);
};

template <class V>
RLGUARD_INLINE Successor<V> merge(const Successor<V>& a, const Successor<V>& b) {
  return {a.at_most + b.at_most, min(a.next, b.next)};
}

/// Row input: the value at the rank, rounded down. Row outputs: the quantile, and the two values
/// that it lies between.
struct Quantile : RowReduction {
  static constexpr int kInputs = 1;
  static constexpr int kRowInputs = 1;
  static constexpr int kRowOutputs = 3;
  using Params = Rank;
  template <class V>
  using State = Successor<V>;
  template <class V>
  using Plan = Array<V, 1>;

  RLGUARD_INLINE static constexpr bool needs_values(const Params& /*params*/, int k) {
    return k == 0;
  }

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& /*params*/, const Array<W, 1>& in) {
    return in;
  }

  template <class Run, class V>
  RLGUARD_INLINE static State<V> reduce(const Params& /*params*/, const Plan<V>& low, Run& run) {
    State<V> state{V(0), V(kInfinity)};
    run.each([&](auto& at) {
      at.add(state.at_most, one_if<V>(at[0] <= low[0]));
      at.lower(state.next, select(at[0] > low[0], V(at[0]), V(kInfinity)));
    });
    return state;
  }

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& params, const State<W>& state,
                                       Row<Quantile, W>& row) {
    const W place = params.among(row.used), rank = rounded_down(place), weight = place - rank;
    const W low = only(row.used > W(0), row.in[0]);
    const W high = select(weight > W(0) && state.at_most == rank + W(1), state.next, low);
    row.out = {clamp(low * (W(1) - weight) + high * weight, low, high), low, high};
    return row.in;
  }
};

/// Row inputs: the two values from Quantile, the incoming gradient. Ties share it.
struct QuantileGradient : RowReduction {
  static constexpr int kInputs = 1;
  static constexpr int kOutputs = 1;
  static constexpr int kRowInputs = 3;
  using Params = Rank;
  template <class V>
  using State = Tallies<V, 2>;
  template <class V>
  struct Plan {
    V low, high, of_low, of_high;
    RLGUARD_FIELDS(low, high, of_low, of_high);
  };

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& /*params*/, const Array<W, 3>& in) {
    return {in[0], in[1], W(0), W(0)};
  }

  template <class Run, class V>
  RLGUARD_INLINE static State<V> reduce(const Params& /*params*/, const Plan<V>& plan, Run& run) {
    State<V> ties{{V(0), V(0)}};
    run.each([&](auto& at) {
      at.add(ties.of[0], one_if<V>(at[0] == plan.low));
      at.add(ties.of[1], one_if<V>(at[0] == plan.high));
    });
    return ties;
  }

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& params, const State<W>& ties,
                                       Row<QuantileGradient, W>& row) {
    const W place = params.among(row.used), weight = place - rounded_down(place);
    return {row.in[0], row.in[1], row.in[2] * ((W(1) - weight) / ties.of[0]),
            row.in[2] * (weight / ties.of[1])};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& /*params*/, const Plan<V>& plan, Run& run) {
    run.each([&](auto& at) {
      at.put(0, only(at[0] == plan.low, plan.of_low) + only(at[0] == plan.high, plan.of_high));
    });
  }
};

/// Row outputs: how many values lie below each of a histogram's next edges.
struct CountBelow : RowReduction {
  static constexpr int kInputs = 1;
  static constexpr int kRowOutputs = 16;

  struct Params {
    double edges[kRowOutputs];
  };
  template <class V>
  using State = Tallies<V, kRowOutputs>;

  template <class Run, class V>
  RLGUARD_INLINE static State<V> reduce(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    return count_below(
        run, from_fields<Array<V, kRowOutputs>>([&](int k) { return V(params.edges[k]); }));
  }

  template <class T, class W>
  RLGUARD_INLINE static void finish(const Params& /*params*/, const State<W>& below,
                                    Row<CountBelow, W>& row) {
    row.out = below.of;
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using quantiles =
    math::FormulaList<math::RankSearch, math::Quantile, math::QuantileGradient, math::CountBelow>;
}
