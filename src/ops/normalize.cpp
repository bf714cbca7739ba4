#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>

#include <cmath>

#include "ops/operator.h"

namespace rlguard::ops {
namespace {

Tensors l2_forward(const Call& call) {
  const Job job = job_along_dim(call, Kinds::kFloating);
  return run_guarded<math::UnitVector>(job, {1, false}, job.data().scalar_type());
}

Tensors l2_backward(const Call& call) {
  Job job = job_along_dim(call, Kinds::kFloating);
  job.inputs.push_back(call.gradient(0));
  return run_gradient<math::UnitVectorGradient>(job, {}, {call.gradient_for(0, job.inputs[0])});
}

Tensors normc(const Call& call) {
  const Input weight = call.tensor("weight", Kinds::kFloating);
  const at::Tensor& target = weight.tensor;
  call.check_writable(weight);
  const double length = call.number("std", {0, largest_of(target.scalar_type()), false,
                                            "at least 0, and finite in the weight's dtype"});
  if (target.is_meta() || target.numel() == 0) return {};

  // Half-precision draws would be rounded twice.
  Job job{.guard = {.reports = false}, .float64 = has_float64(weight)};
  const bool direct = target.is_contiguous() && target.scalar_type() == compute_dtype(job);
  const at::Tensor draws = direct ? target : per_position(target, compute_dtype(job));
  draws.normal_(0, 1, call["generator"].toOptional<at::Generator>());
  job.inputs = {{draws.view({target.dim() > 0 ? target.size(0) : 1, -1})}};
  job.outputs = {job.data()};
  run<math::UnitVector>(job, {length, true});
  if (!direct) target.copy_(draws);
  return {};
}

math::WhitenParams whiten_params(const Call& call) {
  return {std::sqrt(call.number("eps", kFiniteNonNegative)),
          call.number("correction", kFiniteNonNegative), call.flag("center")};
}

Tensors whiten_forward(const Call& call) {
  const Job job = job_along_dim_or_ranks(call);
  return run_guarded<math::Whiten>(job, whiten_params(call), compute_dtype(job));
}

Tensors whiten_backward(const Call& call) {
  Job job = job_along_dim_or_ranks(call);
  job.inputs.push_back(call.gradient(0));
  return run_gradient<math::WhitenGradient>(job, whiten_params(call),
                                            {call.gradient_for(0, job.inputs[0])});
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

Tensors group_normalize(const Call& call) {
  const Input scores = call.tensor("scores", Kinds::kNumeric);
  const math::GroupNormalize::Params params{call.number("eps", kFiniteNonNegative),
                                            call.choice("baseline", {"mean", "leave_one_out"}) == 1,
                                            call.flag("scale")};
  Job job{.guard = call.guard(), .float64 = has_float64(scores), .shown = scores.tensor};

  const c10::SymInt count = scores.tensor.sym_numel();
  c10::SymDimVector sizes{count};
  if (call["groups"].isTensor()) {
    const at::Tensor ids = call.tensor_like("groups", Kinds::kInteger, scores).tensor;
    if (!ids.is_meta() && ids.numel() > 0) group_by_id(ids, job);
    if (!ids.is_meta() && ids.numel() == 0) sizes.push_back(1);
  } else {
    const c10::SymInt size = call["groups"].toSymInt();
    if (size < 1 || count % size != 0) {
      call.refuse("groups", c10::str("be a positive size that divides the ", count, " scores"),
                  c10::str(size));
    }
    sizes = {count / size, size};
  }

  const at::Tensor value = per_position(scores.tensor, compute_dtype(job));
  const at::Tensor valid = per_position(scores.tensor, at::kBool);
  const auto grouped = [&](const at::Tensor& t) {
    return t.is_meta() ? t : t.reshape_symint(sizes);
  };
  job.inputs = {{grouped(scores.tensor), scores.name}};
  job.outputs = {grouped(value)};
  job.valid = grouped(valid);
  return {value, valid, run<math::GroupNormalize>(job, params)};
}

}  // namespace

Operators normalize_operators() {
  const std::string group_options =
      ", *, str baseline='mean', bool scale=True, float eps=1e-06, str on_nonfinite='guard'";
  return {
      {"l2_normalize",
       "Tensor x, Tensor? mask=None, *, int dim=-1, str on_nonfinite='guard'" + offsets_argument(),
       kGuardedResult,
       l2_forward,
       {l2_backward}},
      {.name = "normc_",
       .arguments = "Tensor(a!) weight, float std=1.0, *, Generator? generator=None",
       .returns = "()",
       .kernel = normc,
       .random = true},
      {"whiten",
       "Tensor x, Tensor? mask=None, *, int? dim=None, float eps=1e-08, float correction=1.0, "
       "bool center=True, str on_nonfinite='guard'" +
           offsets_argument() + group_argument(),
       kGuardedResult,
       whiten_forward,
       {whiten_backward}},
      {"group_normalize", "Tensor scores, Tensor groups" + group_options, kGuardedResult,
       group_normalize},
      {"group_normalize.size", "Tensor scores, SymInt groups" + group_options, kGuardedResult,
       group_normalize},
  };
}

}  // namespace rlguard::ops
