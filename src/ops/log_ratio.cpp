#include "generated/log_ratio.h"
#include "rlguard/math/formulas/log_ratio.h"
#include "runtime/composite.h"
#include "runtime/packing.h"

namespace rlguard::ops {
namespace {

Job log_ratio_job(const MaskedLogRatioCall& call) {
  return packed(call, {.guard = call.guard(),
                       .float64 = has_float64({call.log_p, call.log_q}),
                       .by_position = true,
                       .mask = call.mask(call.log_p),
                       .inputs = {call.log_p, call.log_q}});
}

}  // namespace

Tensors forward(const MaskedLogRatioCall& call) {
  const Job job = log_ratio_job(call);
  return run_guarded<math::LogRatio>(job, {call.clamp}, compute_dtype(job));
}

Tensors backward(const MaskedLogRatioCall& call) {
  Job job = log_ratio_job(call);
  job.inputs.push_back(call.gradient(0));
  return run_gradient<math::LogRatioGradient>(
      job, {call.clamp}, {call.gradient_for(0, call.log_p), call.gradient_for(1, call.log_q)});
}

Tensors differentiable_backward(const MaskedLogRatioCall& call, UnitGradients unit_gradients) {
  Tensors gradients = unit_gradients();
  for (at::Tensor& each : gradients) each = scaled_gradient(each, call.gradient(0).tensor);
  return gradients;
}

}  // namespace rlguard::ops
