// Scans and rescales lists of tensors, on the back end for each one's device.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "kernels/backend.h"

namespace rlguard::ops {

/// The fields of math::Magnitudes, a column for each tensor, on the first one's device.
struct Magnitudes {
  enum Size : uint8_t { kPeak, kRunnerUp, kEnergy, kSizes };
  enum Count : uint8_t {
    kPeakIndex,
    kNonzero,
    kNan,
    kPosInf,
    kNegInf,
    kFirstFault,
    kFirstFaultIndex,
    kCounts
  };

  at::Tensor sizes;   ///< In `widest_dtype`.
  at::Tensor counts;  ///< int64.

  at::Tensor faults() const { return counts.slice(0, kNan, kNegInf + 1); }
  at::Tensor bad() const { return faults().sum(0); }
  /// Infinite only if it does not fit in `sizes`.
  at::Tensor norm() const { return sizes[kPeak].abs().mul(sizes[kEnergy].sqrt()); }
};

/// float64, unless the device may lack it.
inline at::ScalarType widest_dtype(at::Device device) {
  return device.is_cpu() || device.is_cuda() || device.is_meta() ? at::kDouble : at::kFloat;
}

/// The list is not empty. Indices count in row-major order.
Magnitudes survey(at::TensorList tensors);

/// A math::Magnitudes for each tensor, in a row of float64. All are on the current device.
at::Tensor survey_records(const kernels::Backend& backend, at::TensorList tensors);

/// Applies math::rescaled in place. `root` has one element.
void rescale(at::TensorList tensors, const at::Tensor& root);

/// A copy of host memory that does not wait for the device.
at::Tensor sent(const at::Tensor& host, at::Device device);
at::Tensor sent(const std::vector<int64_t>& words, at::Device device);

}  // namespace rlguard::ops
