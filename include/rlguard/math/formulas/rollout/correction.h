// Importance weights, rejection and the veto. One formula pools the metrics and the mean weight.
// It writes the weights and the mask too, unless they depend on a row or the batch; then another
// does.
#pragma once

#include "rlguard/math/formulas/rollout/metrics.h"

namespace rlguard::math {

struct CorrectionParams : DriftParams {
  enum Scope : uint8_t { kToken, kSum, kMean, kMax, kScopes };
  static constexpr int kStatistics = 3;  ///< k1, k2, k3.
  struct Interval {
    double low, high;
  };

  bool sequence_level;
  bool banded;  ///< Outside `kept` a weight is 0; otherwise it is cut to `kept`.
  bool rejects_tokens, rejects_rows, has_k3_rule;
  Interval kept;
  Interval limits;  ///< For the metrics.
  Interval rules[kScopes][kStatistics];

  RLGUARD_INLINE bool judges_rows() const {
    return sequence_level || rejects_rows || log_veto > -kInfinity;
  }

  template <class V>
  RLGUARD_INLINE static MaskOf<V> outside(const Interval& interval, V x) {
    return x < V(interval.low) || x > V(interval.high);
  }

  template <class V>
  RLGUARD_INLINE V weight(V raw) const {
    return banded ? only(!outside(kept, raw), raw) : math::clamp(raw, V(kept.low), V(kept.high));
  }

  template <class V>
  RLGUARD_INLINE MaskOf<V> breaks(Scope scope, const Array<V, kStatistics>& k) const {
    return outside(rules[scope][0], k[0]) || outside(rules[scope][1], k[1]) ||
           outside(rules[scope][2], k[2]);
  }

  template <class V, class At>
  RLGUARD_INLINE V log_ratio(At& at) const {
    return within(at[0] - at[1], V(clamp));
  }

  template <class T, class V>
  RLGUARD_INLINE Array<V, kStatistics> statistics(V y) const {
    return {-y, V(0.5) * y * y, has_k3_rule ? Exponential<T, V>(y).remainder() : V(0)};
  }

  template <class T, class V>
  RLGUARD_INLINE MaskOf<V> rejects_token(V y) const {
    const Array<V, kStatistics> k = statistics<T>(y);
    // k2 and k3 have no lower bound.
    const MaskOf<V> rejects = outside(rules[kToken][0], k[0]) || k[1] > V(rules[kToken][1].high);
    return has_k3_rule ? rejects || k[2] > V(rules[kToken][2].high) : rejects;
  }
};

/// What decides a row's fate.
template <class V>
struct RowEvidence {
  BigSum<V> log_ratio;
  Array<V, 3> sums, peaks;   ///< Of k1, k2 and k3.
  V rejected, catastrophic;  ///< Counts of tokens.
  RLGUARD_FIELDS(log_ratio, sums, peaks, rejected, catastrophic);

  RLGUARD_INLINE V raw_weight(const CorrectionParams& params) const {
    return exp(within(value_of(log_ratio), V(params.clamp)));
  }

  RLGUARD_INLINE MaskOf<V> is_rejected(const CorrectionParams& params, V used) const {
    const Array<V, 3> means{sums[0] / used, sums[1] / used, sums[2] / used};
    return params.breaks(CorrectionParams::kSum, sums) ||
           params.breaks(CorrectionParams::kMean, means) ||
           params.breaks(CorrectionParams::kMax, peaks);
  }
};

template <class V>
RLGUARD_INLINE RowEvidence<V> merge(const RowEvidence<V>& a, const RowEvidence<V>& b) {
  return {merge(a.log_ratio, b.log_ratio),
          from_fields<Array<V, 3>>([&](int k) { return a.sums[k] + b.sums[k]; }),
          from_fields<Array<V, 3>>([&](int k) { return max(a.peaks[k], b.peaks[k]); }),
          a.rejected + b.rejected, a.catastrophic + b.catastrophic};
}

template <class Run, class V = typename Run::Lanes>
RLGUARD_INLINE RowEvidence<V> scan_evidence(const CorrectionParams& params, Run& run) {
  auto row = from_fields<RowEvidence<V>>([](int) { return V(0); });
  V sum(0);
  run.each([&](auto& at) {
    at.add(sum, at[0] - at[1]);
    at.add(row.catastrophic, one_if<V>(at[0] - at[1] < V(params.log_veto)));
  });
  row.log_ratio = difference_sum(run, sum);
  if (!params.rejects_rows) return row;
  run.each([&](auto& at) {
    const Array<V, 3> k = params.statistics<typename Run::Real>(params.log_ratio<V>(at));
    repeat<3>([&](int i) {
      at.add(row.sums[i], k[i]);
      at.raise(row.peaks[i], k[i]);
    });
  });
  return row;
}

/// Writes the weight, which is `factor` times the token's own if it has one, and `trains` for a
/// token that is not rejected.
template <class Run, class V>
RLGUARD_INLINE void put_weights(const CorrectionParams& params, V factor, V trains, Run& run) {
  run.each([&](auto& at) {
    const V y = params.log_ratio<V>(at);
    at.put(0, params.sequence_level ? factor : params.weight(exp_normal(y)) * factor);
    at.put(1, params.rejects_tokens ? unless(params.rejects_token<typename Run::Real>(y), trains)
                                    : trains);
  });
}

/// Of weights, and of the raw weights behind them.
template <class V>
struct WeightStats {
  Moments<V> moments;
  V raw_sum, above, below;
  RLGUARD_FIELDS(moments, raw_sum, above, below);

