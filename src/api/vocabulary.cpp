// The public functions over a vocabulary.
#include "rlguard/vocabulary.h"

#include "api/dispatch.h"

namespace rlguard {

using api::call;
using api::optional;

namespace {

template <class Options>
TokenLogProbs call_scoring(const char* name, const char* overload,
                           std::vector<c10::IValue> arguments, const at::Tensor& tokens,
                           const Mask& mask, const std::vector<c10::IValue>& rest,
                           const Options& o) {
  arguments.insert(arguments.end(), {tokens, optional(mask), o.temperature.number().value_or(1),
                                     optional(o.temperature.tensor()), o.ignore_index, o.entropy});
  arguments.insert(arguments.end(), rest.begin(), rest.end());
  const auto r = call(name, overload, std::move(arguments));
  return {r[0], o.entropy ? r[1] : at::Tensor(), r[3], Health(r[2])};
}

Guarded call_divergence(const char* name, const at::Tensor& p_logits, const at::Tensor& q_logits,
                        const Mask& mask, const GuardOptions& options) {
  const auto r = call(name, {p_logits, q_logits, optional(mask), options.on_nonfinite});
  return {r[0], r[2], Health(r[1])};
}

}  // namespace

TokenLogProbs token_log_probs(const at::Tensor& logits, const at::Tensor& tokens, const Mask& mask,
                              const TokenLogProbsOptions& options) {
  const c10::IValue shard =
      options.shard ? c10::IValue(std::vector{options.shard->first, options.shard->second})
                    : c10::IValue();
  return call_scoring("token_log_probs", "", {c10::IValue(logits)}, tokens, mask,
                      {options.inplace_backward, options.on_nonfinite, options.group.name(), shard},
                      options);
}

TokenLogProbs linear_token_log_probs(const at::Tensor& hidden, const at::Tensor& weight,
                                     const at::Tensor& tokens, const Mask& mask,
                                     const LinearTokenLogProbsOptions& options) {
  const c10::IValue bias = optional(options.bias);
  std::vector<c10::IValue> layer{hidden, weight};
  if (!bias.isNone()) layer.push_back(bias);
  return call_scoring("linear_token_log_probs", bias.isNone() ? "" : "bias", std::move(layer),
                      tokens, mask, {options.chunk_size, options.on_nonfinite}, options);
}

Guarded categorical_kl(const at::Tensor& p_logits, const at::Tensor& q_logits, const Mask& mask,
                       const GuardOptions& options) {
  return call_divergence("categorical_kl", p_logits, q_logits, mask, options);
}

Guarded categorical_js(const at::Tensor& p_logits, const at::Tensor& q_logits, const Mask& mask,
                       const GuardOptions& options) {
  return call_divergence("categorical_js", p_logits, q_logits, mask, options);
}

Sampled sample(const at::Tensor& logits, const SampleOptions& options) {
  std::vector<c10::IValue> arguments{c10::IValue(logits)};
  for (const NumberOrTensor& setting :
       {options.temperature, options.top_k, options.top_p, options.min_p}) {
    arguments.insert(arguments.end(), {setting.number(), optional(setting.tensor())});
  }
  arguments.insert(arguments.end(),
                   {options.generator, options.fallback_token, options.on_nonfinite});
  const auto r = call("sample", std::move(arguments));
  return {r[0], r[1], r[2], Health(r[3])};
}

}  // namespace rlguard
