#include <ATen/ops/log_sigmoid.h>
#include <ATen/ops/where.h>

#include "generated/vocabulary.h"
#include "rlguard/math/formulas/vocabulary/divergences.h"
#include "runtime/logit_rows.h"

namespace rlguard::ops {
namespace {

enum Saved : uint8_t { kNormalizers, kHalves };

at::Tensor saved_sum_of_p(const Call& call) { return call.saved(kNormalizers)[1]; }

template <class C>
Job divergence_job(const C& call) {
  const Input &p = call.p_logits, &q = call.q_logits;
  return {.guard = call.guard(),
          .float64 = has_float64({p, q}),
          .mask = call.mask(p, true),
          .inputs = {p, q}};
}

template <class C>
math::DivergenceParams divergence_params(const C& call) {
  math::DivergenceParams params{largest_of(call.p_logits.tensor.scalar_type()),
                                largest_of(call.q_logits.tensor.scalar_type()),
                                std::is_same_v<C, CategoricalJsCall>};
  if constexpr (requires { call.beta; }) params.beta = call.beta;
  params.q_is_constant = !call.needs_gradient(1);
  return params;
}

template <class C, bool kJensenShannon = std::is_same_v<C, CategoricalJsCall>>
Tensors divergence_forward(const C& call) {
  Job first = divergence_job(call);
  const math::DivergenceParams params = divergence_params(call);
  first.row_used = per_row(first, at::kBool);

  const at::Tensor normalizers = add_row_state(first, math::Normalizers<2>::kRowOutputs);
  const at::Tensor health = run<math::Normalizers<2>>(first, params);

  Job second{.guard = {.operation = first.guard.operation, .reports = !kJensenShannon},
             .float64 = first.float64,
             .mask = first.row_used,
             .inputs = first.inputs,
             .row_outputs = {per_row(first, compute_dtype(first))}};
  add_row_inputs(second, normalizers);
  const at::Tensor halves = add_row_state(second, 2);
  const at::Tensor later = run<math::Divergence>(second, params);
  if (later.defined() && !later.is_meta())
    row_of(health, kernels::kSaturated).copy_(row_of(later, kernels::kSaturated));
  return {second.row_outputs[0], first.row_used, health, normalizers, halves};
}

template <class C>
Tensors divergence_backward(const C& call) {
  Job job = divergence_job(call);
  keep_rows_with_gradient(job, saved_sum_of_p(call));
  add_row_inputs(job, call.saved(kNormalizers));
  add_row_inputs(job, call.saved(kHalves));
  job.row_inputs.push_back(call.gradient(0));
  return run_gradient<math::DivergenceGradient>(
      job, divergence_params(call),
      {call.gradient_for(0, job.inputs[0]), call.gradient_for(1, job.inputs[1])});
}

/// The gradients again, in ATen operations, for autograd to take further.
template <class C, bool kJensenShannon = std::is_same_v<C, CategoricalJsCall>>
Tensors differentiable_gradients(const C& call) {
  const Job job = divergence_job(call);
  const at::Tensor live =
      saved_sum_of_p(call).gt(0).logical_and(call.saved(kHalves)[0].isfinite()).unsqueeze(-1);
  const bool propagates = job.guard.policy == math::Policy::kPropagate;
  const auto log_probs = [&](const at::Tensor& logits) {
    const at::Tensor banned = logits.le(-largest_of(logits.scalar_type()));
    at::Tensor safe =
        at::where(live, logits.to(compute_dtype(job)).masked_fill(banned, -math::kInfinity), 0);
    if (propagates) {
      const at::Tensor bad = saved_sum_of_p(call).isnan().unsqueeze(-1);
      safe = safe.add(logits.mul(at::where(bad, math::kNan, 0).to(logits.dtype()))
                          .masked_fill(bad.logical_not(), 0));
    }
    return safe.log_softmax(-1);
  };
  const at::Tensor log_p = log_probs(job.inputs[0].tensor), log_q = log_probs(job.inputs[1].tensor);
  const at::Tensor p = log_p.exp(), q = log_q.exp();
  const auto centred = [](const at::Tensor& weights, const at::Tensor& x) {
    return weights.mul(x.sub(weights.mul(x).sum(-1, true)));
  };
  const Input given = call.gradient(0);
  const at::Tensor incoming =
      at::where(live, given.tensor.defined() ? given.tensor.unsqueeze(-1) : p.new_zeros({}), 0);
  if (!kJensenShannon) {
    return {incoming.mul(centred(p, at::where(p.gt(0), log_p.sub(log_q), 0))),
            incoming.mul(q.sub(p))};
  }
  const double beta = divergence_params(call).beta;
  const at::Tensor lead =
      log_p.clamp_min(-1e4).sub(log_q.clamp_min(-1e4)).add(std::log(beta / (1 - beta)));
  return {incoming.mul(centred(p, at::log_sigmoid(lead))).mul(beta),
          incoming.mul(centred(q, at::log_sigmoid(lead.neg()))).mul(1 - beta)};
}

}  // namespace

Tensors forward(const CategoricalKlCall& call) { return divergence_forward(call); }
Tensors forward(const CategoricalJsCall& call) { return divergence_forward(call); }
Tensors backward(const CategoricalKlCall& call) { return divergence_backward(call); }
Tensors backward(const CategoricalJsCall& call) { return divergence_backward(call); }
Tensors differentiable_backward(const CategoricalKlCall& call, UnitGradients /*unit*/) {
  return differentiable_gradients(call);
}
Tensors differentiable_backward(const CategoricalJsCall& call, UnitGradients /*unit*/) {
  return differentiable_gradients(call);
}

}  // namespace rlguard::ops
