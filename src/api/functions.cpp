// The public functions: each packs its options for an operator, and names the results.
#include <ATen/ops/stack.h>

#include "api/dispatch.h"
#include "ops/tensor_list.h"
#include "rlguard/rlguard.h"

namespace rlguard {

using api::call;
using api::guarded;
using api::optional;
using api::reduced;

namespace {

std::vector<at::Tensor> call_temperature(const char* name, const at::Tensor& logits,
                                         const NumberOrTensor& temperature,
                                         const GuardOptions& options) {
  if (const auto number = temperature.number()) {
    return call(name, "number", {logits, *number, options.on_nonfinite});
  }
  return call(name, {logits, temperature.tensor().value_or(at::Tensor()), options.on_nonfinite});
}

Guarded call_groups(const char* overload, const at::Tensor& scores, c10::IValue groups,
                    const GroupNormalizeOptions& o) {
  return guarded(call("group_normalize", overload,
                      {scores, std::move(groups), o.baseline, o.scale, o.eps, o.on_nonfinite}));
}

}  // namespace

std::map<std::string, double> to_numbers(const Metrics& metrics) {
  std::map<std::string, double> numbers;
  if (metrics.empty()) return numbers;
  std::vector<at::Tensor> values;
  for (const auto& [name, value] : metrics) {
    TORCH_CHECK_VALUE(value.dim() == 0, "to_numbers: ", name,
                      " must be a 0-dim tensor, but got shape ", value.sizes());
    values.push_back(value.detach().to(ops::widest_dtype(value.device())));
  }
  const at::Tensor host = at::stack(values).cpu().to(at::kDouble);
  const double* next = host.const_data_ptr<double>();
  for (const auto& [name, value] : metrics) numbers.emplace(name, *next++);
  return numbers;
}

Guarded masked_log_ratio(const at::Tensor& log_p, const at::Tensor& log_q, const Mask& mask,
                         const LogRatioOptions& options) {
  return guarded(call("masked_log_ratio", {log_p, log_q, optional(mask), options.clamp,
                                           options.on_nonfinite, optional(options.offsets)}));
}

Guarded apply_temperature(const at::Tensor& logits, const NumberOrTensor& temperature,
                          const GuardOptions& options) {
  return guarded(call_temperature("apply_temperature", logits, temperature, options));
}

Guarded apply_temperature_(const at::Tensor& logits, const NumberOrTensor& temperature,
                           const GuardOptions& options) {
  const auto results = call_temperature("apply_temperature_", logits, temperature, options);
  return {logits, results[0], Health(results[1])};
}

Guarded l2_normalize(const at::Tensor& x, const Mask& mask, const L2NormalizeOptions& options) {
  return guarded(call("l2_normalize", {x, optional(mask), options.dim, options.on_nonfinite,
                                       optional(options.offsets)}));
}

at::Tensor normc_(const at::Tensor& weight, double std, const NormcOptions& options) {
  call("normc_", {weight, std, options.generator});
  return weight;
}

Guarded whiten(const at::Tensor& x, const Mask& mask, const WhitenOptions& options) {
  return guarded(call(
      "whiten", {x, optional(mask), options.dim, options.eps, options.correction, options.center,
                 options.on_nonfinite, optional(options.offsets), options.group.name()}));
}

Guarded group_normalize(const at::Tensor& scores, int64_t groups,
                        const GroupNormalizeOptions& options) {
  return call_groups("size", scores, groups, options);
}

Guarded group_normalize(const at::Tensor& scores, const at::Tensor& groups,
                        const GroupNormalizeOptions& options) {
  return call_groups("", scores, groups, options);
}

Stats masked_stats(const at::Tensor& x, const Mask& mask, const StatsOptions& options) {
  const auto r =
      call("masked_stats", {x, optional(mask), options.dim, options.correction,
                            options.on_nonfinite, optional(options.offsets), options.group.name()});
  return {r[6], r[0], r[1], r[2], r[3], r[4], r[5], Health(r[7]), options.correction};
}

Reduced masked_mean(const at::Tensor& x, const Mask& mask, const MeanOptions& options) {
  return reduced(call("masked_mean", {x, optional(mask), options.dim, options.on_nonfinite,
                                      optional(options.offsets), options.group.name()}));
}

Reduced pearson(const at::Tensor& x, const at::Tensor& y, const Mask& mask,
                const PearsonOptions& options) {
  return reduced(
      call("pearson", {x, y, optional(mask), options.on_nonfinite, options.group.name()}));
}

Screened screen(const std::vector<at::Tensor>& tensors, const Mask& mask,
                const ScreenOptions& options) {
  const auto results =
      call("screen", {tensors, optional(mask), options.on_nonfinite, optional(options.offsets)});
  return {results[0], Health(results[1])};
}

Guarded log1mexp(const at::Tensor& x, const Mask& mask, const GuardOptions& options) {
  return guarded(call("log1mexp", {x, optional(mask), options.on_nonfinite}));
}

Guarded tanh_normal_log_prob(const at::Tensor& u, const NumberOrTensor& loc,
                             const NumberOrTensor& scale, const Mask& mask,
                             const GuardOptions& options) {
  return guarded(call("tanh_normal_log_prob", {u, api::as_tensor(loc, u), api::as_tensor(scale, u),
                                               optional(mask), options.on_nonfinite}));
}

}  // namespace rlguard
