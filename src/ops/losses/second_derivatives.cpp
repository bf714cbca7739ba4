// The token losses' gradients as functions that autograd can differentiate. The kernel gives each
// slope, with its clips and its reduction; these add how it changes with the first input. What an
// algorithm holds constant, such as CISPO's ratio, stays so.
#include <ATen/ops/log_sigmoid.h>
#include <ATen/ops/where.h>

#include "ops/losses/losses.h"

namespace rlguard::ops {
namespace {

/// The log of SAPO's slope in the log-ratio, but for a constant.
at::Tensor log_gate_slope(const PolicyLossCall& call, const at::Tensor& log_ratio,
                          const at::Tensor& advantages) {
  const at::Tensor tau =
      at::where(advantages.gt(0), call.tau_pos, log_ratio.new_full({}, call.tau_neg));
  const at::Tensor z = tau.mul(log_ratio.expm1());
  return log_ratio.add(at::log_sigmoid(z)).add(at::log_sigmoid(z.neg()));
}

math::Domain with_weights_of_one_sign(int k) {
  return k == 3 ? math::Domain::kNonNegative : math::Domain::kFinite;
}

}  // namespace

Tensors differentiable_backward(const PolicyLossCall& call, UnitGradients unit_gradients) {
  using enum PolicyLossCall::Kind;
  const PolicyLossCall::Kind kind = call.kind.value;
  const LossJob job = policy_job(call);
  const Composite batch(
      job.job(), kind == kGmpo || kind == kVespo ? with_weights_of_one_sign : math::Formula::domain,
      1);
  const at::Tensor x = batch.input(0), change = change_in(x);
  const at::Tensor advantages = batch.input(2).detach(), weights = batch.input(3).detach();
  const at::Tensor log_ratio = x.sub(batch.input(1).detach());
  const double limit = std::min(call.clamp, math::kNormalExponent<float>);
  const at::Tensor unit = unit_gradients()[0];

  at::Tensor slope = unit;
  if (kind == kPpo || kind == kClipCov) slope = unit.mul(change.exp());
  if (kind == kGspo) slope = unit.mul(batch.row_means(change).exp());
  if (kind == kGmpo) slope = unit.mul(batch.row_means(change.mul(unit.ne(0))).exp());
  if (kind == kSapo) {
    slope =
        unit.mul(change_in(log_gate_slope(call, log_ratio.clamp(-limit, limit), advantages)).exp());
  }
  if (kind == kDro) slope = unit.add(job.token_weights(batch).mul(weights).mul(change), call.beta);
  if (kind == kKlCov) {
    const at::Tensor growth = change_in(log_ratio.clamp(-limit, limit).exp());
    slope = unit.sub(job.token_weights(batch).mul(weights).mul(advantages).mul(growth));
  }
  return {slope.mul(batch.read(call.gradient(0)))};
}

Tensors differentiable_backward(const KlEstimateCall& call, UnitGradients unit_gradients) {
  const math::Kl::Params params = kl_params(call);
  const LossJob job(call, {call.log_probs, call.ref_log_probs});
  const Composite batch(job.job());
  const at::Tensor x = batch.input(0).sub(batch.input(1));
  const Tensors units = unit_gradients();

  at::Tensor slope = units[0].defined() ? units[0] : units[1].neg();
  const bool is_k3 = params.kind == math::Kl::kK3 && !params.straight_through;
  if (is_k3 || params.kind == math::Kl::kK2 || params.straight_through) {
    // A cap or a clamp has acted wherever the slope is 0 and the log-ratio is not.
    const at::Tensor passes = slope.ne(0).logical_or(x.eq(0));
    const at::Tensor free = at::where(passes, x, 0);
    slope =
        slope.add(job.token_weights(batch).mul(change_in(is_k3 ? free.neg().exp().neg() : free)));
  }
  const at::Tensor gradient = slope.mul(batch.read(call.gradient(0)));
  return {gradient, gradient.neg()};
}

Tensors differentiable_backward(const ValueLossCall& call, UnitGradients unit_gradients) {
  const LossJob job(call, {call.values, call.old_values, call.returns});
  const Composite batch(job.job());
  const at::Tensor values = batch.input(0), error = values.sub(batch.input(2)).detach();
  const at::Tensor unit = unit_gradients()[0];
  const at::Tensor unclipped = values.sub(batch.input(1)).abs().le(call.clip);
  const at::Tensor curved =
      unit.ne(0).logical_or(unclipped).logical_and(error.abs().le(call.huber));
  const at::Tensor slope = unit.add(job.token_weights(batch).mul(curved).mul(change_in(values)));
  return {slope.mul(batch.read(call.gradient(0)))};
}

Tensors differentiable_backward(const AggregateCall& call, UnitGradients unit_gradients) {
  return {scaled_gradient(unit_gradients()[0], call.gradient(0).tensor)};
}

}  // namespace rlguard::ops
