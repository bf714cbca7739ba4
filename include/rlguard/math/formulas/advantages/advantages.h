// GAE, discounted returns, V-trace and Retrace: backward recursions along a row.
#pragma once

#include "rlguard/math/shapes.h"

namespace rlguard::math {

/// The most steps by which one pass can look ahead.
inline constexpr int kMostStepsInPass = 16;

struct TraceParams {
  double gamma, lam;
  double largest;  ///< Of the result's dtype.
  bool off_policy = false;
  bool has_next_values = false;
  double rho_bar = 1, c_bar = 1, rho_pg_bar = 1, clamp = 0;
  bool retrace = false;  ///< The values are those of the actions taken.
  int steps = 0;         ///< How far to look ahead; 0 is to the end.
  /// For more steps than one pass takes, the outputs are the ordinary and the huge part of the
  /// advantage. The next pass gets them in place of the two log-probs.
  bool gives_parts = false;
};

/// Row input: the bootstrap, which is also the last input, only to be screened. Outputs: the
/// advantage and the return.
struct AdvantageScan : Scan {
  static constexpr int kCarries = 1 + kMostStepsInPass;
  static constexpr int kOutputs = 2;
  static constexpr int kRowInputs = 1;

  using Params = TraceParams;

 protected:
  /// One that is not finite has made every step bad that would use it.
  template <class W>
  RLGUARD_INLINE static W usable(W bootstrap) {
    return only(is_finite(bootstrap), bootstrap);
  }

  /// Writes `results(at)`, saturated.
  template <class Run, class Results, class V = typename Run::Lanes>
  RLGUARD_INLINE static void put(const Params& params, Run& run, Results results) {
    const V largest(params.largest);
    V squares(0);
    run.each([&](auto& at) RLGUARD_ALWAYS {
      const Array<V, 2> x = results(at);
      at.add(squares, x[0] * x[0] + x[1] * x[1]);
      at.put(0, x[0]);
      at.put(1, x[1]);
    });
    if (!may_reach(squares, params.largest)) return;
    run.each_rarely([&](auto& at) {
      const Array<V, 2> x = results(at);
      at.saturated(abs(x[0]) > largest || abs(x[1]) > largest);
      // Not `within` alone, which may lose a propagated NaN.
      repeat<2>(
          [&](int k) { at.put(k, select(abs(x[k]) > largest, within(x[k], largest), x[k])); });
    });
  }
};

/// For float32 data in float64, where nothing can overflow and one pass is enough.
template <class Base>
struct Widened : Base, Speculative {
  static constexpr bool kWidens = true;

  template <class V>
  using Plan = Array<V, 1>;

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const TraceParams& /*params*/, const Array<W, 1>& in) {
    return {Base::usable(in[0])};
  }

  template <class T, class F, class W>
  RLGUARD_INLINE static Plan<W> finish(const TraceParams& params, const Nothing<W>& /*state*/,
                                       Row<F, W>& row) {
    return prepare<T>(params, row.in);
  }
};

/// For rows of one episode. A return is G = reward + gamma H at the next step, where
/// H = (1 - lam) value + lam G. That takes one recurrence, where the TD errors take two.
struct WidenedGae : Widened<AdvantageScan> {
  enum Slot : uint8_t { kReward, kValue, kBootstrap, kLater };
  static constexpr int kInputs = 3;
  static constexpr int kTemps = 1;

  RLGUARD_INLINE static constexpr int fetching_pass(const Params& /*params*/, int k) {
    return k == kBootstrap ? kNoPass : 1;
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& bootstrap, Run& run) {
    const V gamma(params.gamma), lam(params.lam), rest(1 - params.lam);
    const auto step = [&](auto& at) RLGUARD_ALWAYS {
      return Affine<V>{rest * at[kValue] + lam * at[kReward], lam * gamma};
    };
    if (params.steps == 0) run.recur(kLater, bootstrap[0], step);
    for (int taken = 0; taken < params.steps; ++taken) {
      run.look_ahead(kLater, bootstrap[0], [&](auto& at) RLGUARD_ALWAYS {
        return taken == 0 ? V(at[kValue]) : step(at)(at[kLater]);
      });
    }
    put(params, run, [&](auto& at) RLGUARD_ALWAYS -> Array<V, 2> {
      const V target = at[kReward] + gamma * at[kLater];
      // Both products are exact. The sum rounds off the recurrence's own error, up to 2^-41 of the
      // value, so that a perfect critic's advantage is 0.
      return {(target + at[kValue] * V(4096)) - at[kValue] * V(4097), target};
    });
  }
};

