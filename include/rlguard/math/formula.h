// What a formula gives to the drivers, and what it gets from them. See docs/architecture.md.
#pragma once

#include "rlguard/math/fields.h"

namespace rlguard::math {

/// The values that an input may hold at a kept position.
enum class Domain : uint8_t {
  kUnchecked,  ///< An incoming gradient, or an input that the formula judges itself.
  kFinite,
  kNegative,  ///< This and the rest are finite too.
  kNonNegative,
  kPositive,
};

/// What serving APIs write for a log-prob of -inf, since JSON has none.
inline constexpr double kStandIn = -9999;

/// Why a value is bad. Lanes hold these as numbers.
enum Fault : uint8_t { kNoFault, kIsNan, kIsPosInf, kIsNegInf, kOutOfDomain };
inline constexpr int kFaultKinds = 4;

/// The fault of a value that is known to be bad.
template <class V>
RLGUARD_INLINE V fault_of(V x) {
  const V infinite = select(x > V(0), V(kIsPosInf), V(kIsNegInf));
  return select(is_finite(x), V(kOutOfDomain), select(is_nan(x), V(kIsNan), infinite));
}

/// A position in a row, in two parts so that float lanes hold it exactly.
template <class V>
struct Place {
  static constexpr int64_t kBlock = 1 << 16;
  V block, offset;
  RLGUARD_FIELDS(block, offset);

  /// Exact in float lanes up to 2^24.
  RLGUARD_INLINE V position() const { return block * V(kBlock) + offset; }
};

template <class V>
RLGUARD_INLINE MaskOf<V> operator==(const Place<V>& a, const Place<V>& b) {
  return a.block == b.block && a.offset == b.offset;
}

template <class V>
RLGUARD_INLINE MaskOf<V> operator<(const Place<V>& a, const Place<V>& b) {
  return a.block < b.block || (a.block == b.block && a.offset < b.offset);
}

/// The first place in a run where `holds(at)`; its block is infinite if there is none.
template <class Run, class Test, class V = typename Run::Lanes>
RLGUARD_INLINE Place<V> find_first(Run& run, Test holds) {
  const V none(kInfinity);
  Place<V> first{none, none};
  run.each_rarely(
      [&](auto& at) { at.lower(first.block, select(holds(at), at.place().block, none)); });
  run.each_rarely([&](auto& at) {
    const Place<V> place = at.place();
    at.lower(first.offset, select(holds(at) && place.block == first.block, place.offset, none));
  });
  return first;
}

/// A bad value that a formula found itself; `kind` is kNoFault if there is none.
template <class V>
struct Finding {
  V kind, argument;
  Place<V> place;
  RLGUARD_FIELDS(kind, argument, place);
};

template <class V>
struct Counts {
  V kept, used, clamped, saturated;
  RLGUARD_FIELDS(kept, used, clamped, saturated);
};
inline constexpr int kCountFields = 4;

/// x -> offset + gain * x.
template <class V>
struct Affine {
  V offset, gain;

  RLGUARD_INLINE V operator()(V x) const { return offset + gain * x; }
  RLGUARD_INLINE Affine after(const Affine& inner) const {
    return {(*this)(inner.offset), gain * inner.gain};
  }
};

/// What `finish` reads and fills in for a row, or for the whole batch if rows are pooled.
template <class F, class W>
struct Row {
  Array<W, F::kRowInputs> in;
  W used;    ///< If 0, so is every field of the state.
  W poison;  ///< NaN if a bad value of the row propagates, else 0.
  Array<W, F::kRowOutputs> out;
  W saturated;
  W remap;  ///< Nonzero if what an early map wrote is wrong.
  Finding<W> fault;
  RLGUARD_FIELDS(in, used, poison, out, saturated, remap, fault);
};

template <class At>
inline constexpr bool kIsUsual = requires { requires At::kUsual; };

/// The defaults that a formula overrides. For each row, a driver calls:
///
///   prepare(params, row inputs) -> Plan   constants for `scan` and for an early `map`
///   scan(params, plan, run) -> State      on each short run of the row; then `merge(a, b)`
///   pool(params, state, counts) -> Total  only if all rows are reduced together; then `merge`
///   plan_row(params, state, used) -> Plan only if pooled rows are mapped on plans of their own
///   finish(params, state or total, row) -> Plan
///   map(params, plan, run)                on each run, if there are outputs
///
/// `run.each(body)` calls `body(at)` for each position, as often as a formula likes, and
/// `run.used()` counts the used ones. (`each_rarely` is the same, built for size.) `at[k]` is input
/// k. `at.add`, `at.lower` and `at.raise` update a sum, minimum or maximum; `at.put(k, value)`
/// writes output k; `at.clamped(mask)` and `at.saturated(mask)` count for the health. All of these
/// ignore positions that are not used, but for `at.add_unmasked`, which is for terms that have been
/// through `at.if_used`.
///
/// `run.each_in_blocks(body, close)` is a later `each` that also calls `close()` every few dozen
/// values and at the end, so that a long run can add its sums up in two levels.
/// `run.reaches(position)` is false only if that position of the row is not in the run.
///
/// `at.stash(k, value)` keeps a value, which `at[k]` then reads; k counts on from the inputs.
/// `run.recur(k, last, step)` solves x = step(at)(x at the next used position) backward along the
/// row, from `last` beyond its end, and stashes as k each position's next x. `step` gives an
/// Affine.
///
/// A formula with `usual_gap(params)` may be given positions for which `kIsUsual` holds: there,
/// inputs 0 and 1 differ by no more than that, so it can leave out a clamp. Its other inputs are
/// not screened there: if one is not finite, the formula must come to call `each_rarely`.
///
/// Runs have lanes V of the compute type T. Rows have wide lanes W: float64 where there is one.
struct Formula {
  static constexpr int kStashes = 0;
  static constexpr int kOutputs = 0;
  static constexpr int kRowInputs = 0;
  static constexpr int kRowOutputs = 0;
  /// Whether `map` can go beside `scan`, on the plan from `prepare`. It is then repeated only for
  /// rows that are dropped or that set `remap`.
  static constexpr bool kMapsEarly = false;
  /// Whether `finish` may set `remap`.
  static constexpr bool kRemaps = false;
  /// False if `scan` adds up only in blocks: its runs may then be long without losing accuracy.
  static constexpr bool kAdds = true;
  /// Whether the health counts each row as one position, judged by `finish`.
  static constexpr bool kCountsRows = false;

  /// Whether `map` calls `recur`. Errors build up along a row, so the CPU and CUDA then use
  /// float64.
  static constexpr bool kRecurs = false;
  /// How many leading fields of the plan from `plan_row` are written out for each row.
  static constexpr int kSavedPlanFields = 0;
  /// Whether "propagate" makes all that a late map writes in a flawed row NaN.
  static constexpr bool kPoisonsRows = true;
  /// Whether a bad position is written as NaN under every policy.
  static constexpr bool kMarksSkipped = false;

  /// The input that holds a behaviour policy's log-probs. There kStandIn, as rounded to the input's
  /// dtype, counts as -inf.
  static constexpr int kBehaviorInput = -1;

  struct Params {};
  template <class V>
  using State = Nothing<V>;
  template <class V>
  using Plan = Nothing<V>;

  RLGUARD_INLINE static constexpr Domain domain(int /*input*/) { return Domain::kFinite; }

  /// Whether "guard" makes row output `k` NaN if all kept positions were bad.
  template <class Params>
  RLGUARD_INLINE static constexpr bool needs_values(const Params& /*params*/, int /*k*/) {
    return false;
  }
};

}  // namespace rlguard::math
