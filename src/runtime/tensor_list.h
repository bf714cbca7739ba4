// Scans and rescales lists of tensors, on the back end for each one's device.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "backends/common/backend.h"
#include "core/magnitudes.h"

namespace rlguard::ops {

/// The list is not empty. Indices count in row-major order.
Magnitudes scan_norms(at::TensorList tensors);

/// A math::Magnitudes for each tensor, in a row of float64. All are on the current device.
at::Tensor norm_records(const kernels::Backend& backend, at::TensorList tensors);

/// Applies math::rescaled in place. `root` has one element.
void rescale(at::TensorList tensors, const at::Tensor& root);

/// A copy of host memory that does not wait for the device.
at::Tensor sent(const at::Tensor& host, at::Device device);
at::Tensor sent(const std::vector<int64_t>& words, at::Device device);

}  // namespace rlguard::ops