/// With episodes or ratios.
struct Trace : AdvantageScan {
  enum Slot : uint8_t {
    kReward,
    kValue,
    kLogP,
    kLogQ,
    kDone,
    kTerminated,
    kNext,
    kBootstrap,
    kLaterValue,
    kError = kLaterValue,  ///< It takes that one's place.
    kLaterDelta,
    kRatio,
  };
  static constexpr int kInputs = 8;
  static constexpr int kTemps = 3;
  static constexpr int kBehaviorInput = kLogQ;

  RLGUARD_INLINE static constexpr int fetching_pass(const Params& /*params*/, int k) {
    if (k == kBootstrap) return kNoPass;
    // Only the ratios add passes beyond the third.
    if (k == kLogP) return 3;
    if (k == kLogQ) return 4;
    return 1 + k % 2;
  }

 protected:
  template <class At, class V = LanesOf<At>>
  RLGUARD_INLINE static void count_clamped(const Params& params, At& at) {
    at.clamped(abs(at[kLogP] - at[kLogQ]) > V(params.clamp));
  }

  /// The recursion over the `part` of each reward and value.
  template <class V, class Part>
  struct Recursion {
    const Params& params;
    Part part;

    /// An earlier pass may have left advantages in input `earlier`.
    template <class Run>
    RLGUARD_INLINE void solve(Run& run, V bootstrap, int earlier) const {
      if (!params.has_next_values) {
        run.look_ahead(kLaterValue, part(bootstrap),
                       [&](auto& at) RLGUARD_ALWAYS { return part(at[kValue]); });
      }
      store_errors_and_ratios(run);
      const auto step = [&](auto& at) RLGUARD_ALWAYS { return step_at(at); };
      if (params.steps == 0) return run.recur(kLaterDelta, V(0), step);
      for (int taken = 0; taken < params.steps; ++taken) {
        run.look_ahead(kLaterDelta, V(0), [&](auto& at) RLGUARD_ALWAYS {
          return taken == 0 ? V(at[earlier]) : step(at)(at[kLaterDelta]);
        });
      }
    }

    /// The advantage and the return, once it is solved.
    template <class At>
    RLGUARD_INLINE Array<V, 2> results(At& at) const {
      const V delta = step_at(at)(at[kLaterDelta]), value = part(at[kValue]);
      const V lead = at[kError] + continues(at) * at[kLaterDelta];
      if (params.retrace) return {lead, lead + value};
      if (params.off_policy)
        return {min(V(at[kRatio]), V(params.rho_pg_bar)) * lead, delta + value};
      return {delta, delta + value};
    }

   private:
    template <class Run>
    RLGUARD_INLINE void store_errors_and_ratios(Run& run) const {
      run.each([&](auto& at) RLGUARD_ALWAYS {
        const V later = params.has_next_values ? part(at[kNext]) : V(at[kLaterValue]);
        // A product, so that a propagated NaN crosses the end of an episode as the recursion's
        // does.
        const V next = later * one_if<V>(at[kTerminated] == V(0));
        at.store_temp(kError, part(at[kReward]) + V(params.gamma) * next - part(at[kValue]));
      });
      if (!params.off_policy) return;
      run.each([&](auto& at) RLGUARD_ALWAYS {
        at.store_temp(kRatio, exp_normal(within(at[kLogP] - at[kLogQ], V(params.clamp))));
      });
    }

    /// gamma, or 0 at the end of an episode.
    template <class At>
    RLGUARD_INLINE V continues(At& at) const {
      return only(at[kDone] == V(0) && at[kTerminated] == V(0), V(params.gamma));
    }

