// The gap between the trainer's log-probs and the rollout engine's. Nothing here has a gradient.
#pragma once

#include <utility>
#include <vector>

#include "rlguard/types.h"

namespace rlguard {

/// Drops the tokens or rows whose statistic is out of bounds.
struct RejectionRule {
  /// "token_", "seq_sum_" or "seq_mean_" and then "k1", "k2" or "k3"; "seq_max_k2"; "seq_max_k3".
  std::string name;
  double high;                               ///< For k1, a bound on the ratio rollout / trainer...
  std::optional<double> low = std::nullopt;  ///< ... which is 1 / high by default.
};

struct RolloutCorrectionOptions {
  std::string level = "token";  ///< Or "sequence".
  std::optional<double> cap = 2.0;
  std::optional<double> floor = std::nullopt;
  /// Weights outside it become 0, and `cap` and `floor` are not applied.
  std::optional<std::pair<double, double>> band = std::nullopt;
  bool normalize = false;  ///< Divides the weights by their mean.
  std::vector<RejectionRule> reject = {};
  std::optional<double> veto = std::nullopt;  ///< Drops a row that holds a ratio below this.
  double clamp = 20.0;
  std::string on_nonfinite = "guard";
  Offsets offsets = std::nullopt;
  Group group = {};  ///< Over the positions of all its ranks.
};

struct RolloutCorrection {
  at::Tensor value;  ///< The importance weights.
  at::Tensor valid;  ///< The mask to train on: used, not rejected and not vetoed.
  Metrics metrics;
  Health health;
};

RLGUARD_API RolloutCorrection rollout_correction(const at::Tensor& log_probs,
                                                 const at::Tensor& rollout_log_probs,
                                                 const Mask& mask = {},
                                                 const RolloutCorrectionOptions& options = {});

struct RolloutMetricsOptions {
  std::optional<double> veto = std::nullopt;  ///< Adds the two veto metrics.
  double clamp = 20.0;
  std::string on_nonfinite = "guard";
  Offsets offsets = std::nullopt;
  Group group = {};  ///< Over the positions of all its ranks.
};

struct RolloutMetrics {
  Metrics metrics;
  Health health;
};

/// Every drift metric, under verl's names, from one read of the data.
RLGUARD_API RolloutMetrics rollout_metrics(const at::Tensor& log_probs,
                                           const at::Tensor& rollout_log_probs,
                                           const Mask& mask = {},
                                           const RolloutMetricsOptions& options = {});

}  // namespace rlguard
