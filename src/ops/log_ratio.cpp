#include "ops/operator.h"

namespace rlguard::ops {
namespace {

Job log_ratio_job(const Call& call) {
  const Input log_p = call.tensor("log_p", Kinds::kFloating);
  const Input log_q = call.tensor_like("log_q", Kinds::kFloating, log_p);
  return packed(call, {.guard = call.guard(),
                       .float64 = has_float64({log_p, log_q}),
                       .by_position = true,
                       .mask = call.mask(log_p),
                       .inputs = {log_p, log_q}});
}

Tensors log_ratio_forward(const Call& call) {
  const Job job = log_ratio_job(call);
  return run_guarded<math::LogRatio>(job, {call.bound("clamp", kPositive)}, compute_dtype(job));
}

Tensors log_ratio_backward(const Call& call) {
  Job job = log_ratio_job(call);
  job.inputs.push_back(call.gradient(0));
  return run_gradient<math::LogRatioGradient>(
      job, {call.bound("clamp", kPositive)},
      {call.gradient_for(0, job.inputs[0]), call.gradient_for(1, job.inputs[1])});
}

}  // namespace

Operators log_ratio_operators() {
  return {{"masked_log_ratio",
           "Tensor log_p, Tensor log_q, Tensor? mask=None, *, float? clamp=20.0, "
           "str on_nonfinite='guard'" +
               offsets_argument(),
           kGuardedResult,
           log_ratio_forward,
           {.kernel = log_ratio_backward, .inputs = 2}}};
}

}  // namespace rlguard::ops