    template <class At>
    RLGUARD_INLINE Affine<V> step_at(At& at) const {
      const V lam(params.lam);
      if (!params.off_policy) return {at[kError], continues(at) * lam};
      const V cut = lam * min(V(at[kRatio]), V(params.c_bar));
      // Retrace cuts by the next step's ratio, so the recursion carries each error times its own.
      const V rho = params.retrace ? cut : min(V(at[kRatio]), V(params.rho_bar));
      return {rho * at[kError], continues(at) * cut};
    }
  };
};

struct WidenedTrace : Widened<Trace> {
  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& bootstrap, Run& run) {
    if (params.off_policy) run.each([&](auto& at) RLGUARD_ALWAYS { count_clamped(params, at); });
    const auto whole = [](V x) RLGUARD_ALWAYS { return x; };
    const Recursion<V, decltype(whole)> recursion{params, whole};
    recursion.solve(run, bootstrap[0], kLogP);
    put(params, run, [&](auto& at) RLGUARD_ALWAYS { return recursion.results(at); });
  }
};

template <class V>
struct Peak {
  V value;
  RLGUARD_FIELDS(value);
};

template <class V>
RLGUARD_INLINE Peak<V> merge(const Peak<V>& a, const Peak<V>& b) {
  return {max(a.value, b.value)};
}

/// For any data. The results are linear in the rewards and values. So huge ones, whose partial sums
/// could overflow, go through a recursion of their own in a smaller unit, and the two are added.
struct SplitTrace : Trace {
  static constexpr int kHuge = kInputs + Trace::kTemps;
  static constexpr int kTemps = Trace::kTemps + 2;
  static constexpr int kCarries = 2 * Trace::kCarries;

  template <class V>
  using State = Peak<V>;
  template <class V>
  struct Plan {
    V peak, bootstrap;
    RLGUARD_FIELDS(peak, bootstrap);
  };

  template <class Run, class V>
  RLGUARD_INLINE static Peak<V> reduce(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    Peak<V> peak{V(0)};
    run.each([&](auto& at) {
      at.raise(peak.value, max(max(abs(at[kReward]), abs(at[kValue])), abs(at[kNext])));
      if (params.off_policy) count_clamped(params, at);
    });
    return peak;
  }

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& /*params*/, const Peak<W>& peak,
                                       Row<SplitTrace, W>& row) {
    const W bootstrap = usable(row.in[0]);
    return {max(peak.value, abs(bootstrap)), bootstrap};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& plan, Run& run) {
    constexpr double kUnit = 0x1p-62;
    const V threshold(kLargest<typename Run::Real> * kUnit);
    const bool splits = any(plan.peak > threshold);
    if (splits) {
      const auto part = [&](V x) RLGUARD_ALWAYS { return only(abs(x) > threshold, x * V(kUnit)); };
      const Recursion<V, decltype(part)> huge{params, part};
      huge.solve(run, plan.bootstrap, kLogQ);
      run.each([&](auto& at) RLGUARD_ALWAYS {
        const Array<V, 2> x = huge.results(at);
        at.store_temp(kHuge, x[0] * V(params.gives_parts ? 1 : 1 / kUnit));
        at.store_temp(kHuge + 1, x[1] * V(1 / kUnit));
      });
    }
    const auto part = [&](V x) RLGUARD_ALWAYS { return only(abs(x) <= threshold, x); };
    const Recursion<V, decltype(part)> ordinary{params, part};
    ordinary.solve(run, plan.bootstrap, kLogP);
    put(params, run, [&](auto& at) RLGUARD_ALWAYS -> Array<V, 2> {
      const Array<V, 2> x = ordinary.results(at);
      if (params.gives_parts) return {x[0], splits ? V(at[kHuge]) : V(0)};
      return splits ? Array<V, 2>{x[0] + at[kHuge], x[1] + at[kHuge + 1]} : x;
    });
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using advantages = math::FormulaList<math::WidenedGae, math::WidenedTrace, math::SplitTrace>;
}
