// The naive formulas of the rest of a training step. Of an options struct they read only the
// numbers and names; its tensors are among the problem's arguments.
#pragma once

#include "laws/references.h"
#include "rlguard/advantages.h"
#include "rlguard/losses.h"
#include "rlguard/rollout.h"

namespace rlguard::test::reference {

/// The arguments are the log-probs, the old ones unless on policy, the advantages and any weights.
Answer policy_loss(const Problem& problem, const PolicyLossOptions& options, bool on_policy);
Answer kl_estimate(const Problem& problem, const KlOptions& options);
Answer value_loss(const Problem& problem, const ValueLossOptions& options);
Answer aggregate(const Problem& problem, const AggregateOptions& options);
/// Row k is paired with row k + `pairs`, if there is one.
Answer preference_loss(const Problem& problem, const PreferenceLossOptions& options, size_t pairs);

/// Which inputs a recursion has. Those that are tensors follow the rewards in this order.
struct ScanInputs {
  bool values = false;
  bool log_probs = false;  ///< And the behavior's.
  bool next_values = false;
  bool bootstrap = false;
  Flags flags;
  bool retrace = false;
  std::optional<int64_t> steps = std::nullopt;
};

/// V-trace if there are log-probs, and otherwise GAE.
Answer scan(const Problem& problem, const VtraceOptions& options, const ScanInputs& inputs);

Answer rollout_correction(const Problem& problem, const RolloutCorrectionOptions& options);
Answer rollout_metrics(const Problem& problem, const RolloutMetricsOptions& options);

Answer log1mexp(const Problem& problem);
/// Of one position's arguments.
using Density = Entry (*)(const std::vector<Real>&);
Answer density(const Problem& problem, Density formula, bool summed);
Entry tanh_normal_log_prob(const std::vector<Real>& arguments);
Entry normal_log_prob(const std::vector<Real>& arguments);
Entry normal_entropy(const std::vector<Real>& arguments);
Entry normal_kl(const std::vector<Real>& arguments);

}  // namespace rlguard::test::reference
