#include "laws/table.h"
#include "rlguard/vocabulary.h"
#include "support/tensors.h"

namespace rlguard::test {
namespace {

Argument logits(std::string name) {
  return {.name = std::move(name), .differentiable = true, .spread = 3};
}

Operation with_a_result_per_row(Operation operation) {
  operation.rows = operation.scopes = each_position;
  operation.over_vocabulary = operation.skipped_is_nan = true;
  operation.least_rank = 1;
  return operation;
}

at::Tensor tokens_for(const at::Tensor& logits) {
  const at::IntArrayRef rows = logits.sizes().slice(0, logits.dim() - 1);
  Values tokens(c10::multiply_integers(rows));
  for (int64_t row = 0; row < std::ssize(tokens); ++row)
    tokens[row] = static_cast<double>(token_of(row, logits.size(-1)));
  return from_values(tokens, at::kLong).view(rows).to(logits.device());
}

// Without `extent`, the temperature is the one in `options`.
Operation scoring_row(std::string variant, std::optional<Argument::Extent> extent,
                      const TokenLogProbsOptions& options) {
  std::vector<Argument> arguments = {logits("logits")};
  if (extent) arguments.push_back(temperatures(*extent));
  const auto run = [=](const Call& c) {
    TokenLogProbsOptions chosen = for_call(options, c);
    if (extent) chosen.temperature = c.data[1];
    const at::Tensor given = options.inplace_backward ? writable(c.data[0]) : c.data[0];
    const TokenLogProbs out = token_log_probs(given, tokens_for(given), c.mask, chosen);
    Result result{{{"value", out.value}}, out.valid, out.health};
    if (out.entropy.defined()) result.fields["entropy"] = out.entropy;
    return result;
  };
  const auto formula = [=](const Problem& p) {
    return reference::token_log_probs(
        p, extent ? std::nullopt : options.temperature.number(), options.entropy,
        options.softcap.value_or(reference::kUnbounded), options.logit_scale);
  };
  return with_a_result_per_row({.name = "token_log_probs",
                                .variant = std::move(variant),
                                .arguments = arguments,
                                .run = run,
                                .reference = formula,
                                .picks_token = true,
                                .second_derivative = SecondDerivative::kSome});
}

// Without `beta`, it is KL.
Operation divergence_row(std::string variant, std::optional<double> beta) {
  const auto run = [=](const Call& c) {
    return result_of(beta ? categorical_js(c.data[0], c.data[1], c.mask, {c.policy, *beta})
                          : categorical_kl(c.data[0], c.data[1], c.mask, {c.policy}));
  };
  const auto formula = [=](const Problem& p) {
    return beta ? reference::categorical_js(p, *beta) : reference::categorical_kl(p);
  };
  return with_a_result_per_row({.name = beta ? "categorical_js" : "categorical_kl",
                                .variant = std::move(variant),
                                .arguments = {logits("p_logits"), logits("q_logits")},
                                .run = run,
                                .reference = formula,
                                .second_derivative = SecondDerivative::kSome});
}

}  // namespace

std::vector<Operation> vocabulary_rows() {
  return {scoring_row("per_row", Argument::kPerRow, {}),
          scoring_row("in_place", std::nullopt, {.temperature = 0.7, .inplace_backward = true}),
          divergence_row("", std::nullopt), divergence_row("", 0.5)};
}

std::vector<Operation> vocabulary_variations() {
  return {
      scoring_row("no_entropy", std::nullopt, {.entropy = false}),
      scoring_row("greedy", std::nullopt, {.temperature = -1.0}),
      scoring_row("column", Argument::kColumn, {}),
      scoring_row("scaled", std::nullopt, {.temperature = 0.7, .logit_scale = 0.0625}),
      scoring_row("capped", std::nullopt,
                  {.temperature = 0.7, .inplace_backward = true, .softcap = 5, .logit_scale = 1.5}),
      divergence_row("uneven", 0.9)};
}

}  // namespace rlguard::test
