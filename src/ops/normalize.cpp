#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

#include <cmath>

#include "generated/normalize.h"
#include "rlguard/math/formulas/normalize/baselines.h"
#include "rlguard/math/formulas/normalize/standardize.h"
#include "rlguard/math/formulas/normalize/unit_vector.h"
#include "runtime/packing.h"

namespace rlguard::ops {
namespace {

math::WhitenParams whiten_params(const WhitenCall& call) {
  return {std::sqrt(call.eps), call.correction, call.center};
}

/// Makes each id's scores a ragged row. The number of groups is not known without waiting for the
/// device, so there is a row for each score, and the spare ones have no length.
void group_by_id(const at::Tensor& ids, Job& job) {
  const int64_t count = ids.numel();
  const auto [sorted, order] = ids.reshape({count}).sort(std::optional<bool>(true), 0);
  const at::Tensor starts = sorted.ne(sorted.roll(1));
  starts.narrow(0, 0, 1).fill_(false);
  job.order = order.contiguous();
  job.offsets = at::searchsorted(starts.cumsum(0), at::arange(count + 1, order.options()));
}

}  // namespace

Tensors forward(const L2NormalizeCall& call) {
  return run_guarded<math::UnitVector>(job_along(call, call.x, call.dim), {1, false},
                                       call.x.tensor.scalar_type());
}

Tensors backward(const L2NormalizeCall& call) {
  Job job = job_along(call, call.x, call.dim);
  job.inputs.push_back(call.gradient(0));
  return run_gradient<math::UnitVectorGradient>(job, {}, {call.gradient_for(0, call.x)});
}

Tensors forward(const NormcInPlaceCall& call) {
  const at::Tensor& target = call.weight.tensor;
  call.check_writable(call.weight);
  call.number(
      "std", call.std,
      {0, largest_of(target.scalar_type()), false, "at least 0, and finite in the weight's dtype"});
  if (target.is_meta() || target.numel() == 0) return {};

  // Half-precision draws would be rounded twice.
  Job job{.guard = {.reports = false}, .float64 = has_float64(call.weight)};
  const bool direct = target.is_contiguous() && target.scalar_type() == compute_dtype(job);
  const at::Tensor draws = direct ? target : per_position(target, compute_dtype(job));
  draws.normal_(0, 1, call.generator);
  job.inputs = {{draws.view({target.dim() > 0 ? target.size(0) : 1, -1})}};
  job.outputs = {job.data()};
  run<math::UnitVector>(job, {call.std, true});
  if (!direct) target.copy_(draws);
  return {};
}

Tensors forward(const WhitenCall& call) {
  const Job job = job_along(call, call.x, call.dim);
  return run_guarded<math::Whiten>(job, whiten_params(call), compute_dtype(job));
}

Tensors backward(const WhitenCall& call) {
  Job job = job_along(call, call.x, call.dim);
  job.inputs.push_back(call.gradient(0));
  return run_gradient<math::WhitenGradient>(job, whiten_params(call),
                                            {call.gradient_for(0, call.x)});
}

Tensors forward(const GroupNormalizeCall& call) {
  const Input& scores = call.scores;
  using enum GroupNormalizeCall::Baseline;
  const GroupNormalizeCall::Baseline baseline = call.baseline.value;
  const Input& weights = call.weights;
  if (weights.tensor.defined() && baseline != kMean)
    call.refuse("weights", "go with baseline 'mean'", c10::str("'", call.baseline.text, "'"));
  Job job{.guard = call.guard(), .float64 = has_float64({scores, weights}), .shown = scores.tensor};

  const c10::SymInt count = scores.tensor.sym_numel();
  c10::SymDimVector sizes{count};
  const at::Tensor ids =
      call.shaped_like(call.tensor("groups", Kinds::kInteger, call.ids, 0), scores).tensor;
  if (ids.defined()) {
    if (!ids.is_meta() && ids.numel() > 0) group_by_id(ids, job);
    if (!ids.is_meta() && ids.numel() == 0) sizes.push_back(1);
  } else if (call.size.has_value()) {
    const c10::SymInt& size = *call.size;
    if (size < 1 || count % size != 0) {
      call.refuse("groups", c10::str("be a positive size that divides the ", count, " scores"),
                  c10::str(size));
    }
    sizes = {count / size, size.min(count.max(1))};  // Any size divides no scores.
  } else {
    call.refuse_missing("groups", "be an integer or a tensor");
  }

  const at::Tensor value = per_position(scores.tensor, compute_dtype(job));
  const at::Tensor valid = per_position(scores.tensor, at::kBool);
  const auto grouped = [&](const at::Tensor& t) {
    return t.is_meta() ? t : reshaped(t, C10_AS_INTARRAYREF_SLOW(sizes));
  };
  job.inputs = {{grouped(scores.tensor), scores.name}};
  job.outputs = {grouped(value)};
  job.valid = grouped(valid);
  if (!weights.tensor.defined() && baseline != kRunnerUp) {
    return {value, valid,
            run<math::GroupNormalize>(job, {call.eps, baseline == kLeaveOneOut, call.scale})};
  }
  const Job whole{.guard = job.guard, .inputs = {scores, weights}};
  job.whole = &whole;
  job.inputs.push_back(weights.tensor.defined() ? Input{grouped(weights.tensor)} : weights);
  return {value, valid,
          run<math::GroupBaseline>(job, {call.eps, baseline == kRunnerUp, call.scale})};
}

}  // namespace rlguard::ops
