// The public functions of a training step: losses, advantages and rollout correction.
#include "api/dispatch.h"
#include "ops/metric_names.h"
#include "ops/rejection_format.h"
#include "rlguard/rlguard.h"

namespace rlguard {

using api::call;
using api::optional;

namespace {

using Arguments = std::vector<c10::IValue>;

/// `chosen` tells, for each option that has metrics of its own, whether it was set.
Metrics named(const char* operation, const at::Tensor& values,
              const std::map<std::string, bool>& chosen = {}) {
  Metrics metrics;
  int64_t k = 0;
  for (const std::string& name : ops::metric_names(operation)) {
    const size_t mark = name.find('?');
    if (mark == std::string::npos || chosen.at(name.substr(mark + 1)))
      metrics.emplace(name.substr(0, mark), values[k]);
    ++k;
  }
  return metrics;
}

/// The arguments that all losses share stand between `leading` and `trailing`, and after them.
template <class Options>
Loss call_loss(const char* name, Arguments leading, const Arguments& trailing, const Options& o) {
  leading.insert(leading.end(),
                 {o.reduction, o.denominator.number(), optional(o.denominator.tensor())});
  leading.insert(leading.end(), trailing.begin(), trailing.end());
  leading.insert(leading.end(), {o.on_nonfinite, optional(o.offsets)});
  const auto r = call(name, std::move(leading));
  return {r[0], o.reduction == "none" ? r[1] : at::Tensor(), named(name, r[2]), Health(r[3])};
}

Advantages advantages_of(const std::vector<at::Tensor>& r) {
  return {r[0], r[1], r[2], Health(r[3])};
}

}  // namespace

Loss policy_loss(const at::Tensor& log_probs, const std::optional<at::Tensor>& old_log_probs,
                 const at::Tensor& advantages, const Mask& mask, const PolicyLossOptions& options) {
  return call_loss(
      "policy_loss",
      {log_probs, optional(old_log_probs), advantages, optional(mask), options.kind,
       options.clip_low, options.clip_high, options.dual_clip, optional(options.weights)},
      {options.clamp, options.tau_pos, options.tau_neg}, options);
}

Loss kl_estimate(const at::Tensor& log_probs, const at::Tensor& ref_log_probs, const Mask& mask,
                 const KlOptions& options) {
  return call_loss("kl_estimate",
                   {log_probs, ref_log_probs, optional(mask), options.kind, options.cap,
                    options.straight_through},
                   {c10::IValue(options.clamp)}, options);
}

Loss value_loss(const at::Tensor& values, const at::Tensor& old_values, const at::Tensor& returns,
                const Mask& mask, const ValueLossOptions& options) {
  return call_loss("value_loss", {values, old_values, returns, optional(mask), options.clip}, {},
                   options);
}

Loss aggregate(const at::Tensor& x, const Mask& mask, const AggregateOptions& options) {
  return call_loss("aggregate", {x, optional(mask)}, {}, options);
}

Advantages gae(const at::Tensor& rewards, const at::Tensor& values, const Mask& mask,
               const GaeOptions& options) {
  return advantages_of(
      call("gae", {rewards, values, optional(mask), options.gamma, options.lam,
                   optional(options.done), optional(options.terminated),
                   optional(options.next_values), api::as_tensor(options.bootstrap, rewards),
                   options.dim, options.on_nonfinite, optional(options.offsets)}));
}

Advantages discounted_returns(const at::Tensor& rewards, const Mask& mask,
                              const ReturnsOptions& options) {
  return advantages_of(
      call("discounted_returns", {rewards, optional(mask), options.gamma, optional(options.done),
                                  api::as_tensor(options.bootstrap, rewards), options.dim,
                                  options.on_nonfinite, optional(options.offsets)}));
}

Advantages vtrace(const at::Tensor& rewards, const at::Tensor& values, const at::Tensor& log_probs,
                  const at::Tensor& behavior_log_probs, const Mask& mask,
                  const VtraceOptions& options) {
  return advantages_of(call(
      "vtrace", {rewards, values, log_probs, behavior_log_probs, optional(mask), options.gamma,
                 options.lam, options.rho_bar, options.c_bar, options.rho_pg_bar,
                 optional(options.done), optional(options.terminated),
                 optional(options.next_values), api::as_tensor(options.bootstrap, rewards),
                 options.dim, options.clamp, options.on_nonfinite, optional(options.offsets)}));
}

RolloutCorrection rollout_correction(const at::Tensor& log_probs,
                                     const at::Tensor& rollout_log_probs, const Mask& mask,
                                     const RolloutCorrectionOptions& options) {
  std::vector<std::string> rules;
  std::vector<double> bounds;
  for (const RejectionRule& rule : options.reject) {
    rules.push_back(rule.name);
    bounds.insert(bounds.end(), {rule.low.value_or(ops::kNoLowBound), rule.high});
  }
  const c10::IValue band =
      options.band ? c10::IValue(std::vector<double>{options.band->first, options.band->second})
                   : c10::IValue();
  const auto r =
      call("rollout_correction",
           {log_probs, rollout_log_probs, optional(mask), options.level, options.cap, options.floor,
            band, options.normalize, rules, bounds, options.veto, options.clamp,
            options.on_nonfinite, optional(options.offsets), options.group.name()});
  const std::map<std::string, bool> chosen{{"normalize", options.normalize},
                                           {"band", options.band.has_value()},
                                           {"reject", !rules.empty()},
                                           {"veto", options.veto.has_value()}};
  return {r[0], r[1], named("rollout_correction", r[2], chosen), Health(r[3])};
}

RolloutMetrics rollout_metrics(const at::Tensor& log_probs, const at::Tensor& rollout_log_probs,
                               const Mask& mask, const RolloutMetricsOptions& options) {
  const auto r = call("rollout_metrics",
                      {log_probs, rollout_log_probs, optional(mask), options.veto, options.clamp,
                       options.on_nonfinite, optional(options.offsets), options.group.name()});
  return {named("rollout_metrics", r[0], {{"veto", options.veto.has_value()}}), Health(r[1])};
}

}  // namespace rlguard
