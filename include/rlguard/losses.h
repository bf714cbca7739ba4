#pragma once

#include "rlguard/types.h"

namespace rlguard {

struct PolicyLossOptions {
  std::string kind = "ppo";
  double clip_low = 0.2;
  double clip_high = 0.2;
  std::optional<double> dual_clip = std::nullopt;  ///< Caps the ratio where the advantage is < 0.
  std::optional<at::Tensor> weights = std::nullopt;
  /// "token_mean" (the default), "seq_mean_token_mean", "seq_mean_token_sum", "sum" or "none".
  std::optional<std::string> reduction = std::nullopt;
  NumberOrTensor denominator = {};     ///< Replaces the local count of tokens or rows.
  std::optional<double> clamp = 20.0;  ///< On the log-ratio; `std::nullopt`: no clamp.
  std::string on_nonfinite = "skip";
};

struct Loss {
  at::Tensor value;
  at::Tensor valid;  ///< Defined only with `reduction = "none"`.
  Metrics metrics;
  Health health;
};

/// The clipped PPO objective, in one fused pass each way. Only `log_probs` gets a gradient.
/// `advantages` and `weights` hold a value per token or per row. The metrics are `pg_clipfrac`,
/// `pg_clipfrac_lower` and `ppo_kl`.
RLGUARD_API Loss policy_loss(const at::Tensor& log_probs, const at::Tensor& old_log_probs,
                             const at::Tensor& advantages, const Mask& mask = {},
                             const PolicyLossOptions& options = {});

}  // namespace rlguard
