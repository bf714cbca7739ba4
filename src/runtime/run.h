// Runs a formula on the back end for its data's device.
#pragma once

#include "core/tensors.h"

namespace rlguard::ops {

/// Null for the portable back end.
const kernels::Backend* backend_for(const at::Tensor& data);

/// False on a device, and where a test has made the CPU stand in for one.
bool reads_without_waiting(const at::Tensor& tensor);

/// True only if the health can be read without waiting, and the given count in it is 0.
bool is_known_zero(const at::Tensor& health, kernels::HealthWord word);

/// Returns the health, unless the guard wants none.
at::Tensor run_formula(const kernels::KernelTable& formula, const Job& job, const void* params);

template <class F>
at::Tensor run(const Job& job, const typename F::Params& params = {}) {
  return run_formula(kernels::kernels_of<F>, job, &params);
}

/// Runs a formula that has one output, and gives value, valid and health.
template <class F>
Tensors run_guarded(Job job, const typename F::Params& params, at::ScalarType dtype) {
  job.outputs = {per_position(job.data(), dtype)};
  job.valid = per_position(job.data(), at::kBool);
  return {job.outputs[0], job.valid, run<F>(job, params)};
}

/// Runs a formula whose outputs are gradients, and gives them.
template <class F>
Tensors run_gradient(Job job, const typename F::Params& params, Tensors gradients) {
  job.outputs.assign(gradients.begin(), gradients.end());
  run<F>(job, params);
  return gradients;
}

}  // namespace rlguard::ops
