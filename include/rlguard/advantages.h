// Advantages by a backward recursion along `dim`. A masked step is passed over: its reward is
// dropped, and nothing is discounted across it. By default a bad value drops its episode. None of
// these has a gradient.
#pragma once

#include "rlguard/types.h"

namespace rlguard {

struct Advantages {
  at::Tensor value;
  at::Tensor returns;  ///< The target for the value function.
  at::Tensor valid;
  Health health;
};

struct GaeOptions {
  double gamma = 1.0;
  double lam = 1.0;
  std::optional<at::Tensor> done = std::nullopt;  ///< The episode ends with this step...
  /// ... in a state of value 0. By default every end does; one that does not is a time limit, and
  /// needs `next_values`.
  std::optional<at::Tensor> terminated = std::nullopt;
  /// The value of the state after each step; by default, `values` at the next used step.
  std::optional<at::Tensor> next_values = std::nullopt;
  NumberOrTensor bootstrap = {};  ///< The value after each row's last step.
  int64_t dim = -1;               ///< 0 for time-major data.
  std::string on_nonfinite = "guard";
  Offsets offsets = std::nullopt;
};

/// Generalised advantage estimation, not whitened; `returns` is `value + values`.
RLGUARD_API Advantages gae(const at::Tensor& rewards, const at::Tensor& values,
                           const Mask& mask = {}, const GaeOptions& options = {});

struct ReturnsOptions {
  double gamma = 1.0;
  std::optional<at::Tensor> done = std::nullopt;
  NumberOrTensor bootstrap = {};
  int64_t dim = -1;
  std::string on_nonfinite = "guard";
  Offsets offsets = std::nullopt;
};

/// The discounted sum of the rewards from each step on, as both `value` and `returns`.
RLGUARD_API Advantages discounted_returns(const at::Tensor& rewards, const Mask& mask = {},
                                          const ReturnsOptions& options = {});

struct VtraceOptions {
  double gamma = 1.0;
  double lam = 1.0;
  double rho_bar = 1.0;     ///< Caps the ratio in each TD error,
  double c_bar = 1.0;       ///< in the trace,
  double rho_pg_bar = 1.0;  ///< and in the advantage.
  std::optional<at::Tensor> done = std::nullopt;
  std::optional<at::Tensor> terminated = std::nullopt;
  std::optional<at::Tensor> next_values = std::nullopt;
  NumberOrTensor bootstrap = {};
  int64_t dim = -1;
  double clamp = 20.0;
  std::string on_nonfinite = "guard";
  Offsets offsets = std::nullopt;
};

/// V-trace: `value` is the policy-gradient advantage, and `returns` the corrected value target.
RLGUARD_API Advantages vtrace(const at::Tensor& rewards, const at::Tensor& values,
                              const at::Tensor& log_probs, const at::Tensor& behavior_log_probs,
                              const Mask& mask = {}, const VtraceOptions& options = {});

}  // namespace rlguard
