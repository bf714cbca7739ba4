// The shapes that a formula can have, and the steps that each must define.
#pragma once

#include <concepts>

#include "rlguard/math/formula.h"

namespace rlguard::math {

/// A result for each position, from that position alone.
///
///   prepare(params, row inputs) -> Plan  if there is a Plan
///   map(params, plan, run)
struct Map : Formula {};

/// Results for each row, and then perhaps for each position.
///
///   prepare(params, row inputs) -> Plan  if `reduce` needs one
///   reduce(params, plan, run) -> State   if there is a State
///   finish(params, state, row) -> Plan   fills in the row's results
///   map(params, plan, run)               if there are outputs
struct RowReduction : Formula {};

/// Results for the whole batch, in which rows count as rows.
///
///   reduce(params, plan, run) -> State
///   pool(params, state, counts) -> Total   what a row adds; it needs a `merge(a, b)`
///   finish(params, total, row)
///   plan_row(params, state, used) -> Plan  if `map` needs its row's State
///   map(params, plan, run)                 if there are outputs
struct TotalReduction : Formula {};

/// A RowReduction whose `map` runs a recurrence backward along the row.
///
/// `run.recur(k, last, step)` solves x = step(at)(x at the next used position), from `last` beyond
/// the row's end, and stores each position's next x as temporary k. `step` gives an Affine.
/// `run.look_ahead(k, last, value)` does that for x = value(at), which may read temporary k.
/// Every run of a row makes the same calls of the two, at most kCarries. Errors build up along a
/// row, so the CPU and CUDA use float64.
struct Scan : RowReduction {};

struct ReadsLogits {};

/// A shape whose inputs are rows of logits. No driver screens them, since -inf is no fault.
template <class Shape>
struct OverLogits : Shape, ReadsLogits {
  RLGUARD_INLINE static constexpr Domain domain(int /*input*/) { return Domain::kUnchecked; }
};

/// A RowReduction that finds its own bad values, and whose rows the health counts as one position
/// each. Its `each_rarely` may add up no more than one value.
struct LogitReduction : OverLogits<RowReduction> {
  static constexpr bool kAddsInBlocks = true;

  template <class Params>
  RLGUARD_INLINE static constexpr int fetching_pass(const Params& /*params*/, int /*k*/) {
    return 1;
  }
};

/// Makes a row's reduction map in its first pass, on the plan from `prepare`. The map is repeated
/// for the rows in which `finish` sets `remap`.
struct Speculative {};

template <class F>
concept IsMap = std::derived_from<F, Map>;
template <class F>
concept IsRowReduction = std::derived_from<F, RowReduction>;
template <class F>
concept IsTotalReduction = std::derived_from<F, TotalReduction>;
template <class F>
concept IsScan = std::derived_from<F, Scan>;
template <class F>
concept IsLogitReduction = std::derived_from<F, LogitReduction>;
template <class F>
concept IsSpeculative = std::derived_from<F, Speculative>;

template <class F, class V>
using StateOf = typename F::template State<V>;
template <class F, class V>
using PlanOf = typename F::template Plan<V>;

template <class F, class V>
struct TotalType {
  using Type = StateOf<F, V>;
};
template <IsTotalReduction F, class V>
struct TotalType<F, V> {
  using Type = typename F::template Total<V>;
};
template <class F, class V>
using TotalOf = typename TotalType<F, V>::Type;

/// Stands for a driver's run in the checks below.
struct AnyRun {
  using Real = float;
  using Lanes = float;
};

template <class F>
inline constexpr bool kReduces = !std::is_empty_v<StateOf<F, float>>;
template <class F>
inline constexpr bool kPrepares =
    requires(typename F::Params params, Array<double, F::kRowInputs> in) {
      F::template prepare<float>(params, in);
    };
template <class F>
inline constexpr bool kPlansRows = requires(typename F::Params params, StateOf<F, double> state) {
  F::template plan_row<float>(params, state, 0.0);
};
template <class F>
inline constexpr bool kHasMap = requires(typename F::Params params, PlanOf<F, float> plan,
                                         AnyRun run) { F::map(params, plan, run); };
template <class F>
inline constexpr bool kHasReduce = requires(typename F::Params params, PlanOf<F, float> plan,
                                            AnyRun run) { F::reduce(params, plan, run); };
template <class F>
inline constexpr bool kHasFinish =
    requires(typename F::Params params, TotalOf<F, double> state, Row<F, double> row) {
      F::template finish<float>(params, state, row);
    };

/// Whether `map` goes beside `reduce`.
template <class F>
inline constexpr bool kSinglePass =
    IsMap<F> || IsSpeculative<F> || (IsTotalReduction<F> && !kPlansRows<F>);

/// Whether "propagate" makes all that a second pass writes in a flawed row NaN. A recurrence
/// carries a NaN itself, and a speculative map of positions does not depend on the others.
template <class F>
inline constexpr bool kPoisonsRows = !IsScan<F> && (!IsSpeculative<F> || IsLogitReduction<F>);

template <class F>
struct CheckShape {
  static_assert(IsMap<F> || IsRowReduction<F> || IsTotalReduction<F>,
                "a formula derives from Map, RowReduction, TotalReduction or Scan");
  static_assert(F::kOutputs == 0 || kHasMap<F>,
                "a formula with outputs needs map(params, plan, run)");
  static_assert(!IsMap<F> || !kReduces<F>, "a Map has no State; derive from RowReduction");
  static_assert(!kReduces<F> || kHasReduce<F>,
                "a formula with a State needs reduce(params, plan, run)");
  static_assert(IsMap<F> || kHasFinish<F>, "a reduction needs finish(params, state, row)");
  static_assert(!kSinglePass<F> || std::is_empty_v<PlanOf<F, float>> || kPrepares<F>,
                "a map in the first pass gets its Plan from prepare(params, row inputs)");
};

/// Each file of formulas ends by listing them, as `rlguard::formulas::<the file's name>`. That is
/// all that the build needs to make their kernels for every back end.
template <class... F>
struct FormulaList : CheckShape<F>... {
  template <class Use>
  static bool each(Use use) {
    (use(std::type_identity<F>()), ...);
    return true;
  }
};

template <class... Lists>
struct Joined {
  template <class Use>
  static bool each(Use use) {
    return (Lists::each(use) && ...);
  }
};

}  // namespace rlguard::math
