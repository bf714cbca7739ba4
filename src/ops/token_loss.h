// The reduction, the denominator and the saved results that all losses share.
#pragma once

#include "ops/operator.h"

namespace rlguard::ops {

inline constexpr const char* kLossOptions =
    "str? reduction=None, float? denominator=None, Tensor? denominator_tensor=None";
inline constexpr const char* kLossResult =
    "(Tensor value, Tensor valid, Tensor metrics, Tensor health, Tensor divisor, Tensor "
    "row_counts)";
inline constexpr int kLossSaved = 2;

class LossJob {
 public:
  /// `usual` applies if the call names no reduction.
  LossJob(const Call& call, c10::ArrayRef<Input> inputs, math::Reduction usual);

  template <class Objective>
  Tensors forward(const typename Objective::Params& params) {
    Tensors results = add_results(Objective::kTerms - 1);
    results[3] = run<math::TokenLoss<Objective>>(job_, {params, reduction_});
    return results;
  }

  template <class Objective>
  Tensors backward(const typename Objective::Params& params) {
    add_incoming_gradient();
    return run_gradient<math::TokenLossGradient<Objective>>(
        job_, {params, reduction_}, {call_.gradient_for(0, job_.inputs[0])});
  }

 private:
  Input read_denominator();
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