  /// Of `count` equal weights; `above` and `below` count them as one.
  RLGUARD_INLINE static WeightStats of(const CorrectionParams& params, V count, V weight, V raw) {
    return {moments_of(count, weight, V(0)), raw * count, one_if<V>(raw > V(params.limits.high)),
            one_if<V>(raw < V(params.limits.low))};
  }
};

template <class V>
RLGUARD_INLINE WeightStats<V> merge(const WeightStats<V>& a, const WeightStats<V>& b) {
  return {merge(a.moments, b.moments), a.raw_sum + b.raw_sum, a.above + b.above, a.below + b.below};
}

template <class V>
struct RowWeights {
  RowEvidence<V> evidence;
  WeightStats<V> tokens;
  RLGUARD_FIELDS(evidence, tokens);
};

template <class V>
RLGUARD_INLINE RowWeights<V> merge(const RowWeights<V>& a, const RowWeights<V>& b) {
  return {merge(a.evidence, b.evidence), merge(a.tokens, b.tokens)};
}

template <class V>
struct BatchWeights {
  enum Count : uint8_t {
    kOutOfBand,
    kRejectedTokens,
    kRejectedRows,
    kVetoedRows,
    kCatastrophic,
    kCounts
  };

  WeightStats<V> tokens, rows;
  V highest, lowest;
  Array<V, kCounts> counts;
  RLGUARD_FIELDS(tokens, rows, highest, lowest, counts);
};

template <class V>
RLGUARD_INLINE BatchWeights<V> merge(const BatchWeights<V>& a, const BatchWeights<V>& b) {
  return {merge(a.tokens, b.tokens), merge(a.rows, b.rows), max(a.highest, b.highest),
          min(a.lowest, b.lowest),
          from_fields<decltype(a.counts)>([&](int k) { return a.counts[k] + b.counts[k]; })};
}

/// Inputs: log_probs, rollout_log_probs. Row outputs: the metrics, as their declaration lists
/// them. The first is the divisor of the weights. Outputs, if wanted: those of CorrectionWeights.
struct CorrectionMetrics : TotalReduction {
  static constexpr int kInputs = 2;
  static constexpr int kBehaviorInput = 1;
  static constexpr int kTemps = 1;
  static constexpr int kOutputs = 2;
  static constexpr int kRowOutputs = 20;
  using Params = CorrectionParams;

  template <class V>
  using State = RowWeights<V>;
  template <class V>
  using Total = BatchWeights<V>;

  RLGUARD_INLINE static constexpr int fetching_pass(const Params& params, int k) {
    if (params.sequence_level) return 0;
    const int of_weights = params.rejects_tokens ? 2 : 1;
    return k == kInputs ? of_weights + 1 : of_weights;
  }

  template <class Run, class V>
  RLGUARD_INLINE static State<V> reduce(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    State<V> row{scan_evidence(params, run), from_fields<WeightStats<V>>([](int) { return V(0); })};
    if (params.rejects_tokens) {
      run.each([&](auto& at) {
        const V y = params.log_ratio<V>(at);
        at.add(row.evidence.rejected, one_if<V>(params.rejects_token<typename Run::Real>(y)));
      });
    }
    if (params.sequence_level) return row;
    run.each([&](auto& at) {
      const V raw = exp_normal(params.log_ratio<V>(at));
      at.clamped(abs(at[0] - at[1]) > V(params.clamp));
      at.store_temp(kInputs, params.weight(raw));
      at.add(row.tokens.raw_sum, raw);
      at.add(row.tokens.above, one_if<V>(raw > V(params.limits.high)));
      at.add(row.tokens.below, one_if<V>(raw < V(params.limits.low)));
    });
    row.tokens.moments = reduce_moments(run, kInputs);
    return row;
  }

