#include "ops/logit_rows.h"

#include <cmath>

namespace rlguard::ops {

Input read_logits(const Call& call, const char* name) {
  Input logits = call.tensor(name, Kinds::kFloating);
  const at::Tensor& given = logits.tensor;
  // A symbolic size is left to the real call, so that a compiler needs no guard on it.
  if (given.dim() == 0 ||
      given.sym_size(-1).maybe_as_int().value_or(0) > math::kLargestVocabulary) {
    call.refuse(name, "have a last dimension of at most 16777216 tokens",
                "shape " + shape_text(given));
  }
  return logits;
}

Input read_row_tensor(const Call& call, const char* name, Kinds kinds, const c10::IValue& value,
                      const Input& logits) {
  Input setting = call.tensor(name, kinds, value);
  const at::Tensor& given = setting.tensor;
  const int64_t rank = logits.tensor.dim();
  if (given.dim() == 0) return setting;
  const bool column = broadcasts_over(given, logits.tensor, rank) && given.sym_size(-1) == 1;
  if (!column && !broadcasts_over(given, logits.tensor, rank - 1)) {
    call.refuse_shape(setting, "hold one value for each row of", logits);
  }
  return setting;
}

Input read_row_setting(const Call& call, const char* name, Kinds kinds, double number,
                       const Input& logits) {
  const c10::IValue& tensor = call[std::string(name) + "_tensor"];
  return tensor.isNone() ? Input{{}, name, number}
                         : read_row_tensor(call, name, kinds, tensor, logits);
}

bool needs_float64(const Input& temperature) {
  const double size = std::abs(temperature.fill);
  return has_float64(temperature) ||
         (std::isfinite(size) && size > 0 &&
          (size < math::kSmallestNormal<float> || size > math::kLargest<float>));
}

void keep_rows_with_gradient(Job& job, const at::Tensor& marks) {
  job.mask = job.guard.policy == math::Policy::kPropagate || marks.is_meta() ? marks : marks.gt(0);
  job.guard.policy = math::Policy::kSkip;
}

at::Tensor add_row_state(Job& job, int count) {
  at::Tensor state = stacked_per_row(job, count);
  for (int k = 0; k < count; ++k) job.row_outputs.push_back(state[k]);
  return state;
}

at::Tensor room_for_row_gradients(const Job& job) {
  return per_row(job, can_widen_sums(job) ? at::kDouble : compute_dtype(job));
}

void sum_row_gradients(const at::Tensor& rows, const at::Tensor& gradient) {
  const bool column = gradient.dim() > rows.dim();
  gradient.copy_((column ? rows.unsqueeze(-1) : rows).sum_to_size_symint(gradient.sym_sizes()));
}

}  // namespace rlguard::ops
