// Log-probabilities. Since 0 would mean certainty, a skipped position is NaN, with zero gradient.
#pragma once

#include "rlguard/types.h"

namespace rlguard {

/// log(1 - e^x) for x < 0. Differentiable.
RLGUARD_API Guarded log1mexp(const at::Tensor& x, const Mask& mask = {},
                             const GuardOptions& options = {});

/// The log-density of tanh(u) for each element, where u is drawn from Normal(loc, scale).
/// `loc` and `scale` broadcast to the shape of `u`. Differentiable in all three.
RLGUARD_API Guarded tanh_normal_log_prob(const at::Tensor& u, const NumberOrTensor& loc,
                                         const NumberOrTensor& scale, const Mask& mask = {},
                                         const GuardOptions& options = {});

}  // namespace rlguard
