// Sampling. A formula judges each row and plans its draw; a kernel of each back end's own then
// draws.
//
// A draw keeps the tokens at or above a floor. Each filter raises the floor to the highest logit at
// which what is kept still weighs enough: k tokens for top-k, and the share p of the weight that
// the other filters left for top-p. So ties stay or go together. The token is the first, by index,
// at which the running weight reaches a uniform share of the whole.
#pragma once

#include "rlguard/math/formulas/temperature.h"

namespace rlguard::math {

template <class V>
struct Draw {
  V temperature;  ///< 0 in a greedy row, and NaN in a bad one.
  V token;        ///< Of such a row.
  V high;
  V top_k;  ///< 0 for none.
  V top_p, min_p;
  RLGUARD_FIELDS(temperature, token, high, top_k, top_p, min_p);

  RLGUARD_INLINE MaskOf<V> is_random() const { return temperature > V(0); }

  /// `total` is the weight of all that was kept.
  RLGUARD_INLINE V log_prob(V logit, V total) const {
    return tempered_gap(logit, high, temperature) - log(max(total, V(1)));
  }
};
inline constexpr int kDrawFields = 6;

/// A draw's last input is a uniform integer below this.
inline constexpr int64_t kRandomRange = int64_t{1} << 53;

struct SampleParams {
  double largest;  ///< Of the logits' dtype.
  double vocabulary;
  double fallback_token;
};

/// Weights that no filter but min-p has touched. The highest is 1.
template <class T, class V>
class DrawWeights {
 public:
  RLGUARD_INLINE DrawWeights(const SampleParams& params, const Draw<V>& draw)
      : weigher_(Weigher<V>::template of<T>(draw.high, draw.temperature, V(-params.largest))),
        min_p_(draw.min_p) {}

  RLGUARD_INLINE V operator()(V logit) const {
    const V weight = weigher_.weight(logit);
    return only(weight >= min_p_, weight);
  }

 private:
  Weigher<V> weigher_;
  V min_p_;
};

/// Row inputs: temperature, top_k, top_p, min_p. Row outputs: the fields of a Draw.
struct PlanDraws : LogitReduction {
  static constexpr int kInputs = 1;
  static constexpr int kRowInputs = 4;
  static constexpr int kRowOutputs = kDrawFields;
  using Params = SampleParams;

  RLGUARD_INLINE static constexpr int fetching_pass(const Params& /*params*/, int /*k*/) {
    return 0;
  }

  template <class V>
  using State = LogitRange<V>;
  template <class V>
  using Plan = Array<V, 1>;

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& /*params*/, const Array<W, 4>& in) {
    return {one_if<W>(is_greedy<T>(in[0]))};
  }

  template <class Run, class V>
  RLGUARD_INLINE static LogitRange<V> reduce(const Params& params, const Plan<V>& greedy,
                                             Run& run) {
    return scan_range(run, V(-params.largest), greedy[0] > V(0));
  }

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& params, const LogitRange<W>& range,
                                       Row<PlanDraws, W>& row) {
    const W temperature = row.in[0], top_k = row.in[1], top_p = row.in[2], min_p = row.in[3];
    const MaskOf<W> bad = epilogue(
        row, first_fault<W>(range.flaw, row_fault(range.high <= W(-params.largest), range.high, 0),
                            row_fault(!is_finite(temperature), temperature, 1),
                            row_fault(top_k < W(-1), top_k, 2),
                            row_fault(!(top_p > W(0) && top_p <= W(1)), top_p, 3),
                            row_fault(!(min_p >= W(0) && min_p <= W(1)), min_p, 4)));
    const MaskOf<W> greedy = is_greedy<T>(temperature);
    const Draw<W> draw{select(bad, W(kNan), only(!greedy, divisor_for<T>(temperature))),
                       select(bad, W(params.fallback_token), only(greedy, range.peak.position())),
                       range.high,
                       only(top_k > W(0) && top_k < W(params.vocabulary), top_k),
                       max(top_p, W(kSmallestNormal<T>)),
                       min_p};
    row.out = to_array<W>(draw);
    return prepare<T>(params, row.in);
  }
};

/// Row inputs: the fields of a Draw, and its floor. Output: 1 at each token that a random draw
/// kept.
struct KeptTokens : OverLogits<Map> {
  static constexpr int kInputs = 1;
  static constexpr int kOutputs = 1;
  static constexpr int kRowInputs = kDrawFields + 1;
  using Params = SampleParams;

  template <class V>
  struct Plan {
    Draw<V> draw;
    V floor;
    RLGUARD_FIELDS(draw, floor);
  };

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& /*params*/, const Array<W, kRowInputs>& in) {
    return from_fields<Plan<W>>([&](int k) { return in[k]; });
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& plan, Run& run) {
    const DrawWeights<typename Run::Real, V> weight_of(params, plan.draw);
    run.each([&](auto& at) {
      at.put(0,
             one_if<V>(plan.draw.is_random() && !(at[0] < plan.floor) && weight_of(at[0]) > V(0)));
    });
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using sample = math::FormulaList<math::PlanDraws, math::KeptTokens>;
}
