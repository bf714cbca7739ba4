// The description of an operator, from which all its registrations are made.
#pragma once

#include "ops/call.h"
#include "ops/packing.h"
#include "ops/results.h"

namespace rlguard::ops {

/// Serves every device, Meta included: it checks, allocates, and hands a Job to `run`.
using Kernel = Tensors (*)(const Call&);

struct Derivative {
  /// Gives a gradient, or an undefined tensor, for each of the first `inputs` arguments. It is the
  /// operator `_<name>_backward`, and sees all the forward arguments.
  Kernel kernel = nullptr;
  int inputs = 1;
  /// An optional tensor argument that gets one more gradient, after those.
  const char* option = nullptr;
  int outputs = 1;  ///< The first results are the differentiable ones.
  int saved = 0;    ///< The last results are there for the backward pass.
  /// Backward sees the first result in place of the first argument. An in-place operator does not
  /// return the tensor that it writes, since a compiler could not then functionalise it.
  bool reads_result = false;
  /// The same gradients in ATen operations, whose own derivatives then stand for the kernel's.
  /// Without it, a second derivative is refused.
  Kernel differentiable = nullptr;
};

struct Operator {
  std::string name;  ///< With its overload, if any.
  std::string arguments;
  std::string returns;
  Kernel kernel;
  Derivative derivative = {};
  bool random = false;
};

using Operators = std::vector<Operator>;

inline constexpr const char* kGuardedResult = "(Tensor value, Tensor valid, Tensor health)";
inline constexpr const char* kReducedResult = "(Tensor value, Tensor health)";

Operators log_ratio_operators();
Operators temperature_operators();
Operators normalize_operators();
Operators statistics_operators();
Operators running_stats_operators();
Operators loss_operators();
Operators advantage_operators();
Operators rollout_operators();
Operators density_operators();
Operators screen_operators();
Operators token_log_prob_operators();
Operators linear_log_prob_operators();
Operators divergence_operators();
Operators sample_operators();
Operators gradient_operators();

/// The job of an operation that reduces `x` along its `dim` argument, or over all of it.
Job job_along_dim(const Call& call, Kinds kinds);
/// The same, where "all of it" takes in the ranks of the `group` argument.
Job job_along_dim_or_ranks(const Call& call);

}  // namespace rlguard::ops
