// GAE, discounted returns and V-trace: one backward recursion.
#pragma once

#include "math/formula.h"

namespace rlguard::math {

struct TraceParams {
  double gamma, lam;
  double largest;  ///< Of the result's dtype.
  bool off_policy = false;
  bool has_next_values = false;
  double rho_bar = 1, c_bar = 1, rho_pg_bar = 1, clamp = 0;
};

template <class V>
struct TraceState {
  V peak, bootstrap;
  RLGUARD_FIELDS(peak, bootstrap);
};

template <class V>
RLGUARD_INLINE TraceState<V> merge(const TraceState<V>& a, const TraceState<V>& b) {
  return {max(a.peak, b.peak), a.bootstrap};
}

/// Inputs: rewards, values, bootstrap; and if kGeneral, done, terminated, next_values, log_probs
/// and behavior_log_probs. Outputs: the advantage and the return.
template <bool kGeneral>
struct Trace : Formula {
  enum Slot : uint8_t { kReward, kValue, kBootstrap, kDone, kTerminated, kNext, kLogP, kLogQ };

  static constexpr int kInputs = kGeneral ? 8 : 3;
  static constexpr int kStashes = 2;
  static constexpr int kOutputs = 2;
  static constexpr bool kRecurs = true;

  static constexpr bool kPoisonsRows = false;
  using Params = TraceParams;

  template <class V>
  using State = TraceState<V>;
  template <class V>
  struct Plan {
    V unit, size, bootstrap;
    RLGUARD_FIELDS(unit, size, bootstrap);
  };

  template <class At>
  RLGUARD_INLINE static auto log_ratio(At& at) {
    return at[kLogP] - at[kLogQ];
  }

  template <class Run, class V>
  RLGUARD_INLINE static State<V> scan(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    State<V> state{V(0), V(-kInfinity)};
    run.each([&](auto& at) {
      V size = max(abs(at[kReward]), abs(at[kValue]));
      if constexpr (kGeneral) {
        size = max(size, abs(at[kNext]));
        if (params.off_policy) at.clamped(abs(log_ratio(at)) > V(params.clamp));
      }
      at.raise(state.peak, size);
      at.raise(state.bootstrap, at[kBootstrap]);
    });
    return state;
  }

  /// A row of huge values is worked in a smaller unit, so that no partial sum overflows.
  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& /*params*/, const State<W>& state,
                                       Row<Trace, W>& /*row*/) {
    const MaskOf<W> huge = max(state.peak, abs(state.bootstrap)) > W(kLargest<T> * 0x1p-62);
    const W unit = select(huge, W(0x1p-62), W(1));
    return {unit, unit_for(unit), state.bootstrap * unit};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& plan, Run& run) {
    constexpr int kLaterValue = kInputs;
    constexpr int kLaterDelta = kInputs + 1;
    const V gamma(params.gamma), largest(params.largest), zero(0);

    struct Step {
      V error;      ///< r + gamma V' - V.
      V continues;  ///< gamma, or 0 at the end of an episode.
      V rho, c, rho_pg;
    };
    const auto step = [&](auto& at) {
      V later = at[kLaterValue];
      Step s{zero, gamma, V(1), V(1), V(1)};
      if constexpr (kGeneral) {
        if (params.has_next_values) later = at[kNext] * plan.unit + later * zero;
        // A product, so that a propagated NaN crosses the end of an episode as the recursion's
        // does.
        later = later * one_if<V>(at[kTerminated] == zero);
        s.continues = only(at[kDone] == zero && at[kTerminated] == zero, gamma);
        if (params.off_policy) {
          const V ratio = exp_normal(within(log_ratio(at), V(params.clamp)));
          s.rho = min(ratio, V(params.rho_bar));
          s.c = min(ratio, V(params.c_bar));
          s.rho_pg = min(ratio, V(params.rho_pg_bar));
        }
      }
      s.error = at[kReward] * plan.unit + gamma * later - at[kValue] * plan.unit;
      return s;
    };
    const auto recursion = [&](const Step& s) {
      return Affine<V>{s.rho * s.error, s.continues * V(params.lam) * s.c};
    };

    run.recur(kLaterValue, plan.bootstrap,
              [&](auto& at) { return Affine<V>{at[kValue] * plan.unit, zero}; });
    run.recur(kLaterDelta, zero, [&](auto& at) { return recursion(step(at)); });
    run.each([&](auto& at) {
      const Step s = step(at);
      const V delta = recursion(s)(at[kLaterDelta]);
      const V advantage =
          params.off_policy ? s.rho_pg * (s.error + s.continues * at[kLaterDelta]) : delta;
      const V results[] = {advantage * plan.size, (delta + at[kValue] * plan.unit) * plan.size};
      at.saturated(abs(results[0]) > largest || abs(results[1]) > largest);
      // Not `within`, which may lose a propagated NaN.
      repeat<2>([&](int k) {
        at.put(k, select(abs(results[k]) > largest, within(results[k], largest), results[k]));
      });
    });
  }
};

}  // namespace rlguard::math
