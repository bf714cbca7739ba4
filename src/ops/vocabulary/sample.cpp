#include <fmt/format.h>

#include <cmath>

#include "generated/vocabulary.h"
#include "rlguard/math/formulas/vocabulary/sample.h"
#include "runtime/logit_rows.h"

namespace rlguard::ops {
namespace {

Job sampling_job(const SampleCall& call) {
  const Input& logits = call.logits;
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
  job.row_outputs.append({token, log_prob});
  const at::Tensor health = run<math::PlanDraws>(job, params);
  const bool wide = has_float64({job.inputs[0], job.row_inputs[0]});
  return {token, log_prob.to(wide ? at::kDouble : at::kFloat), job.row_used, health};
}

}  // namespace rlguard::ops
