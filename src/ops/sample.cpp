#include <fmt/format.h>

#include <cmath>

#include "ops/logit_rows.h"

namespace rlguard::ops {
namespace {

Input read_setting(const Call& call, const char* name, Kinds kinds, const Range& range, double off,
                   const Input& logits) {
  return read_row_setting(call, name, kinds, call[name].isNone() ? off : call.number(name, range),
                          logits);
}

Job sampling_job(const Call& call) {
  constexpr double kLargest = math::kLargest<double>;
  constexpr Range kTopK{-1, kLargest, false, "a whole number of at least -1"};
  const Input logits = read_logits(call, "logits");
  const Input temperature = read_setting(call, "temperature", Kinds::kNumeric,
                                         {-kLargest, kLargest, false, "finite"}, 1, logits);
  const Input top_k = read_setting(call, "top_k", Kinds::kInteger, kTopK, 0, logits);
  if (std::floor(top_k.fill) != top_k.fill)
    call.refuse("top_k", fmt::format("be {}", kTopK.text), fmt::format("{}", top_k.fill));
  Input top_p = read_setting(call, "top_p", Kinds::kNumeric,
                             {0, 1, true, "greater than 0 and at most 1"}, 1, logits);
  top_p.fill = std::max(top_p.fill, math::kSmallestNormal<float>);
  const Input min_p =
      read_setting(call, "min_p", Kinds::kNumeric, {0, 1, false, "from 0 to 1"}, 0, logits);
  Guard guard = call.guard();
  // A bad row's log-prob is NaN under every policy, and its token never is.
  guard.policy = math::Policy::kSkip;
  return {.guard = guard,
          .float64 = has_float64(logits) || needs_float64(temperature),
          .inputs = {logits},
          .row_inputs = {temperature, top_k, top_p, min_p}};
}

math::SampleParams read_params(const Call& call, const at::Tensor& logits) {
  if (logits.sym_size(-1) == 0)
    call.refuse("logits", "hold at least one token", "shape " + shape_text(logits));
  const int64_t fallback = call["fallback_token"].toInt();
  const auto vocabulary = logits.sym_size(-1).maybe_as_int().value_or(math::kLargestVocabulary);
  if (fallback < 0 || fallback >= vocabulary) {
    call.refuse("fallback_token", fmt::format("be from 0 to {}", vocabulary - 1),
                std::to_string(fallback));
  }
  return {largest_of(logits.scalar_type()), static_cast<double>(vocabulary),
          static_cast<double>(fallback)};
}

Tensors sample(const Call& call) {
  Job job = sampling_job(call);
  const math::SampleParams params = read_params(call, job.data());
  const auto generator = call["generator"].toOptional<at::Generator>();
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

}  // namespace

Operators sample_operators() {
  return {{.name = "sample",
           .arguments =
               "Tensor logits, *, float? temperature=1.0, Tensor? temperature_tensor=None, "
               "float? top_k=None, Tensor? top_k_tensor=None, float? top_p=None, Tensor? "
               "top_p_tensor=None, "
               "float? min_p=None, Tensor? min_p_tensor=None, Generator? generator=None, "
               "int fallback_token=0, str on_nonfinite='guard'",
           .returns = "(Tensor value, Tensor log_prob, Tensor valid, Tensor health)",
           .kernel = sample,
           .random = true}};
}

}  // namespace rlguard::ops
