#include "runtime/logit_rows.h"

#include <ATen/ops/arange.h>

#include <cmath>

namespace rlguard::ops {

using Indices = c10::List<std::optional<at::Tensor>>;

Input row_setting(const Call& call, const Setting& given, Kinds kinds, double absent,
                  const Input& logits) {
  if (!given.tensor.defined()) return {{}, given.name, given.number.value_or(absent)};
  Input setting = call.tensor(given.name, kinds, given.tensor);
  const at::Tensor& values = setting.tensor;
  const int64_t rank = logits.tensor.dim();
  if (values.dim() == 0) return setting;
  const bool column = broadcasts_over(values, logits.tensor, rank) && values.sym_size(-1) == 1;
  if (!column && !broadcasts_over(values, logits.tensor, rank - 1)) {
    call.refuse_shape(setting, "hold one value for each row of", logits);
  }
  return setting;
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
  for (int k = 0; k < count; ++k) job.row_outputs.push_back(row_of(state, k));
  return state;
}

at::Tensor room_for_row_gradients(const Job& job) {
  return per_row(job, can_widen_sums(job) ? at::kDouble : compute_dtype(job));
}

void sum_row_gradients(const at::Tensor& rows, const at::Tensor& gradient) {
  const bool column = gradient.dim() > rows.dim();
  gradient.copy_((column ? rows.unsqueeze(-1) : rows).sum_to_size_symint(gradient.sym_sizes()));
}

void add_along_rows(const at::Tensor& target, const at::Tensor& index, const at::Tensor& values) {
  if (target.is_cpu() || index.numel() == 0) {
    target.scatter_add_(-1, index, values);
    return;
  }
  const at::Tensor rows = target.view({-1, target.size(-1)});
  const at::Tensor places = index.view({rows.size(0), -1});
  rows.index_put_(Indices{at::arange(rows.size(0), index.options()).unsqueeze(1), places},
                  values.view_as(places), /*accumulate=*/true);
}

void add_to_rows(const at::Tensor& target, const at::Tensor& index, const at::Tensor& rows) {
  target.is_cpu() ? target.index_add_(0, index, rows)
                  : target.index_put_(Indices{index}, rows, /*accumulate=*/true);
}

}  // namespace rlguard::ops
