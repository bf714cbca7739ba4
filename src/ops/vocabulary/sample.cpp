#include <ATen/ops/where.h>
#include <fmt/format.h>

#include <cmath>

#include "backends/common/draws.h"
#include "generated/vocabulary.h"
#include "ops/vocabulary/support.h"
#include "runtime/logit_rows.h"

namespace rlguard::ops {
namespace {

Job sampling_job(const SampleCall& call) {
  Input logits = call.logits;
  const Support support(call, call.support, call.support_offsets, logits);
  if (support.is_given() && !logits.tensor.is_meta())
    logits.tensor = at::where(support.mask(), logits.tensor, -math::kInfinity);
  const Input temperature = row_setting(call, call.temperature, Kinds::kNumeric, 1, logits);
  const Input top_k = row_setting(call, call.top_k, Kinds::kInteger, 0, logits);
  if (std::floor(top_k.fill) != top_k.fill)
    call.refuse("top_k", "be a whole number of at least -1", fmt::format("{}", top_k.fill));
  Input top_p = row_setting(call, call.top_p, Kinds::kNumeric, 1, logits);
  top_p.fill = std::max(top_p.fill, math::kSmallestNormal<float>);
  const Input min_p = row_setting(call, call.min_p, Kinds::kNumeric, 0, logits);
  Guard guard = call.guard();
  // A bad row's log-prob is NaN under every policy, and its token never is.
  guard.policy = math::Policy::kSkip;
  return {.guard = guard,
          .float64 = has_float64(logits) || needs_float64(temperature),
          .inputs = {logits},
          .row_inputs = {temperature, top_k, top_p, min_p},
          .draws = true};
}

math::SampleParams read_params(const SampleCall& call, const at::Tensor& logits) {
  if (logits.sym_size(-1) == 0)
    call.refuse("logits", "hold at least one token", "shape " + shape_text(logits));
  const int64_t fallback = call.fallback_token;
  const auto vocabulary = logits.sym_size(-1).maybe_as_int().value_or(math::kLargestVocabulary);
  if (fallback < 0 || fallback >= vocabulary) {
    call.refuse("fallback_token", fmt::format("be from 0 to {}", vocabulary - 1),
                std::to_string(fallback));
  }
  return {largest_of(logits.scalar_type()), static_cast<double>(vocabulary),
          static_cast<double>(fallback)};
}

/// `drawn` is the job that has just run.
at::Tensor kept_tokens(const Job& drawn, const math::SampleParams& params) {
  at::Tensor kept = per_position(drawn.data(), at::kBool);
  if (kept.is_meta()) return kept;
  Job job{.guard = {.reports = false},
          .float64 = drawn.float64,
          .inputs = drawn.inputs,
          .outputs = {kept}};
  for (int k = 0; k < math::kDrawFields; ++k) job.row_inputs.push_back({drawn.row_outputs[k]});
  job.row_inputs.push_back({drawn.row_outputs[kernels::kFloorOutput]});
  run<math::KeptTokens>(job, params);
  // A greedy row keeps its token alone.
  return kept.scatter_(-1, drawn.row_outputs[kernels::kTokenOutput].unsqueeze(-1),
                       drawn.row_used.unsqueeze(-1));
}

}  // namespace

Tensors forward(const SampleCall& call) {
  Job job = sampling_job(call);
  const math::SampleParams params = read_params(call, job.data());
  const std::optional<at::Generator>& generator = call.generator;
  if (generator && !job.data().is_meta() &&
      generator->device().type() != job.data().device().type()) {
    call.refuse("generator",
                fmt::format("be on the device of logits ({})", job.data().device().str()),
                generator->device().str());
  }
  job.row_used = per_row(job, at::kBool);
  add_row_state(job, math::kDrawFields);
  const at::Tensor token = per_row(job, at::kLong), random = per_row(job, at::kLong);
  const at::Tensor log_prob = per_row(job, compute_dtype(job));
  // One number for every row, so that no row's draw depends on what the others hold.
  if (!random.is_meta()) random.random_(0, math::kRandomRange, generator);
  job.row_inputs.push_back({random});
  job.row_outputs.append({token, log_prob, per_row(job, compute_dtype(job))});
  const at::Tensor health = run<math::PlanDraws>(job, params);
  const bool wide = has_float64({job.inputs[0], job.row_inputs[0]});
  return {token, log_prob.to(wide ? at::kDouble : at::kFloat), job.row_used, health,
          call.return_support ? kept_tokens(job, params) : at::Tensor()};
}

}  // namespace rlguard::ops
