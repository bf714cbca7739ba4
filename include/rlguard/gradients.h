// One fused read of many tensors, and the gradient clipping that stands on it.
#pragma once

#include "rlguard/results.h"

namespace rlguard {

/// One value for each tensor, but for the last two fields. Sizes are of the finite elements, and
/// float64 where the device has it.
struct TensorScan {
  at::Tensor peak;        ///< The largest magnitude...
  at::Tensor peak_index;  ///< ... its first row-major index...
  at::Tensor runner_up;   ///< ... and the largest among the other elements.
  at::Tensor norm;
  at::Tensor nonzero, nan, pos_inf, neg_inf;
  at::Tensor total_norm;
  Health health;
};

/// Dtypes may be mixed. Names appear in the health.
RLGUARD_API TensorScan scan_tensors(const NamedTensors& tensors, const GuardOptions& options = {});

struct ClipOptions {
  std::string on_nonfinite = "guard";
  /// Give one only where each of its ranks holds other parameters, or other parts of them.
  Group group = {};
  /// The indices of the parameters that an earlier rank holds too, and counts.
  std::vector<int64_t> copies = {};
};

/// Scales the gradients down to a joint norm of `max_norm`, and gives the norm they had. With a bad
/// gradient the norm is NaN, all gradients become 0 unless the policy is "propagate" or "raise",
/// and the health names it.
RLGUARD_API Reduced clip_grad_norm_(const NamedTensors& parameters, double max_norm,
                                    const ClipOptions& options = {});

}  // namespace rlguard
