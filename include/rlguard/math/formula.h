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
struct BadValue {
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
  BadValue<W> fault;
  RLGUARD_FIELDS(in, used, poison, out, saturated, remap, fault);
};

template <class At>
using LanesOf = std::remove_cvref_t<decltype(std::declval<At&>()[0])>;

template <class At>
inline constexpr bool kIsUnclamped = requires { requires At::kUnclamped; };

/// What all shapes share. A formula derives from one of those in shapes.h, and overrides the counts
/// and types that it needs.
///
/// Its `reduce` and `map` are given a run: a few positions of one row, in lanes V of the compute
/// type T. Its other steps work on whole rows, in lanes W that are float64 where the device has it.
///
///   run.each(body)                   calls `body(at)` for each position, as often as is needed
///   run.each_rarely(body)            the same, built for size
///   run.each_in_blocks(body, close)  an `each` that calls `close()` every few dozen values
///   run.used()                       counts the used positions
///   run.reaches(position)            false only if that position of the row is not in the run
///
/// The first four of these ignore positions that are masked or bad:
///
///   at.add, at.lower, at.raise            update a sum, a minimum or a maximum
///   at.put(k, value)                      writes output k
///   at.clamped(mask), at.saturated(mask)  count for the health
///   at.if_used(x)                         x or 0, for several calls of `at.add_unmasked`
///   at[k]                                 input k, or beyond the inputs a temporary...
///   at.store_temp(k, value)               ... that this has stored
///
/// A formula with `unclamped_range(params)` may be given positions for which `kIsUnclamped` holds:
/// there, inputs 0 and 1 differ by no more than that, so it can leave out a clamp. Its other inputs
/// are not screened there: if one is not finite, the formula must come to call `each_rarely`.
struct Formula {
  static constexpr int kTemps = 0;
  static constexpr int kCarries = 0;  ///< See Scan.
  static constexpr int kOutputs = 0;
  static constexpr int kRowInputs = 0;
  static constexpr int kRowOutputs = 0;
  /// How many leading fields of the plan from `plan_row` are written out for each row.
  static constexpr int kSavedPlanFields = 0;
  /// The input that holds a behaviour policy's log-probs. There kStandIn, as rounded to any dtype,
  /// counts as -inf.
  static constexpr int kBehaviorInput = -1;
  /// What the outputs hold at a bad position that is skipped.
  static constexpr double kSkipped = 0;
  /// It works in float64 even on float32 data, so the CPU's fast path is built for that type.
  static constexpr bool kWidens = false;
  /// Its `reduce` adds up only through `each_in_blocks` or `each_rarely`, so a run may be long.
  static constexpr bool kAddsInBlocks = false;

  struct Params {};
  /// What `reduce` gives. It needs a `merge(a, b)`.
  template <class V>
  using State = Nothing<V>;
  /// The constants of a row.
  template <class V>
  using Plan = Nothing<V>;

  RLGUARD_INLINE static constexpr Domain domain(int /*input*/) { return Domain::kFinite; }

  static constexpr int kNoPass = -1;
  /// The pass over a run in which the CPU fetches ahead in input `k`, or for kInputs in the mask.
  /// Memory should be busy in all the long ones. It only affects speed.
  template <class Params>
  RLGUARD_INLINE static constexpr int fetching_pass(const Params& /*params*/, int /*k*/) {
    return 0;
  }

  /// Whether "guard" makes row output `k` NaN if all kept positions were bad.
  template <class Params>
  RLGUARD_INLINE static constexpr bool needs_values(const Params& /*params*/, int /*k*/) {
    return false;
  }
};

}  // namespace rlguard::math
