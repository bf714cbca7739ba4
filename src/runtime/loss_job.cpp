#include "runtime/loss_job.h"

#include "runtime/packing.h"

namespace rlguard::ops {
namespace {

using math::Reduction;

Reduction read_reduction(const LossCall& call, Reduction usual) {
  if (!call.reduction.has_value()) return usual;
  constexpr Reduction kReductions[] = {kTokenMean,
                                       kSeqMeanTokenMean,
                                       {Reduction::kRows, false, false},
                                       {Reduction::kOne, false, false},
                                       {Reduction::kOne, false, true}};
  return kReductions[call.choice(
      "reduction", *call.reduction,
      {"token_mean", "seq_mean_token_mean", "seq_mean_token_sum", "sum", "none"})];
}

}  // namespace

LossJob::LossJob(const LossCall& call, c10::ArrayRef<Input> inputs, Reduction usual)
    : call_(call),
      reduction_(read_reduction(call, usual)),
      job_(packed(call, {.guard = call.guard(),
                         .float64 = has_float64(inputs),
                         .pooled = true,
                         .mask = call.mask(inputs[0]),
                         .inputs = {inputs.begin(), inputs.end()}})) {
  job_.row_inputs = {read_denominator()};
}

Tensors LossJob::run(const kernels::KernelTable& loss, const kernels::KernelTable& gradient,
                     const void* params, int metrics, int row_factors) {
  if (!call_.is_backward()) return forward(loss, params, metrics, row_factors);
  add_incoming_gradient(row_factors);
  job_.outputs = {room_for_gradient()};
  run_formula(gradient, job_, params);
  return gradients_of(job_.outputs[0]);
}

Input LossJob::read_denominator() {
  const auto& [name, number, tensor] = call_.denominator;
  if (!number.has_value() && !tensor.defined()) return constant(1);
  if (reduction_.divisor == Reduction::kOne) {
    call_.refuse(name, "go with a reduction that divides by a count",
                 c10::str("reduction '", call_.reduction.value_or(""), "'"));
  }
  reduction_.divisor = Reduction::kGiven;
  if (!tensor.defined()) {
    constexpr Range kFloat32{math::kSmallestNormal<float>, math::kLargest<float>, false,
                             "0 or a normal float32"};
    constexpr Range kFloat64{math::kSmallestNormal<double>, math::kLargest<double>, false,
                             "0 or a normal float64"};
    const double given = number.value_or(0);
    return constant(given == 0 ? 0 : call_.number(name, given, job_.float64 ? kFloat64 : kFloat32));
  }

  const at::Tensor given = call_.tensor(name, Kinds::kNumeric, tensor).tensor;
  if (given.sym_numel() != 1)
    call_.refuse("denominator", "have one element", "shape " + shape_text(given));
  return {given.view(at::IntArrayRef()), "denominator"};
}

bool LossJob::needs_row_counts() const {
  return reduction_.row_means || job_.guard.policy == math::Policy::kSkipRow;
}

void skip_screening(Job& job, const at::Tensor& health, int count) {
  constexpr int64_t kWorthIt = 16384;  // Fewer positions are read faster than zeros are made.
  if (!is_known_zero(health, kernels::kBad) || job.data().numel() < kWorthIt) return;
  const at::Tensor zeros = job.data().new_zeros({}).expand(job.data().sizes());
  for (int k = 0; k < count; ++k) job.inputs[k].tensor = zeros;
}

LossJob& LossJob::only_screens(int count) {
  if (call_.is_backward()) skip_screening(job_, call_.saved(kHealth), count);
  return *this;
}

LossJob& LossJob::with_selection(c10::function_ref<at::Tensor()> select) {
  selection_ = call_.is_backward() ? call_.saved(kRowFactors) : select();
  job_.inputs.push_back({selection_});
  return *this;
}

at::Tensor LossJob::token_weights(const Composite& batch) const {
  at::Tensor weights = batch.used();
  if (reduction_.per_token) return weights;
  if (reduction_.row_means)
    weights = weights.div(batch.spread(batch.row_sums(weights)).clamp_min(1));
  const at::Tensor& divisor = call_.saved(kDivisor);
  return weights.div(divisor.masked_fill(divisor.eq(0), math::kInfinity));
}

Tensors LossJob::forward(const kernels::KernelTable& loss, const void* params, int metrics,
                         int row_factors) {
  const at::Tensor& data = job_.data();
  const at::ScalarType dtype = compute_dtype(job_);
  const bool per_token = reduction_.per_token;
  const at::Tensor value = per_token ? per_position(data, dtype) : new_tensor(data, {}, dtype);
  const at::Tensor divisor = new_tensor(data, {}, dtype);

  if (per_token) {
    job_.outputs = {value};
    job_.valid = per_position(data, at::kBool);
  }
  job_.by_position =
      row_factors == 0 && !reduction_.row_means && reduction_.divisor != Reduction::kRows;
  if (needs_row_counts()) job_.row_used = per_row(job_, dtype);
  job_.row_outputs = {per_token ? at::Tensor() : value, divisor};
  add_row_outputs(job_, metrics);
  const at::Tensor factors = row_factors > 0 ? stacked_per_row(job_, row_factors) : selection_;
  for (int k = 0; k < row_factors; ++k) job_.saved_plans.push_back(row_of(factors, k));
  Tensors results{value, job_.valid};
  results.insert(results.end(), job_.row_outputs.end() - metrics, job_.row_outputs.end());
  results.insert(results.end(), {run_formula(loss, job_, params), divisor, job_.row_used, factors});
  return results;
}

at::Tensor LossJob::room_for_gradient() const {
  const bool serves_both = of_difference_ && call_.needs_gradient(1);
  return serves_both ? per_position(job_.data(), compute_dtype(job_))
                     : call_.gradient_for(0, job_.inputs[0]);
}

Tensors LossJob::gradients_of(const at::Tensor& first) const {
  if (!of_difference_) return {first};
  if (!call_.needs_gradient(1)) return {first, {}};
  const at::Tensor second = call_.gradient_for(1, job_.inputs[1]);
  // Unlike a negation, this leaves the zeros of the padding without a sign.
  if (!first.is_meta()) second.copy_(first.new_zeros({}).sub(first));
  const at::Tensor own = call_.gradient_for(0, job_.inputs[0]);
  return {own.defined() && !own.is_meta() ? own.copy_(first) : own, second};
}

void LossJob::add_incoming_gradient(int row_factors) {
  const bool per_token = reduction_.per_token;
  job_.pooled = false;
  job_.by_position = row_factors == 0 && !needs_row_counts();
  job_.inputs.push_back(per_token ? call_.gradient(0) : constant(1));
  job_.row_inputs = {per_token ? constant(1) : call_.gradient(0),
                     per_token ? constant(1) : Input{call_.saved(kDivisor)},
                     needs_row_counts() ? Input{call_.saved(kRowCounts)} : constant(1)};
  if (row_factors > 0) add_row_inputs(job_, call_.saved(kRowFactors));
  // The row counts already say which rows were dropped, so one pass is enough.
  if (job_.guard.policy == math::Policy::kSkipRow) job_.guard.policy = math::Policy::kSkip;
}

}  // namespace rlguard::ops
