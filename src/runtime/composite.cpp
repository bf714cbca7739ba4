#include "runtime/composite.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/where.h>

#include "backends/portable/lanes.h"
#include "core/tensors.h"

namespace rlguard::ops {

Composite::Composite(Job job, Domain domain, int behavior_input) : job_(std::move(job)) {
  const at::Tensor& data = job_.data();
  if (job_.offsets.defined()) rows_ = rows_of_positions(job_.offsets, data.numel());
  const portable::ConstantScope constants(data.options().dtype(compute_dtype(job_)));
  const at::Tensor kept = aligned({job_.mask, nullptr, 1}).ne(0).expand_as(data);
  used_ = kept;
  for (int k = 0; k < std::ssize(job_.inputs); ++k) {
    portable::Lanes x = aligned(job_.inputs[k]).detach();
    if (k == behavior_input) x = math::without_stand_in(x, portable::Lanes(stand_in_of(job_, k)));
    used_ = used_.logical_and(math::in_domain(domain(k), x).tensor);
  }
  if (job_.guard.policy == math::Policy::kSkipRow)
    used_ = used_.logical_and(spread(row_sums(kept.ne(used_).to(at::kLong))).eq(0));
}

at::Tensor Composite::aligned(const Input& input) const {
  const at::Tensor& data = job_.data();
  if (!input.tensor.defined()) return data.new_full({}, input.fill, compute_dtype(job_));
  at::Tensor x = input.tensor.to(compute_dtype(job_));
  if (input.per_row) return spread(x.flatten());
  while (x.dim() < data.dim()) x = x.unsqueeze(-1);
  return x;
}

at::Tensor Composite::read(const Input& input, double fill) const {
  return at::where(used_, aligned(input), fill);
}

at::Tensor Composite::row_sums(const at::Tensor& x) const {
  if (!rows_.defined()) return x.sum(-1, true);
  return x.new_zeros({job_.offsets.numel() - 1}).index_add(0, rows_, x);
}

at::Tensor Composite::spread(const at::Tensor& rows) const {
  return rows_.defined() ? rows.index_select(0, rows_) : rows;
}

at::Tensor Composite::row_means(const at::Tensor& x) const {
  return spread(row_sums(x).div(row_sums(used()).clamp_min(1)));
}

at::Tensor scaled_gradient(const at::Tensor& unit, const at::Tensor& incoming) {
  if (!unit.defined() || !incoming.defined()) return unit;
  return unit.mul(at::where(unit.ne(0), incoming, 0));
}

at::Tensor rows_of_positions(const at::Tensor& offsets, int64_t positions) {
  return at::searchsorted(offsets.slice(0, 1, -1), at::arange(positions, offsets.options()), false,
                          true);
}

}  // namespace rlguard::ops
