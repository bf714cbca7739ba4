// The reduction, the denominator and the saved results that all losses share.
#pragma once

#include "ops/operator.h"

namespace rlguard::ops {

/// Runs a loss forward or backward, as the call asks.
class LossJob {
 public:
  /// `usual` applies if the call names no reduction.
  LossJob(const Call& call, c10::ArrayRef<Input> inputs, math::Reduction usual);

  template <class Objective>
  Tensors by_token(const typename Objective::Params& params) {
    if (call_.is_backward()) {
      add_incoming_gradient();
      return run_gradient<math::TokenLossGradient<Objective>>(
          job_, {params, reduction_}, {call_.gradient_for(0, job_.inputs[0])});
    }
    Tensors results = add_results(Objective::kTerms - 1);
    results[kHealth] = run<math::TokenLoss<Objective>>(job_, {params, reduction_});
    return results;
  }

  template <class Objective>
  Tensors by_sequence(const typename Objective::Params& params) {
    using Terms = math::SequenceTerms<Objective>;
    if (call_.is_backward()) {
      add_incoming_gradient();
      job_.by_position = false;
      return run_gradient<Terms>(job_, {{params, reduction_}, true},
                                 {call_.gradient_for(0, job_.inputs[0])});
    }
    Tensors results = add_results(Objective::kTerms - 1);
    job_.by_position = false;
    const Job terms = split_off_terms();
    results[kHealth] = run<math::SequenceLoss<Objective>>(job_, {params, reduction_});
    if (reduction_.per_token) {
      const at::Tensor health = run<Terms>(terms, {{params, reduction_}, false});
      results[kHealth][kernels::kSaturated].add_(health[kernels::kSaturated]);
    }
    return results;
  }

 private:
  static constexpr int kHealth = 3;  ///< Among the results.

  Input read_denominator();
  /// Moves the per-token outputs to a job of their own, which is not pooled.
  Job split_off_terms();
  bool needs_row_counts() const;
  Tensors add_results(int metrics);
  void add_incoming_gradient();

  const Call& call_;
  math::Reduction reduction_;
  Job job_;
};

inline constexpr math::Reduction kTokenMean{math::Reduction::kTokens, false, false};
inline constexpr math::Reduction kSeqMeanTokenMean{math::Reduction::kRows, true, false};

}  // namespace rlguard::ops
