// The mask and the bad-value policy, as every driver applies them around a formula.
#pragma once

#include "rlguard/math/shapes.h"

namespace rlguard::math {

/// Saved healths hold these numbers, and 3 for "raise".
enum class Policy : uint8_t { kSkip = 0, kSkipRow = 1, kPropagate = 2, kGuard = 4 };

template <class V>
RLGUARD_INLINE MaskOf<V> in_domain(Domain domain, V x) {
  if (domain == Domain::kUnchecked) return V(0) == V(0);
  if (domain == Domain::kFinite) return is_finite(x);
  if (domain == Domain::kNonNegative) return is_finite(x) && x >= V(0);
  return is_finite(x) && (domain == Domain::kPositive ? x : -x) > V(0);
}

/// `stand_in` is kStandIn, or NaN for none. Half precision rounds it to -9984 or -10000, which stay
/// when a tensor is widened again; both are 8 from -9992.
template <class V>
RLGUARD_INLINE V without_stand_in(V x, V stand_in) {
  return select(x == stand_in || abs(x - (stand_in + V(7))) == V(8), V(-kInfinity), x);
}

/// Input `k` as it is screened.
template <class F, class V>
RLGUARD_INLINE V screened(int k, V x, V stand_in) {
  return k == F::kBehaviorInput ? without_stand_in(x, stand_in) : x;
}

/// 0 where every input is in its domain and NaN elsewhere, for one multiply-add an input.
template <class F, class V, class Inputs>
RLGUARD_INLINE V fault_probe(const Inputs& in, V stand_in) {
  V probe(0);
  repeat<F::kInputs>([&](int k) {
    if (F::domain(k) == Domain::kUnchecked) return;
    const V x = screened<F, V>(k, in[k], stand_in);
    probe = probe + (F::domain(k) == Domain::kFinite ? x * V(0)
                                                     : only(!in_domain(F::domain(k), x), V(kNan)));
  });
  return probe;
}

/// A formula's state and the driver's counts, for part of a row, a row or many. All 0 when empty.
template <class V, class S>
struct Record {
  Counts<V> counts;
  S state;
  RLGUARD_FIELDS(counts, state);
};
template <class F, class V>
using RowRecord = Record<V, StateOf<F, V>>;
template <class F, class V>
using PoolRecord = Record<V, TotalOf<F, V>>;

template <class V, class S>
RLGUARD_INLINE S zeroed() {
  return from_fields<S>([](int) { return V(0); });
}

template <class V, class S>
RLGUARD_INLINE Record<V, S> merge(const Record<V, S>& a, const Record<V, S>& b) {
  const Counts<V>& x = a.counts;
  const Counts<V>& y = b.counts;
  return {{x.kept + y.kept, x.used + y.used, x.clamped + y.clamped, x.saturated + y.saturated},
          merge_unless_empty(a.state, x.used, b.state, y.used)};
}

template <class F, class T, class W>
RLGUARD_INLINE PlanOf<F, W> prepare_row(const typename F::Params& params,
                                        const Array<W, F::kRowInputs>& in) {
  if constexpr (kPrepares<F>) {
    return F::template prepare<T>(params, in);
  } else {
    return zeroed<W, PlanOf<F, W>>();
  }
}

/// The counts of a whole row once the policy has had its say. `flawed`: it holds a bad value.
template <class W>
RLGUARD_INLINE Counts<W> admit(Policy policy, const Counts<W>& counts, MaskOf<W> flawed) {
  if (policy != Policy::kSkipRow) return counts;
  return {counts.kept, only(!flawed, counts.used), only(!flawed, counts.clamped),
          only(!flawed, counts.saturated)};
}

/// What the outputs hold at a bad position.
template <class F>
RLGUARD_INLINE double bad_fill(Policy policy) {
  return policy == Policy::kPropagate ? kNan : F::kSkipped;
}

/// What an admitted row adds to the pool.
template <class F, class T, class W>
RLGUARD_INLINE PoolRecord<F, W> pool_row(const typename F::Params& params,
                                         const RowRecord<F, W>& row) {
  if constexpr (IsTotalReduction<F>) {
    Counts<W> counts = row.counts;
    const TotalOf<F, W> total = F::template pool<T>(params, row.state, counts);
    return {counts, total};
  } else {
    return row;
  }
}

template <class W, class S>
RLGUARD_INLINE S zero_if_unused(const S& state, W used) {
  return map_fields<S, W>(state, [&](const W& lane) { return only(used > W(0), lane); });
}

/// What a late map adds to all that it writes: NaN if a bad value propagates, else 0.
template <class W>
RLGUARD_INLINE W poison_of(Policy policy, MaskOf<W> flawed) {
  return policy == Policy::kPropagate ? only(flawed, W(kNan)) : W(0);
}

template <class F, class T, class W>
RLGUARD_INLINE PlanOf<F, W> plan_pooled_row(const typename F::Params& params,
                                            const RowRecord<F, W>& row) {
  return F::template plan_row<T>(params, zero_if_unused(row.state, row.counts.used),
                                 row.counts.used);
}

template <class F, class W>
RLGUARD_INLINE Array<W, F::kSavedPlanFields> saved_plan(const PlanOf<F, W>& plan, W poison) {
  const auto fields = to_array<W>(plan);
  return from_fields<Array<W, F::kSavedPlanFields>>([&](int k) { return fields[k] + poison; });
}

template <class F, class W>
struct RowResult {
  Row<F, W> row;
  PlanOf<F, W> plan;
  W poison;
};

/// Finishes an admitted row, or the pool.
template <class F, class T, class W>
RLGUARD_INLINE RowResult<F, W> conclude(const typename F::Params& params, Policy policy,
                                        const PoolRecord<F, W>& record, MaskOf<W> flawed,
                                        const Array<W, F::kRowInputs>& in) {
  RowResult<F, W> result{zeroed<W, Row<F, W>>(), zeroed<W, PlanOf<F, W>>(), W(0)};
  Row<F, W>& row = result.row;
  row.in = in;
  row.used = record.counts.used;
  row.poison = poison_of<W>(policy, flawed);
  if constexpr (!IsMap<F>) {
    const auto state = zero_if_unused(record.state, row.used);
    if constexpr (std::is_empty_v<PlanOf<F, W>> || kPlansRows<F>) {
      F::template finish<T>(params, state, row);
    } else {
      result.plan = F::template finish<T>(params, state, row);
    }
    if (policy == Policy::kPropagate) {
      const W poison = row.poison + only(row.fault.kind > W(0), W(kNan));
      repeat<F::kRowOutputs>([&](int k) { row.out[k] = row.out[k] + poison; });
      if (kPoisonsRows<F>) result.poison = poison;
    } else if (policy == Policy::kGuard) {
      repeat<F::kRowOutputs>([&](int k) {
        if (F::needs_values(params, k))
          row.out[k] = select(flawed && row.used == W(0), W(kNan), row.out[k]);
      });
      if constexpr (!IsLogitReduction<F> && F::kRowInputs > 0 && F::kRowOutputs > 0) {
        // A loss with a bad denominator.
        row.out[0] = select(row.fault.kind > W(0), W(kNan), row.out[0]);
      }
    }
  } else {
    result.plan = prepare_row<F, T>(params, in);
  }
  return result;
}

/// What the health says of a finished row.
template <class F, class W>
RLGUARD_INLINE Counts<W> reported(const Counts<W>& counts, const Row<F, W>& row) {
  if constexpr (IsLogitReduction<F>) {
    const MaskOf<W> kept = counts.kept > W(0);
    return {one_if<W>(kept), one_if<W>(kept && row.fault.kind == W(0)), W(0), row.saturated};
  } else {
    return {counts.kept, counts.used, counts.clamped, counts.saturated + row.saturated};
  }
}

}  // namespace rlguard::math
