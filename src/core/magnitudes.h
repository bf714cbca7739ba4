#pragma once

#include <ATen/core/Tensor.h>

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

}  // namespace rlguard::ops
