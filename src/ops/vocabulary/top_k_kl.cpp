#include "rlguard/math/formulas/vocabulary/top_k_kl.h"

#include <ATen/ops/where.h>

#include "generated/vocabulary.h"
#include "rlguard/math/formulas/vocabulary/token_log_probs.h"
#include "runtime/faults.h"
#include "runtime/health.h"
#include "runtime/logit_rows.h"

namespace rlguard::ops {
namespace {

enum TopKState : uint8_t { kHigh, kSum, kMass, kLive, kTopKFields };

Job student_job(const TopKKlCall& call) {
  const at::Tensor &logits = call.logits.tensor, &tokens = call.teacher_tokens.tensor;
  const int64_t rows = logits.dim() - 1;
  if (tokens.dim() != logits.dim() ||
      tokens.sym_sizes().slice(0, rows) != logits.sym_sizes().slice(0, rows)) {
    call.refuse_shape(call.teacher_tokens, "hold a row of ids for each row of", call.logits);
  }
  if (logits.sym_size(-1) == 0)
    call.refuse("logits", "hold at least one token", "shape " + shape_text(logits));
  return {.guard = call.guard(),
          .float64 = has_float64({call.logits, call.teacher_log_probs}),
          .mask = call.mask(call.logits, true),
          .inputs = {call.logits}};
}

at::Tensor within_vocabulary(const TopKKlCall& call) {
  return call.teacher_tokens.tensor.to(at::kLong).clamp(0, call.logits.tensor.size(-1) - 1);
}

}  // namespace

Tensors forward(const TopKKlCall& call) {
  const Job whole = student_job(call);
  const at::Tensor& logits = whole.data();
  const double largest = largest_of(logits.scalar_type());
  const at::Tensor value = per_row(whole, compute_dtype(whole)), valid = per_row(whole, at::kBool);
  const at::Tensor state = stacked_per_row(whole, kTopKFields);
  if (logits.is_meta()) return {value, valid, run<math::Normalizers<1>>(whole), state};

  Job student = whole;
  student.whole = &whole;
  student.guard.raises = false;
  student.row_used = per_row(whole, at::kBool);
  student.row_outputs = {state[kHigh], state[kSum]};
  const at::Tensor first = run<math::Normalizers<1>>(student, {largest});

  Job listed{.guard = {whole.guard.operation, whole.guard.policy, whole.guard.raises},
             .float64 = whole.float64,
             .mask = student.row_used,
             .inputs = {call.teacher_log_probs,
                        call.teacher_tokens,
                        {logits.gather(-1, within_vocabulary(call))}},
             .row_inputs = {{state[kHigh]}, {state[kSum]}},
             .row_outputs = {value, state[kMass], state[kLive]},
             .row_used = valid};
  const Job labelled = listed;
  listed.whole = &labelled;
  listed.guard.raises = false;
  const at::Tensor second =
      run<math::TopKKl>(listed, {largest, static_cast<double>(logits.size(-1))});

  // Both passes count the same rows.
  const at::Tensor health = add_healths(first, second);
  health[kernels::kKept].copy_(first[kernels::kKept]);
  for (const int word : {kernels::kUsed, kernels::kEmptyRows}) health[word].copy_(second[word]);
  raise_if_asked(whole.guard, health);
  return {value, valid, health, state};
}

/// The gradient is the teacher's mass times the student's probabilities, less the teacher's.
Tensors backward(const TopKKlCall& call) {
  Job job = student_job(call);
  const at::Tensor gradient = call.gradient_for(0, call.logits), &state = call.saved(0);
  if (gradient.is_meta()) return {gradient};
  if (!call.gradient(0).tensor.defined()) return {gradient.zero_()};
  keep_rows_with_gradient(job, state[kLive]);
  const at::Tensor against = call.gradient(0).tensor.neg();
  const auto vocabulary = static_cast<double>(gradient.size(-1));
  // As for the log-prob of a token beyond the last.
  job.row_inputs = {constant(vocabulary), {state[kHigh]}, constant(1),
                    {state[kSum]},        constant(0),    {against.mul(state[kMass])},
                    constant(0)};
  run_gradient<math::TokenLogProbsGradient>(job, {largest_of(gradient.scalar_type())}, {gradient});

  const at::Tensor probs = call.teacher_log_probs.tensor.to(compute_dtype(job)).clamp_max(0).exp();
  const at::Tensor counts =
      call.teacher_tokens.tensor.ge(0).logical_and(state[kLive].gt(0).unsqueeze(-1));
  const at::Tensor pulls = at::where(counts, probs.mul(against.unsqueeze(-1)), 0);
  return {gradient.scatter_add_(-1, within_vocabulary(call), pulls.to(gradient.scalar_type()))};
}

}  // namespace rlguard::ops
