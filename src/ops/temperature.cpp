#include "ops/logit_rows.h"

namespace rlguard::ops {
namespace {

Input read_temperature(const Call& call, const Input& logits) {
  if (call["temperature"].isDouble()) return {{}, "temperature", call["temperature"].toDouble()};
  return read_row_tensor(call, "temperature", Kinds::kNumeric, call["temperature"], logits);
}

Job temperature_job(const Call& call) {
  const Input logits = call.tensor("logits", Kinds::kFloating);
  const Input temperature = read_temperature(call, logits);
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

Tensors temperature_forward(const Call& call) {
  const Job job = temperature_job(call);
  const at::Tensor value = per_position(job.data(), job.data().scalar_type());
  Tensors results = scale_into(value, job);
  results.insert(results.begin(), value);
  return results;
}

Tensors forward_in_place(const Call& call) {
  Job job = temperature_job(call);
  call.check_writable(job.inputs[0]);
  at::Tensor& temperature = job.row_inputs[0].tensor;
  if (temperature.defined() && temperature.is_alias_of(job.data()))
    temperature = temperature.clone();
  // A dry run, so that nothing has been written if it throws.
  if (job.guard.raises) run<math::Temperature>(job, temperature_params(job));
  return scale_into(job.data(), job);
}

/// Here "logits" is the forward result.
Tensors temperature_backward(const Call& call) {
  Job job = temperature_job(call);
  const Input temperature = job.row_inputs[0];
  job.inputs.push_back(call.gradient(0));
  job.row_inputs = {{call.saved(0)}};
  Tensors gradients{call.gradient_for(0, job.inputs[0])};
  if (gradients[0].defined())
    run_gradient<math::TemperatureLogitGradient>(job, temperature_params(job), gradients);
  if (!temperature.tensor.defined()) return gradients;

  const at::Tensor& of_temperature = gradients.emplace_back(call.gradient_for(1, temperature));
  if (of_temperature.defined()) {
    job.row_outputs = {room_for_row_gradients(job)};
    run<math::TemperatureGradient>(job, temperature_params(job));
    sum_row_gradients(job.row_outputs[0], of_temperature);
  }
  return gradients;
}

}  // namespace

Operators temperature_operators() {
  Operators operators;
  const auto add = [&](const std::string& overload, const std::string& type, int inputs) {
    const std::string rest = " logits, " + type + " temperature, *, str on_nonfinite='guard'";
    const std::string returns = "Tensor valid, Tensor health, Tensor divisors)";
    const Derivative derivative{
        .kernel = temperature_backward, .inputs = inputs, .saved = 1, .reads_result = true};
    operators.push_back({"apply_temperature" + overload, "Tensor" + rest,
                         "(Tensor value, " + returns, temperature_forward, derivative});
    operators.push_back({"apply_temperature_" + overload, "Tensor(a!)" + rest, "(" + returns,
                         forward_in_place, derivative});
  };
  add("", "Tensor", 2);
  add(".number", "float", 1);
  return operators;
}

}  // namespace rlguard::ops
