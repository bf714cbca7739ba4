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
    return run_loss<math::TokenLoss<Objective>, math::TokenLossGradient<Objective>>(params);
  }

  template <class Objective>
  Tensors by_sequence(const typename Objective::Params& params) {
    return run_loss<math::SequenceLoss<Objective>, math::SequenceLossGradient<Objective>>(params);
  }

  bool reduces() const { return !reduction_.per_token; }

  /// Says that the gradient reads the first `count` inputs only to see which positions were bad.
  LossJob& only_screens(int count);

  /// Says that the loss is a function of input 0 minus input 1, so that both get a gradient.
  LossJob& of_difference() {
    of_difference_ = true;
    return *this;
  }

  /// Says that input 1 is input 0 again, and no sampler's report.
  void on_policy() { job_.has_stand_ins = false; }

 private:
  enum Result : uint8_t { kValue, kValid, kMetrics, kHealth, kDivisor, kRowCounts, kRowFactors };

  template <class Loss, class Gradient>
  Tensors run_loss(const decltype(Loss::Params::objective)& objective) {
    if (call_.is_backward()) {
      add_incoming_gradient(Loss::kSavedPlanFields);
      return gradients_of(
          run_gradient<Gradient>(job_, {objective, reduction_}, {room_for_gradient()})[0]);
    }
    Tensors results = add_results(Loss::kTerms - 1, Loss::kSavedPlanFields);
    results[kHealth] = run<Loss>(job_, {objective, reduction_});
    return results;
  }

  at::Tensor saved(Result result) const { return call_.saved(result - kHealth); }
  Input read_denominator();
  bool needs_row_counts() const;
  Tensors add_results(int metrics, int row_factors);
  void add_incoming_gradient(int row_factors);
  at::Tensor room_for_gradient() const;
  Tensors gradients_of(const at::Tensor& first) const;

  const Call& call_;
  math::Reduction reduction_;
  Job job_;
  bool of_difference_ = false;
};

inline constexpr math::Reduction kTokenMean{math::Reduction::kTokens, false, false};
inline constexpr math::Reduction kSeqMeanTokenMean{math::Reduction::kRows, true, false};

}  // namespace rlguard::ops
