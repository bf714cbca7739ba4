// What the formulas over a vocabulary share: bans, bad rows, and a softmax at any temperature.
#pragma once

#include "rlguard/math/scaled.h"
#include "rlguard/math/shapes.h"

namespace rlguard::math {

/// Float lanes hold every token up to here.
inline constexpr int64_t kLargestVocabulary = 1 << 24;

template <class V>
RLGUARD_INLINE BadValue<V> no_flaw() {
  return {V(kNoFault), V(0), {V(kInfinity), V(kInfinity)}};
}

/// How a formula reads its logits: here, input `k` as it is. AdjustedLogits is the other way.
struct InputLogits {
  int k = 0;

  template <class At>
  RLGUARD_INLINE auto allowed(At& at) const {
    return at[k];
  }
  template <class V>
  RLGUARD_INLINE V capped(V x) const {
    return x;
  }
  template <class V>
  RLGUARD_INLINE V up_to(V x, V /*highest*/, V /*capped_highest*/) const {
    return x;
  }
  template <class V>
  RLGUARD_INLINE V through_cap(V /*x*/, V gradient) const {
    return gradient;
  }
};

/// The first NaN or +inf in a run, as a fault of argument `k`.
template <class Run, class Logits, class V = typename Run::Lanes>
RLGUARD_INLINE BadValue<V> find_flaw(Run& run, const Logits& logits, int k) {
  BadValue<V> flaw{V(kNoFault), V(k),
                   find_first(run, [&](auto& at) { return !(logits.allowed(at) < V(kInfinity)); })};
  run.each_rarely([&](auto& at) {
    at.add(flaw.kind, only(at.place() == flaw.place, fault_of(logits.allowed(at))));
  });
  return flaw;
}

template <class V>
RLGUARD_INLINE BadValue<V> earlier_flaw(const BadValue<V>& a, const BadValue<V>& b) {
  return select_fields<V>(a.place < b.place, a, b);
}

/// A fault of a whole row, if `is_bad`: `value` is that of the given argument.
template <class W>
RLGUARD_INLINE BadValue<W> row_fault(MaskOf<W> is_bad, W value, int argument) {
  return {only(is_bad, fault_of(value)), W(argument), {W(0), W(0)}};
}

template <class W, class... Rest>
RLGUARD_INLINE BadValue<W> first_fault(const BadValue<W>& first, const Rest&... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first;
  } else {
    return select_fields<W>(first.kind > W(0), first, first_fault<W>(rest...));
  }
}

/// Gives a row its fault, unless it is masked out, and says whether it has one.
template <class F, class W>
RLGUARD_INLINE MaskOf<W> epilogue(Row<F, W>& row, const BadValue<W>& fault) {
  row.fault = fault;
  row.fault.kind = only(row.used > W(0), fault.kind);
  return row.fault.kind > W(0);
}

/// What a row is divided by: 1 if it is greedy or its temperature is bad.
template <class T, class W>
RLGUARD_INLINE W divisor_for(W temperature) {
  const W rounded = round_to<T>(temperature);
  return select(is_finite(rounded) && rounded > W(0), rounded, W(1));
}

/// (x - high) / temperature for x <= high, even if the difference overflows.
template <class V>
RLGUARD_INLINE V tempered_gap(V x, V high, V temperature) {
  const MaskOf<V> fits = is_finite(x - high);
  const V gap = select(fits, x - high, x * V(0.5) - high * V(0.5));
  return only(x < high, gap / temperature * select(fits, V(1), V(2)));
}

/// A token's weight is 2^exponent, which is e^((x - high) / temperature).
template <class V>
struct Weigher {
  V unit;  ///< A power of two in which neither a difference nor the rate leaves the range.
  V origin, rate, cutoff;
  RLGUARD_FIELDS(unit, origin, rate, cutoff);

  /// A logit at or below `lowest` is a ban.
  template <class T>
  RLGUARD_INLINE static Weigher of(V high, V temperature, V lowest) {
    const MaskOf<V> tiny = temperature < V(0x1p-100) && abs(high) < V(1);
    const V unit = select(temperature > V(1), V(0.25), select(tiny, V(0x1p64), V(1)));
    const V origin = max(high, lowest) * unit;
    const V rate = min(V(kLog2OfE) / (temperature * unit), V(kLargest<T>));
    return {unit, origin, rate,
            max(V(-kNormalExponent<T> * kLog2OfE) / rate, lowest * unit - origin)};
  }

