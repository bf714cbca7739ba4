#pragma once

#include <ATen/ops/empty.h>

#include "rlguard/types.h"

namespace rlguard::api {

/// The elements of a gradient as a dense tensor that shares them. A missing one is empty.
inline at::Tensor elements_of(const at::Tensor& gradient, at::Device device) {
  if (!gradient.defined()) return at::empty({0}, at::TensorOptions(device).dtype(at::kFloat));
  return gradient.is_sparse() ? gradient._values() : gradient;
}

/// What `elements_of` gives, for a message.
inline std::string gradient_name(const std::string& parameter, const at::Tensor& gradient) {
  return parameter + (gradient.defined() && gradient.is_sparse() ? ".grad.values" : ".grad");
}

}  // namespace rlguard::api
