#include "generated/densities.h"

#include "rlguard/math/formulas/densities.h"
#include "runtime/composite.h"

namespace rlguard::ops {
namespace {

template <class F>
Tensors run_density(const Job& job) {
  Tensors results = run_guarded<F>(job, {}, compute_dtype(job));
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

enum DensitySaved : uint8_t { kDensityHealth, kLiveSamples };

/// A call of the density D.
template <class D>
class DensityJob {
 public:
  template <class C>
  DensityJob(const C& call, c10::ArrayRef<Input> arguments)
      : call_(call), arguments_(arguments.begin(), arguments.end()), summed_(call.sum_last_dim) {
    const Input& first = arguments[0];
    job_ = {.guard = call.guard(),
            .float64 = has_float64(arguments),
            .by_position = !summed_ || call.is_backward(),
            .mask = call.mask(first, summed_ && call.mask_rank() == first.tensor.dim() - 1)};
    for (const Input& each : arguments) job_.inputs.push_back(broadcast_to(call, each, first));
    if (summed_ && !(call.is_backward() && job_.guard.policy == math::Policy::kPropagate))
      job_.guard.policy = math::Policy::kSkipRow;
  }

  Tensors forward() {
    if (!summed_) return run_density<math::Density<D>>(job_);
    add_row_outputs(job_, 2);
    job_.row_kept = per_row(job_, at::kBool);
    job_.row_used = per_row(job_, at::kBool);
    const at::Tensor health = run<math::DensitySum<D>>(job_);
    if (!is_known_zero(health, kernels::kBad) && !health.is_meta()) {
      const at::Tensor dropped = job_.row_kept.ne(job_.row_used);
      for (const at::Tensor& output : job_.row_outputs) output.masked_fill_(dropped, math::kNan);
    }
    return {job_.row_outputs[0], job_.row_used, health, job_.row_outputs[1]};
  }

  /// `sources[k]` is the kernel's output that gives the gradient of argument k. An argument that
  /// shares one with an earlier argument gets its negative.
  Tensors backward(std::initializer_list<int> sources) {
    Tensors gradients;
    for (const Input& argument : arguments_)
      gradients.push_back(call_.gradient_for(static_cast<int>(gradients.size()), argument));
    if (job_.data().is_meta()) return gradients;

    const double largest = summed_ ? math::kInfinity : largest_of(compute_dtype(job_));
    const auto is_summed = [&](const at::Tensor& gradient) {
      return gradient.defined() && gradient.sizes() != job_.data().sizes();
    };
    job_.float64 |= std::ranges::any_of(gradients, is_summed) && can_widen_sums(job_);
    const auto is_negated = [&](size_t k) {
      return std::find(sources.begin(), sources.end(), data(sources)[k]) != sources.begin() + k;
    };
    job_.outputs.resize(D::kGradients);
    for (size_t k = 0; k < gradients.size(); ++k) {
      if (!gradients[k].defined()) continue;
      const bool direct = !is_summed(gradients[k]) && !is_negated(k);
      job_.outputs[data(sources)[k]] =
          direct ? gradients[k] : per_position(job_.data(), compute_dtype(job_));
    }
    const at::Tensor& health = call_.saved(kDensityHealth);
    const bool is_plain = !summed_ || (is_known_zero(health, kernels::kBad) &&
                                       is_known_zero(health, kernels::kSaturated));
    job_.inputs.push_back(is_plain ? call_.gradient(0) : incoming());
    if (is_plain && summed_) {
      job_.guard.policy = math::Policy::kSkip;  // There is no row to drop.
    } else if (summed_) {
      // A saturated sample may hold a slope that is not finite, which 0 would not cancel.
      const at::Tensor live = call_.saved(kLiveSamples).ne(0);
      const bool by_element = job_.mask.defined() && job_.mask.dim() > live.dim();
      job_.mask = job_.mask.defined()
                      ? job_.mask.logical_and(by_element ? live.unsqueeze(-1) : live)
                      : live;
    }
    run<math::DensityGradient<D>>(job_, {largest});
    for (size_t k = 0; k < gradients.size(); ++k) {
      const at::Tensor& output = job_.outputs[data(sources)[k]];
      if (!gradients[k].defined() || output.is_same(gradients[k])) continue;
      const at::Tensor sum = output.sum_to_size(gradients[k].sizes());
      // Unlike a negation, this leaves the zeros of the padding without a sign.
      gradients[k].copy_(is_negated(k) ? sum.new_zeros({}).sub(sum) : sum);
    }
    return gradients;
  }

  /// `slopes(batch)` gives the derivative in each argument.
  template <class Slopes>
  Tensors differentiable_backward(Slopes slopes) const {
    const Composite batch(job_, D::domain);
    Tensors gradients = slopes(batch);
    const at::Tensor given = batch.read(incoming());
    for (at::Tensor& gradient : gradients) gradient = gradient.mul(given);
    return gradients;
  }

 private:
  Input incoming() const {
    const at::Tensor given = call_.gradient(0).tensor;
    return {summed_ && given.defined() ? given.mul(call_.saved(kLiveSamples)) : given};
  }

  const Call& call_;
  c10::SmallVector<Input, 4> arguments_;
  bool summed_;
  Job job_;
};

DensityJob<math::Normal> job_of(const NormalLogProbCall& call) {
  return {call, {call.x, call.loc, call.log_scale}};
}
DensityJob<math::TanhNormal> job_of(const TanhNormalLogProbCall& call) {
  return {call, {call.u, call.loc, call.scale}};
}
DensityJob<math::NormalEntropy> job_of(const NormalEntropyCall& call) {
  return {call, call.log_scale};
}
DensityJob<math::NormalKl> job_of(const NormalKlCall& call) {
  return {call, {call.p_loc, call.p_log_scale, call.q_loc, call.q_log_scale}};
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

Tensors forward(const NormalLogProbCall& call) { return job_of(call).forward(); }
Tensors forward(const TanhNormalLogProbCall& call) { return job_of(call).forward(); }
Tensors forward(const NormalEntropyCall& call) { return job_of(call).forward(); }
Tensors forward(const NormalKlCall& call) { return job_of(call).forward(); }

Tensors backward(const NormalLogProbCall& call) { return job_of(call).backward({0, 1, 2}); }
Tensors backward(const TanhNormalLogProbCall& call) { return job_of(call).backward({0, 1, 2}); }
Tensors backward(const NormalEntropyCall& call) { return job_of(call).backward({0}); }
Tensors backward(const NormalKlCall& call) { return job_of(call).backward({0, 1, 0, 2}); }

Tensors differentiable_backward(const NormalLogProbCall& call, UnitGradients /*unit*/) {
  return job_of(call).differentiable_backward([](const Composite& in) -> Tensors {
    const at::Tensor inverse = in.input(2).neg().exp(),
                     z = in.input(0).sub(in.input(1)).mul(inverse);
    return {z.mul(inverse).neg(), z.mul(inverse), z.square().sub(1)};
  });
}

Tensors differentiable_backward(const TanhNormalLogProbCall& call, UnitGradients /*unit*/) {
  return job_of(call).differentiable_backward([](const Composite& in) -> Tensors {
    const at::Tensor u = in.input(0), scale = in.input(2, 1), z = u.sub(in.input(1)).div(scale);
    return {u.tanh().mul(2).sub(z.div(scale)), z.div(scale), z.square().sub(1).div(scale)};
  });
}

Tensors differentiable_backward(const NormalEntropyCall& call, UnitGradients /*unit*/) {
  return job_of(call).differentiable_backward(
      [](const Composite& in) -> Tensors { return {in.used()}; });
}

Tensors differentiable_backward(const NormalKlCall& call, UnitGradients /*unit*/) {
  return job_of(call).differentiable_backward([](const Composite& in) -> Tensors {
    const at::Tensor inverse = in.input(3).neg().exp(),
                     z = in.input(0).sub(in.input(2)).mul(inverse);
    const at::Tensor excess = in.input(1).sub(in.input(3)).mul(2).expm1();
    return {z.mul(inverse), excess, z.mul(inverse).neg(), excess.add(z.square()).neg()};
  });
}

}  // namespace rlguard::ops
