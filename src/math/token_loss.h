// Any loss that is a sum of terms per token, with every reduction, in one pass each way.
//
// An Objective has kInputs, kTerms (the loss, then its metrics) and Params, and `on<T, V>(params)`
// binds it to a lane type. That gives, for a position `at`:
//
//   terms(at)            the plain terms, which may overflow
//   is_clamped(at)       whether its log-ratio was clamped
//   shrunk_terms(at)     the terms times kShrink, never NaN; needed only after an overflow
//   gradient(at, scale)  scale times the loss's derivative in input 0
#pragma once

#include "math/big_sum.h"
#include "math/formula.h"

namespace rlguard::math {

struct Reduction {
  enum Divisor : uint8_t { kOne, kTokens, kRows, kGiven };
  Divisor divisor;
  bool row_means;  ///< Each row's sum is first divided by its own count.
  bool per_token;  ///< No reduction.
};

template <class Objective>
struct LossParams {
  typename Objective::Params objective;
  Reduction reduction;
};

template <class V, int N>
struct LossTotal {
  Array<BigSum<V>, N> sums;
  V rows;
  RLGUARD_FIELDS(sums, rows);
};

template <class V, int N>
RLGUARD_INLINE LossTotal<V, N> merge(const LossTotal<V, N>& a, const LossTotal<V, N>& b) {
  return {merge(a.sums, b.sums), a.rows + b.rows};
}

/// A token's loss, which is infinite only if it truly does not fit.
template <class V, class Objective, class At>
RLGUARD_INLINE V token_value(const Objective& objective, At& at) {
  const V plain = objective.terms(at)[0];
  if (!any(at.used() && !is_finite(plain))) return plain;
  return select(is_finite(plain), plain, objective.shrunk_terms(at)[0] * V(1 / kShrink));
}

/// Output, only without a reduction: the loss per token. Row input: the given denominator.
/// Row outputs: the loss; what it was divided by, or 0 if it has no gradient; the metrics.
template <class Objective>
struct TokenLoss : Formula {
  static constexpr int kTerms = Objective::kTerms;
  static constexpr int kInputs = Objective::kInputs;
  static constexpr int kOutputs = 1;
  static constexpr int kRowInputs = 1;
  static constexpr int kRowOutputs = 1 + kTerms;
  static constexpr bool kMapsEarly = true;
  using Params = LossParams<Objective>;

  template <class V>
  using State = Array<BigSum<V>, kTerms>;
  template <class V>
  using Total = LossTotal<V, kTerms>;

  template <class Run, class V>
  RLGUARD_INLINE static State<V> scan(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    const auto objective = Objective::template on<typename Run::Real, V>(params.objective);
    auto plain = from_fields<Array<V, kTerms>>([](int) { return V(0); });
    run.each([&](auto& at) {
      const Array<V, kTerms> terms = objective.terms(at);
      at.clamped(objective.is_clamped(at));
      repeat<kTerms>([&](int k) { at.add(plain[k], terms[k]); });
    });
    return big_sums(run, plain, [&](auto& at) { return objective.shrunk_terms(at); });
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    const auto objective = Objective::template on<typename Run::Real, V>(params.objective);
    const V largest(kLargest<typename Run::Real>);
    run.each([&](auto& at) {
      const V value = token_value<V>(objective, at);
      at.saturated(abs(value) > largest);
      at.put(0, within(value, largest));
    });
  }

  template <class T, class W>
  RLGUARD_INLINE static Total<W> pool(const Params& params, State<W> sums, W used) {
    if (params.reduction.row_means) sums[0] = {sums[0].plain / used, sums[0].shrunk / used};
    return {sums, W(1)};
  }

  template <class T, class W>
  RLGUARD_INLINE static void finish(const Params& params, const Total<W>& total,
                                    Row<TokenLoss, W>& row) {
    W divisor(1);
    if (params.reduction.divisor == Reduction::kTokens) divisor = row.used;
    if (params.reduction.divisor == Reduction::kRows) divisor = total.rows;
    if (params.reduction.divisor == Reduction::kGiven) {
      const MaskOf<W> good = is_finite(row.in[0]) && row.in[0] >= W(0);
      row.fault.kind = only(!good, fault_of(row.in[0]));
      row.fault.argument = W(kInputs);
      divisor = only(good, row.in[0]);
    }
    if (!params.reduction.per_token) {
      row.out[0] = saturate<T>(quotient(total.sums[0], divisor), row.saturated);
    }
    row.out[1] = only(row.saturated == W(0), divisor);
    repeat<kTerms - 1>([&](int k) {
      row.out[k + 2] = saturate<T>(quotient(total.sums[k + 1], row.used), row.saturated);
    });
  }
};

/// Last input: the incoming gradient per token, or 1. Row inputs: the incoming gradient of a
/// reduced loss, or 1; the divisor that TokenLoss gave, or 1; the row's used tokens, or 1.
template <class Objective>
struct TokenLossGradient : Formula {
  static constexpr int kInputs = Objective::kInputs + 1;
  static constexpr int kOutputs = 1;
  static constexpr int kRowInputs = 3;
  static constexpr bool kMapsEarly = true;
  using Params = LossParams<Objective>;

  static constexpr Domain domain(int k) {
    return k < Objective::kInputs ? Domain::kFinite : Domain::kUnchecked;
  }

  template <class V>
  struct Plan {
    V scale, live;
    RLGUARD_FIELDS(scale, live);
  };

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& params, const Array<W, 3>& in) {
    const W divisor = params.reduction.row_means ? in[1] * in[2] : in[1];
    return {in[0] / divisor, one_if<W>(!(in[1] == W(0)) && in[2] > W(0))};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& plan, Run& run) {
    const auto objective = Objective::template on<typename Run::Real, V>(params.objective);
    const MaskOf<V> live = plan.live > V(0);
    if (!params.reduction.per_token) {
      run.each([&](auto& at) { at.put(0, only(live, objective.gradient(at, plan.scale))); });
      return;
    }
    run.each([&](auto& at) {
      const V scale = at[kInputs - 1] * one_if<V>(is_finite(token_value<V>(objective, at)));
      at.put(0, only(live, objective.gradient(at, scale)));
    });
  }
};

}  // namespace rlguard::math
