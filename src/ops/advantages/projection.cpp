#include "rlguard/math/formulas/advantages/projection.h"

#include "generated/advantages.h"
#include "rlguard/math/logits.h"
#include "runtime/logit_rows.h"

namespace rlguard::ops {
namespace {

/// `job` has the inputs of math::SplitMass.
template <class C>
Tensors project(const C& call, Job job, const c10::SymInt& atoms) {
  if (call.high <= call.low) call.refuse("high", "be greater than low", c10::str(call.high));
  const at::ScalarType dtype = has_float64(job.inputs) ? at::kDouble : at::kFloat;
  const math::Policy policy = job.guard.policy;
  job.guard.policy = math::Policy::kSkipRow;
  // A place among the atoms has only as many digits left for its weights as it does not need
  // itself.
  job.float64 = dtype == at::kDouble || can_widen_sums(job);
  job.row_used = per_row(job, at::kBool);
  c10::SymDimVector sizes = row_sizes(job);
  sizes.push_back(atoms);
  const at::Tensor value = new_tensor(job.data(), sizes, dtype);
  if (value.is_meta()) return {value, job.row_used, run<math::SplitMass>(job)};

  const auto last = static_cast<double>(value.size(-1) - 1);
  job.outputs = {per_position(job.data(), at::kLong), per_position(job.data(), dtype),
                 per_position(job.data(), dtype)};
  if (policy == math::Policy::kPropagate) job.row_kept = per_row(job, at::kBool);
  const at::Tensor health =
      run<math::SplitMass>(job, {call.low, (call.high - call.low) / last, last});
  add_along_rows(value.zero_(), job.outputs[0], job.outputs[1]);
  add_along_rows(value.slice(-1, 1), job.outputs[0], job.outputs[2]);
  if constexpr (std::is_same_v<C, CategoricalProjectionCall>) {
    // `probs` need not add up to 1.
    row_of(health, kernels::kSaturated).add_(value.gt(largest_of(dtype)).count_nonzero());
    value.clamp_max_(largest_of(dtype));
  }
  if (job.row_kept.defined())
    value.masked_fill_(job.row_kept.ne(job.row_used).unsqueeze(-1), math::kNan);
  return {value, job.row_used, health};
}

}  // namespace

Tensors forward(const TwoHotCall& call) {
  if (call.atoms < 2 || call.atoms > math::kLargestVocabulary)
    call.refuse("atoms", "be from 2 to 16777216", std::to_string(call.atoms));
  const at::Tensor& x = call.x.tensor;
  c10::SymDimVector sizes(x.sym_sizes());
  sizes.push_back(1);
  const at::Tensor certain = x.is_meta() ? new_tensor(x, sizes, at::kFloat)
                                         : x.new_ones({}, at::kFloat).expand_symint(sizes);
  return project(call,
                 {.guard = call.guard(),
                  .mask = call.mask(call.x),
                  .inputs = {{certain}, call.x, constant(0)}},
                 call.atoms);
}

Tensors forward(const CategoricalProjectionCall& call) {
  const Input probs = call.as_logits(call.probs);
  const c10::SymInt atoms = probs.tensor.sym_size(-1);
  if (atoms.maybe_as_int().value_or(2) < 2)
    call.refuse("probs", "hold at least 2 atoms", "shape " + shape_text(probs.tensor));
  const auto per_row = [&](const Input& x) {
    return row_setting(call, {x.name, std::nullopt, x.tensor}, Kinds::kNumeric, 0, probs);
  };
  return project(call,
                 {.guard = call.guard(),
                  .mask = call.mask(probs, true),
                  .inputs = {probs, per_row(call.rewards), per_row(call.discounts)}},
                 atoms);
}

}  // namespace rlguard::ops
