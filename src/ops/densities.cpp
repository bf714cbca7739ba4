#include "generated/densities.h"
#include "rlguard/math/formulas/densities.h"

namespace rlguard::ops {
namespace {

template <class F>
Tensors run_density(const Job& job, const typename F::Params& params = {}) {
  Tensors results = run_guarded<F>(job, params, compute_dtype(job));
  // A kernel treats a dropped row as padding.
  if (job.guard.policy == math::Policy::kSkipRow && !job.data().is_meta()) {
    const at::Tensor unused = results[1].logical_not();
    results[0].masked_fill_(job.mask.defined() ? unused.logical_and(job.mask) : unused, math::kNan);
  }
  return results;
}

Job log1mexp_job(const Log1MexpCall& call) {
  const Input& x = call.x;
  return {.guard = call.guard(),
          .float64 = has_float64(x),
          .by_position = true,
          .mask = call.mask(x),
          .inputs = {x}};
}

Input broadcast_to(const Call& call, const Input& given, const Input& u) {
  Input aligned = given;
  for (int64_t d = 0; given.tensor.dim() > 0 && d < u.tensor.dim() - given.tensor.dim(); ++d)
    aligned.insert_dim(d);
  if (given.tensor.dim() > 0 && !broadcasts_over(aligned.tensor, u.tensor, u.tensor.dim())) {
    call.refuse_shape(given, "broadcast to the shape of", u);
  }
  return aligned;
}

Job tanh_job(const TanhNormalLogProbCall& call) {
  const Input& u = call.u;
  Job job{.guard = call.guard(),
          .by_position = true,
          .mask = call.mask(u),
          .inputs = {u, broadcast_to(call, call.loc, u), broadcast_to(call, call.scale, u)}};
  job.float64 = has_float64(job.inputs);
  return job;
}

}  // namespace

Tensors forward(const Log1MexpCall& call) {
  return run_density<math::Log1mexp<false>>(log1mexp_job(call));
}

Tensors backward(const Log1MexpCall& call) {
  Job job = log1mexp_job(call);
  job.inputs.push_back(call.gradient(0));
  return run_gradient<math::Log1mexp<true>>(job, {}, {call.gradient_for(0, job.inputs[0])});
}

Tensors forward(const TanhNormalLogProbCall& call) {
  const Job job = tanh_job(call);
  return run_density<math::TanhNormal<false>>(job, {largest_of(compute_dtype(job))});
}

Tensors backward(const TanhNormalLogProbCall& call) {
  Job job = tanh_job(call);
  const math::TanhNormalParams params{largest_of(compute_dtype(job))};
  Tensors gradients{call.gradient_for(0, call.u), call.gradient_for(1, call.loc),
                    call.gradient_for(2, call.scale)};
  for (const at::Tensor& gradient : gradients) {
    const bool is_summed = gradient.defined() && gradient.sym_sizes() != job.data().sym_sizes();
    job.float64 = job.float64 || (is_summed && can_widen_sums(job));
    job.outputs.push_back(is_summed ? per_position(job.data(), compute_dtype(job)) : gradient);
  }
  job.inputs.push_back(call.gradient(0));
  run<math::TanhNormal<true>>(job, params);
  for (int k = 0; k < 3; ++k) {
    if (job.outputs[k].is_same(gradients[k]) || job.data().is_meta()) continue;
    gradients[k].copy_(job.outputs[k].sum_to_size(gradients[k].sizes()));
  }
  return gradients;
}

}  // namespace rlguard::ops
