#pragma once

#include "rlguard/types.h"

namespace rlguard {

struct LogRatioOptions {
  std::optional<double> clamp = 20.0;  ///< `std::nullopt`: no clamp.
  std::string on_nonfinite = "guard";
  Offsets offsets = std::nullopt;
};

/// `log_p - log_q` within +-clamp, and 0 where not used. Differentiable in both.
RLGUARD_API Guarded masked_log_ratio(const at::Tensor& log_p, const at::Tensor& log_q,
                                     const Mask& mask = {}, const LogRatioOptions& options = {});

}  // namespace rlguard
