#include "generated/temperature.h"
#include "rlguard/math/formulas/temperature.h"
#include "runtime/logit_rows.h"

namespace rlguard::ops {
namespace {

Job temperature_job(const Call& call, const Input& logits, const Setting& given) {
  if (!given.number && !given.tensor.defined())
    call.refuse_missing(given.name, "be a number or a tensor");
  const Input temperature = row_setting(call, given, Kinds::kNumeric, 1, logits);
  return {.guard = call.guard(),
          .float64 = has_float64(logits) || needs_float64(temperature),
          .inputs = {logits},
          .row_inputs = {temperature}};
}

math::TemperatureParams temperature_params(const Job& job) {
  return {largest_of(job.data().scalar_type())};
}

/// Gives valid, health and the divisors of the gradient.
Tensors scale_into(const at::Tensor& output, Job job) {
  job.outputs = {output};
  job.row_used = per_row(job, at::kBool);
  job.row_outputs = {per_row(job, compute_dtype(job))};
  return {job.row_used, run<math::Temperature>(job, temperature_params(job)), job.row_outputs[0]};
}

/// Here the job's data is the forward result.
Tensors temperature_gradients(const Call& call, Job job) {
  const Input temperature = job.row_inputs[0];
  job.inputs.push_back(call.gradient(0));
  job.row_inputs = {{call.saved(0)}};
  Tensors gradients{call.gradient_for(0, job.inputs[0]), call.gradient_for(1, temperature)};
  if (gradients[0].defined())
    run_gradient<math::TemperatureLogitGradient>(job, temperature_params(job), {gradients[0]});
  if (gradients[1].defined()) {
    job.row_outputs = {room_for_row_gradients(job)};
    run<math::TemperatureGradient>(job, temperature_params(job));
    sum_row_gradients(job.row_outputs[0], gradients[1]);
  }
  return gradients;
}

}  // namespace

Tensors forward(const ApplyTemperatureCall& call) {
  const Job job = temperature_job(call, call.logits, call.temperature);
  const at::Tensor value = per_position(job.data(), job.data().scalar_type());
  Tensors results = scale_into(value, job);
  results.insert(results.begin(), value);
  return results;
}

Tensors forward(const ApplyTemperatureInPlaceCall& call) {
  Job job = temperature_job(call, call.logits, call.temperature);
  call.check_writable(call.logits);
  at::Tensor& temperature = job.row_inputs[0].tensor;
  if (temperature.defined() && temperature.is_alias_of(job.data()))
    temperature = temperature.clone();
  // A dry run, so that nothing has been written if it throws.
  if (job.guard.raises) run<math::Temperature>(job, temperature_params(job));
  return scale_into(job.data(), job);
}

Tensors backward(const ApplyTemperatureCall& call) {
  return temperature_gradients(call, temperature_job(call, call.logits, call.temperature));
}

Tensors backward(const ApplyTemperatureInPlaceCall& call) {
  return temperature_gradients(call, temperature_job(call, call.logits, call.temperature));
}

}  // namespace rlguard::ops
