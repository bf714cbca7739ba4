// Losses: one fused pass forward and one backward. Only the first argument gets a gradient.
//
// `reduction` is "token_mean", "seq_mean_token_mean", "seq_mean_token_sum", "sum" or "none", and
// `denominator` replaces its count of tokens or rows.
#pragma once

#include "rlguard/types.h"

namespace rlguard {

struct Loss {
  at::Tensor value;
  at::Tensor valid;  ///< Defined only with `reduction = "none"`.
  Metrics metrics;
  Health health;
};

struct PolicyLossOptions {
  std::string kind = "ppo";  ///< Or "gspo", "cispo", "sapo", "gmpo", "reinforce".
  double clip_low = 0.2;
  double clip_high = 0.2;
  std::optional<double> dual_clip = std::nullopt;  ///< Caps the ratio where the advantage is < 0.
  std::optional<at::Tensor> weights = std::nullopt;
  /// By default "seq_mean_token_mean" for GSPO, SAPO and GMPO, and "token_mean" for the others.
  std::optional<std::string> reduction = std::nullopt;
  NumberOrTensor denominator = {};
  std::optional<double> clamp = 20.0;  ///< On the log-ratio; `std::nullopt`: no clamp.
  double tau_pos = 1.0;                ///< SAPO's temperature where the advantage is > 0...
  double tau_neg = 1.05;               ///< ... and elsewhere.
  std::string on_nonfinite = "guard";
  Offsets offsets = std::nullopt;
};

/// A policy-gradient loss; with no `old_log_probs`, on-policy. `advantages` and `weights` hold a
/// value per token or per row. The metrics are `pg_clipfrac`, `pg_clipfrac_lower` and `ppo_kl`.
RLGUARD_API Loss policy_loss(const at::Tensor& log_probs,
                             const std::optional<at::Tensor>& old_log_probs,
                             const at::Tensor& advantages, const Mask& mask = {},
                             const PolicyLossOptions& options = {});

struct KlOptions {
  /// "k1" or "kl", "abs", "k2" or "mse", "k3" or "low_var_kl". A final "+" means straight-through.
  std::string kind = "k3";
  std::optional<double> cap = std::nullopt;  ///< On each token's estimate.
  bool straight_through = false;             ///< The gradient of k2, whatever the kind and the cap.
  std::optional<std::string> reduction = std::nullopt;
  NumberOrTensor denominator = {};
  double clamp = 20.0;  ///< On k3's log-ratio.
  std::string on_nonfinite = "guard";
  Offsets offsets = std::nullopt;
};

/// An estimate of KL(policy || reference) from the sampled tokens. k3 is never negative.
RLGUARD_API Loss kl_estimate(const at::Tensor& log_probs, const at::Tensor& ref_log_probs,
                             const Mask& mask = {}, const KlOptions& options = {});

struct ValueLossOptions {
  std::optional<double> clip = 0.5;  ///< `std::nullopt`: plain squared error.
  std::optional<std::string> reduction = std::nullopt;
  NumberOrTensor denominator = {};
  std::string on_nonfinite = "guard";
  Offsets offsets = std::nullopt;
};

/// Half the larger squared error of the value and the clipped value. The metric is `vf_clipfrac`.
RLGUARD_API Loss value_loss(const at::Tensor& values, const at::Tensor& old_values,
                            const at::Tensor& returns, const Mask& mask = {},
                            const ValueLossOptions& options = {});

struct AggregateOptions {
  std::optional<std::string> reduction = std::nullopt;
  NumberOrTensor denominator = {};
  std::string on_nonfinite = "guard";
  Offsets offsets = std::nullopt;
};

/// Reduces a per-token loss of the caller's own.
RLGUARD_API Loss aggregate(const at::Tensor& x, const Mask& mask = {},
                           const AggregateOptions& options = {});

}  // namespace rlguard
