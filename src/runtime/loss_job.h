// The reduction, the denominator and the saved results that all losses share.
#pragma once

#include "rlguard/math/token_loss.h"
#include "runtime/call.h"
#include "runtime/composite.h"

namespace rlguard::ops {

struct LossCall : Call {
  std::optional<std::string_view> reduction;
  Setting denominator;
};

inline constexpr math::Reduction kTokenMean{math::Reduction::kTokens, false, false};
inline constexpr math::Reduction kSeqMeanTokenMean{math::Reduction::kRows, true, false};

/// Runs a loss forward or backward, as the call asks.
class LossJob {
 public:
  /// `usual` applies if the call names no reduction.
  LossJob(const LossCall& call, c10::ArrayRef<Input> inputs, math::Reduction usual = kTokenMean);

  template <class Loss, class Gradient>
  Tensors by(const decltype(Loss::Params::objective)& objective) {
    const typename Loss::Params params{objective, reduction_};
    return run(kernels::kernels_of<Loss>, kernels::kernels_of<Gradient>, &params, Loss::kTerms - 1,
               Loss::kSavedPlanFields);
  }

  template <class Objective>
  Tensors by_token(const typename Objective::Params& params) {
    return by<math::TokenLoss<Objective>, math::TokenLossGradient<Objective>>(params);
  }

  Tensors run(const kernels::KernelTable& loss, const kernels::KernelTable& gradient,
              const void* params, int metrics, int row_factors);

  const math::Reduction& reduction() const { return reduction_; }

  const Job& job() const { return job_; }
  /// In a backward pass: the share of each token's loss in the result.
  at::Tensor token_weights(const Composite& batch) const;

  /// Gives the loss one more input, which `select()` makes in the forward pass, and which is saved.
  LossJob& with_selection(c10::function_ref<at::Tensor()> select);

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
  enum Saved : uint8_t { kHealth, kDivisor, kRowCounts, kRowFactors };

  Input read_denominator();
  bool needs_row_counts() const;
  Tensors forward(const kernels::KernelTable& loss, const void* params, int metrics,
                  int row_factors);
  void add_incoming_gradient(int row_factors);
  at::Tensor room_for_gradient() const;
  Tensors gradients_of(const at::Tensor& first) const;

  const LossCall& call_;
  math::Reduction reduction_;
  Job job_;
  bool of_difference_ = false;
  at::Tensor selection_;
};

/// For a gradient that reads the first `count` inputs only to see which positions were bad: if the
/// forward pass's `health` says that none was, they are not read.
void skip_screening(Job& job, const at::Tensor& health, int count);

}  // namespace rlguard::ops
