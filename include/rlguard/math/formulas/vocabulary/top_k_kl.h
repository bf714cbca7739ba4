// The part of KL(teacher || student) that the teacher's listed tokens make up.
#pragma once

#include "rlguard/math/formulas/vocabulary/divergences.h"
#include "rlguard/math/guard.h"

namespace rlguard::math {

template <class V>
struct ListedTerms {
  V half_kl, mass;
  BadValue<V> flaw;
  RLGUARD_FIELDS(half_kl, mass, flaw);
};

template <class V>
RLGUARD_INLINE ListedTerms<V> merge(const ListedTerms<V>& a, const ListedTerms<V>& b) {
  return {a.half_kl + b.half_kl, a.mass + b.mass, earlier_flaw(a.flaw, b.flaw)};
}

/// A row holds the listed tokens. Inputs: the teacher's log-prob, the token, the student's logit.
/// Row inputs: the student's Normalizers. Row outputs: the divergence; the teacher's mass, or 0 if
/// the divergence saturated; 1, or 0 if so.
struct TopKKl : LogitReduction {
  static constexpr int kInputs = 3;
  static constexpr int kRowInputs = 2;
  static constexpr int kRowOutputs = 3;

  struct Params {
    double largest_logit;  ///< Of the student's dtype.
    double vocabulary;
  };
  template <class V>
  using State = ListedTerms<V>;
  template <class V>
  using Plan = Array<V, 2>;  ///< Halves of `high` and of the log of `sum`.

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& /*params*/, const Array<W, 2>& in) {
    return {W(0.5) * in[0], W(0.5) * log(max(in[1], W(1)))};
  }

  template <class Run, class V>
  RLGUARD_INLINE static State<V> reduce(const Params& params, const Plan<V>& halves, Run& run) {
    State<V> state{V(0), V(0), no_flaw<V>()};
    const auto is_wild = [&](auto& at) { return at[1] < V(-1) || at[1] >= V(params.vocabulary); };
    const auto is_bad = [&](auto& at) {
      return is_wild(at) || (at[1] >= V(0) && !(at[0] < V(kInfinity)));
    };
    V half_kl(0), mass(0), bad(0);
    run.each_in_blocks(
        [&](auto& at) {
          const V log_p = min(V(at[0]), V(0)), p = only(at[1] >= V(0), exp(log_p));
          const V half_log_q = select(at[2] > V(-params.largest_logit),
                                      (at[2] * V(0.5) - halves[0]) - halves[1], V(-kInfinity));
          at.add(half_kl, only(p > V(0), p * (log_p * V(0.5) - half_log_q)));
          at.add(mass, p);
          at.raise(bad, one_if<V>(is_bad(at)));
        },
        [&] {
          state.half_kl = state.half_kl + half_kl;
          state.mass = state.mass + mass;
          half_kl = mass = V(0);
        });
    if (any(bad > V(0))) {
      BadValue<V>& flaw = state.flaw;
      flaw.place = find_first(run, is_bad);
      run.each_rarely([&](auto& at) {
        const MaskOf<V> here = at.place() == flaw.place;
        at.add(flaw.kind, only(here, select(is_wild(at), V(kOutOfDomain), fault_of(V(at[0])))));
        at.add(flaw.argument, one_if<V>(here && is_wild(at)));
      });
    }
    return state;
  }

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& params, const State<W>& terms,
                                       Row<TopKKl, W>& row) {
    const MaskOf<W> bad = epilogue(row, terms.flaw);
    const W value = saturate<T>(unless(bad, W(2) * terms.half_kl), row.saturated);
    const W mark = only(bad || is_nan(row.in[0]), W(kNan));
    const W live = one_if<W>(row.used > W(0) && row.saturated == W(0)) + mark;
    row.out = {value + mark, terms.mass * live, live};
    return prepare<T>(params, row.in);
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using top_k_kl = math::FormulaList<math::Normalizers<1>, math::TopKKl>;
}