  /// True for a ban, and for a weight too small to be a normal number. False for NaN.
  RLGUARD_INLINE MaskOf<V> drops(V x) const { return x * unit - origin <= cutoff; }
  RLGUARD_INLINE V exponent(V x) const { return (x * unit - origin) * rate; }
  RLGUARD_INLINE V weight(V x) const { return unless(drops(x), exp2_normal(exponent(x))); }
};

/// With u = (x - high) / temperature: the sums of e^u and of u e^u.
template <class V>
struct Softmax {
  V high, temperature, sum, moment;
  BadValue<V> flaw;
  RLGUARD_FIELDS(high, temperature, sum, moment, flaw);

  RLGUARD_INLINE BadValue<V> fault(V lowest, int argument) const {
    return first_fault<V>(flaw, row_fault(high <= lowest, high, argument));
  }
};

template <class V>
RLGUARD_INLINE Softmax<V> merge(const Softmax<V>& a, const Softmax<V>& b) {
  const MaskOf<V> a_leads = a.high >= b.high;
  const V high = select(a_leads, a.high, b.high);
  const V drop = max(tempered_gap(select(a_leads, b.high, a.high), high, a.temperature), V(-1000));
  const V factor = exp(drop);
  const V lower_sum = select(a_leads, b.sum, a.sum);
  const V lower_moment = select(a_leads, b.moment, a.moment) + drop * lower_sum;
  return {high, a.temperature, select(a_leads, a.sum, b.sum) + factor * lower_sum,
          select(a_leads, a.moment, b.moment) + factor * lower_moment,
          earlier_flaw(a.flaw, b.flaw)};
}

/// A Softmax on its way through a run. The run's maximum is taken first, so that each logit costs
/// one exponential.
template <class T, class Logits, class V>
class SoftmaxScan {
 public:
  /// Of argument `k`.
  RLGUARD_INLINE SoftmaxScan(const Logits& logits, int k, V temperature, V lowest)
      : logits_(logits),
        k_(k),
        lowest_(lowest),
        highest_(-kInfinity),
        sum_(0),
        moment_(0),
        weigher_{V(0), V(0), V(0), V(0)},
        softmax_{V(0), temperature, V(0), V(0), no_flaw<V>()} {}

  template <class At>
  RLGUARD_INLINE void raise(At& at) {
    at.raise(highest_, logits_.allowed(at));
  }

  RLGUARD_INLINE void fix_highest() {
    softmax_.high = logits_.capped(highest_);
    weigher_ = Weigher<V>::template of<T>(softmax_.high, softmax_.temperature, lowest_);
  }

  template <class At>
  RLGUARD_INLINE void add(At& at) {
    const V x = logits_.up_to(logits_.allowed(at), highest_, softmax_.high);
    const V weight = weigher_.weight(x);
    at.add(sum_, weight);
    at.add(moment_, weight * unless(weigher_.drops(x), weigher_.exponent(x)));
  }

  RLGUARD_INLINE void close_block() {
    softmax_.sum = softmax_.sum + sum_;
    softmax_.moment = softmax_.moment + moment_ * V(kLogOfTwo);
    sum_ = moment_ = V(0);
  }

  template <class Run>
  RLGUARD_INLINE Softmax<V> result(Run& run) {
    // +inf has been subtracted from itself.
    if (any(is_nan(softmax_.moment))) softmax_.flaw = find_flaw(run, logits_, k_);
    return softmax_;
  }

 private:
  Logits logits_;
  int k_;
  V lowest_, highest_, sum_, moment_;
  Weigher<V> weigher_;
  Softmax<V> softmax_;
};

/// Several scans share their loops, so that memory is read all the while.
template <class Run, class... Scans>
RLGUARD_INLINE void scan_together(Run& run, Scans&... scans) {
  run.each([&](auto& at) RLGUARD_ALWAYS { (scans.raise(at), ...); });
  (scans.fix_highest(), ...);
  run.each_in_blocks([&](auto& at) RLGUARD_ALWAYS { (scans.add(at), ...); },
                     [&]() RLGUARD_ALWAYS { (scans.close_block(), ...); });
}

template <class Run, class Logits, class V>
RLGUARD_INLINE Softmax<V> scan_softmax(Run& run, const Logits& logits, int k, V temperature,
                                       V lowest) {
  SoftmaxScan<typename Run::Real, Logits, V> scan(logits, k, temperature, lowest);
  scan_together(run, scan);
  return scan.result(run);
}

}  // namespace rlguard::math
