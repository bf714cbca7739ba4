// GAE, discounted returns, V-trace and Retrace: one backward recursion.
#pragma once

#include "rlguard/math/shapes.h"

namespace rlguard::math {

struct TraceParams {
  double gamma, lam;
  double largest;  ///< Of the result's dtype.
  bool off_policy = false;
  bool has_next_values = false;
  double rho_bar = 1, c_bar = 1, rho_pg_bar = 1, clamp = 0;
  bool retrace = false;  ///< The values are those of the actions taken.
  /// In place of the two log-probs come the ordinary and the huge part of the advantage over one
  /// step fewer, which this pass extends...
  bool extends = false;
  bool gives_parts = false;  ///< ... and if it is not the last, such parts are its outputs.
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

/// Inputs: rewards and values; if kGeneral, log_probs, behavior_log_probs, done, terminated and
/// next_values; the bootstrap. Outputs: the advantage and the return.
template <bool kGeneral>
struct Trace : Scan {
  static constexpr int kInputs = kGeneral ? 8 : 3;
  enum Slot : uint8_t {
    kReward,
    kValue,
    kLogP,
    kLogQ,
    kDone,
    kTerminated,
    kNext,
    kBootstrap = kInputs - 1
  };

  static constexpr int kTemps = 4;
  static constexpr int kOutputs = 2;
  static constexpr int kBehaviorInput = kGeneral ? kLogQ : -1;

  using Params = TraceParams;

  template <class V>
  using State = TraceState<V>;
  template <class V>
  struct Plan {
    V peak, bootstrap;
    RLGUARD_FIELDS(peak, bootstrap);
  };

  template <class At>
  RLGUARD_INLINE static auto log_ratio(At& at) {
    return at[kLogP] - at[kLogQ];
  }

  template <class Run, class V>
  RLGUARD_INLINE static State<V> reduce(const Params& params, const Plan<V>& /*plan*/, Run& run) {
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

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& /*params*/, const State<W>& state,
                                       Row<Trace, W>& /*row*/) {
    return {max(state.peak, abs(state.bootstrap)), state.bootstrap};
  }

  /// The results are linear in the rewards and values. So huge ones, whose partial sums could
  /// overflow, go through a recursion of their own in a smaller unit, and the two are added.
  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& plan, Run& run) {
    constexpr double kUnit = 0x1p-62;
    constexpr int kHuge = kInputs + 2;
    const V threshold(kLargest<typename Run::Real> * kUnit);
    const MaskOf<V> has_huge = plan.peak > threshold;
    const V largest(params.largest);
    const auto put = [&](auto& at, V advantage, V target) RLGUARD_ALWAYS {
      at.saturated(abs(advantage) > largest || abs(target) > largest);
      // Not `within` alone, which may lose a propagated NaN.
      at.put(0, select(abs(advantage) > largest, within(advantage, largest), advantage));
      at.put(1, select(abs(target) > largest, within(target, largest), target));
    };
    const bool splits = any(has_huge);
    if (splits) {
      solve<kHuge>(
          params, plan, run,
          [&](V x) RLGUARD_ALWAYS { return only(abs(x) > threshold, x * V(kUnit)); },
          [&](auto& at, V advantage, V target) RLGUARD_ALWAYS {
            at.store_temp(kHuge, advantage * V(params.gives_parts ? 1 : 1 / kUnit));
            at.store_temp(kHuge + 1, target * V(1 / kUnit));
          });
    }
    solve<kInputs>(
        params, plan, run,
        [&](V x) RLGUARD_ALWAYS { return splits ? only(abs(x) <= threshold, x) : x; },
        [&](auto& at, V advantage, V target) RLGUARD_ALWAYS {
          if (kGeneral && params.gives_parts) return put(at, advantage, splits ? at[kHuge] : V(0));
          put(at, splits ? advantage + at[kHuge] : advantage,
              splits ? target + at[kHuge + 1] : target);
        });
  }

 private:
  /// Calls `use(at, advantage, return)` for the `part` of each reward and value. It takes two
  /// temporaries.
  template <int kLaterValue, class Run, class V, class Part, class Use>
  RLGUARD_INLINE static void solve(const Params& params, const Plan<V>& plan, Run& run, Part part,
                                   Use use) {
    constexpr int kLaterDelta = kLaterValue + 1;
    const V gamma(params.gamma), zero(0);

    struct Step {
      V error;      ///< r + gamma V' - V.
      V continues;  ///< gamma, or 0 at the end of an episode.
      V rho, c, rho_pg;
    };
    const auto step = [&](auto& at) RLGUARD_ALWAYS {
      V later = at[kLaterValue];
      Step s{zero, gamma, V(1), V(1), V(1)};
      if constexpr (kGeneral) {
        // Products, so that a propagated NaN crosses the end of an episode as the recursion's does.
        if (params.has_next_values) later = part(at[kNext]) + later * zero;
        later = later * one_if<V>(at[kTerminated] == zero);
        s.continues = only(at[kDone] == zero && at[kTerminated] == zero, gamma);
        if (params.off_policy) {
          const V ratio = exp_normal(within(log_ratio(at), V(params.clamp)));
          s.rho = min(ratio, V(params.rho_bar));
          s.c = min(ratio, V(params.c_bar));
          s.rho_pg = min(ratio, V(params.rho_pg_bar));
          // Retrace cuts by the next step's ratio, so the recursion carries each error times its
          // own.
          if (params.retrace) {
            s.rho = V(params.lam) * s.c;
            s.rho_pg = V(1);
          }
        }
      }
      s.error = part(at[kReward]) + gamma * later - part(at[kValue]);
      return s;
    };
    const auto recursion = [&](const Step& s) RLGUARD_ALWAYS {
      return Affine<V>{s.rho * s.error, s.continues * V(params.lam) * s.c};
    };

    run.recur(kLaterValue, part(plan.bootstrap),
              [&](auto& at) RLGUARD_ALWAYS { return Affine<V>{part(at[kValue]), zero}; });
    run.recur(kLaterDelta, zero, [&](auto& at) RLGUARD_ALWAYS {
      if constexpr (kGeneral) {
        if (params.extends) return Affine<V>{at[kLaterValue == kInputs ? kLogP : kLogQ], zero};
      }
      return recursion(step(at));
    });
    run.each([&](auto& at) RLGUARD_ALWAYS {
      const Step s = step(at);
      const V delta = recursion(s)(at[kLaterDelta]);
      const V advantage =
          params.off_policy ? s.rho_pg * (s.error + s.continues * at[kLaterDelta]) : delta;
      use(at, advantage, (kGeneral && params.retrace ? advantage : delta) + part(at[kValue]));
    });
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using advantages = math::FormulaList<math::Trace<false>, math::Trace<true>>;
}