  template <class T, class W>
  RLGUARD_INLINE static Total<W> pool(const Params& params, const State<W>& row,
                                      Counts<W>& counts) {
    const RowEvidence<W>& evidence = row.evidence;
    WeightStats<W> tokens = row.tokens;
    W raw = tokens.raw_sum / counts.used;
    W highest = tokens.moments.high;
    W lowest = tokens.moments.low;
    W out_of_band = tokens.above + tokens.below;
    if (params.sequence_level) {
      highest = lowest = raw = evidence.raw_weight(params);
      tokens = WeightStats<W>::of(params, counts.used, params.weight(raw), raw);
      out_of_band = (tokens.above + tokens.below) * counts.used;
      counts.clamped = only(abs(value_of(evidence.log_ratio)) > W(params.clamp), counts.used);
    }
    const W rejected =
        select(evidence.is_rejected(params, counts.used), counts.used, evidence.rejected);
    return {tokens,
            WeightStats<W>::of(params, W(1), mean_of(tokens.moments), raw),
            highest,
            lowest,
            {out_of_band, rejected, one_if<W>(rejected > W(0)),
             one_if<W>(evidence.catastrophic > W(0)), evidence.catastrophic}};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    put_weights(params, V(1), V(1), run);
  }

  RLGUARD_INLINE static constexpr bool needs_values(const Params& /*params*/, int /*k*/) {
    return true;
  }

  template <class T, class W>
  RLGUARD_INLINE static void finish(const Params& params, const Total<W>& total,
                                    Row<CorrectionMetrics, W>& row) {
    const Moments<W>& tokens = total.tokens.moments;
    const Moments<W>& rows = total.rows.moments;
    const Moments<W>& level = params.sequence_level ? rows : tokens;
    const W mean = mean_of(level);
    const W square = (tokens.centre + tokens.offset) * (tokens.centre + tokens.offset);
    const auto share = [&](int k, const Moments<W>& of) {
      return divide_or_zero(total.counts[k], of.count);
    };
    row.out = {only(row.used > W(0), select(mean > W(1e-8), mean, W(1))),
               mean_of(tokens),
               deviation_of(tokens, 0),
               total.highest,
               total.lowest,
               divide_or_zero(square, square + scaled_variance(tokens, 0)),
               divide_or_zero(total.tokens.above, level.count),
               divide_or_zero(total.tokens.below, level.count),
               mean_of(rows),
               deviation_of(rows, 1),
               rows.high,
               rows.low,
               only(row.used > W(0), max(rows.high - W(1), W(1) - rows.low)),
               divide_or_zero(total.rows.above, rows.count),
               divide_or_zero(total.rows.below, rows.count),
               share(Total<W>::kOutOfBand, tokens),
               share(Total<W>::kRejectedTokens, tokens),
               share(Total<W>::kRejectedRows, rows),
               share(Total<W>::kVetoedRows, rows),
               share(Total<W>::kCatastrophic, tokens)};
  }
};

/// Row input: the divisor of the weights. Outputs: the weight, and 1 for a token to train on.
struct CorrectionWeights : RowReduction, Speculative {
  static constexpr int kInputs = 2;
  static constexpr int kBehaviorInput = 1;
  static constexpr int kOutputs = 2;
  static constexpr int kRowInputs = 1;
  using Params = CorrectionParams;

  template <class V>
  using State = RowEvidence<V>;
  template <class V>
  struct Plan {
    V factor, trains;
    RLGUARD_FIELDS(factor, trains);
  };

  /// For a row that is kept, with weights for its tokens.
  template <class T, class W>
  RLGUARD_INLINE static Plan<W> prepare(const Params& /*params*/, const Array<W, 1>& divisor) {
    return {W(1) / divisor[0], W(1)};
  }

  template <class Run, class V>
  RLGUARD_INLINE static State<V> reduce(const Params& params, const Plan<V>& /*plan*/, Run& run) {
    return params.judges_rows() ? scan_evidence(params, run)
                                : from_fields<State<V>>([](int) { return V(0); });
  }

  template <class T, class W>
  RLGUARD_INLINE static Plan<W> finish(const Params& params, const State<W>& evidence,
                                       Row<CorrectionWeights, W>& row) {
    const W weight =
        params.sequence_level ? params.weight(evidence.raw_weight(params)) + row.poison : W(1);
    const W trains =
        one_if<W>(!evidence.is_rejected(params, row.used) && evidence.catastrophic == W(0));
    row.remap = params.sequence_level ? W(1) : only(row.used > W(0), W(1) - trains);
    return {weight / row.in[0], trains};
  }

  template <class Run, class V>
  RLGUARD_INLINE static void map(const Params& params, const Plan<V>& plan, Run& run) {
    put_weights(params, plan.factor, plan.trains, run);
  }
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using correction = math::FormulaList<math::CorrectionMetrics, math::CorrectionWeights>;
}
