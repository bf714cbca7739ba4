#include "ops/advantages/episodes.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>

#include "rlguard/math/formulas/advantages/advantages.h"
#include "runtime/composite.h"
#include "runtime/run.h"

namespace rlguard::ops {

using math::Trace;

Episodes::Episodes(const Job& job, bool has_next_values)
    : job_(job), has_next_values_(has_next_values) {
  const at::Tensor& data = job.data();
  const int64_t steps = data.numel();
  places_ = at::arange(steps, data.options().dtype(at::kLong));
  if (job.offsets.defined()) {
    rows_ = rows_of_positions(job.offsets, steps);
  } else {
    rows_ = places_.floor_divide(data.dim() > 0 ? data.size(job.row_dim()) : 1);
  }
  const auto is_set = [&](const Input& flags) { return flat(flags).ne(0); };
  kept_ = is_set({job.mask, nullptr, 1});
  terminated_ = kept_.logical_and(is_set(job.inputs[Trace::kTerminated]));
  ends_ = kept_.logical_and(is_set(job.inputs[Trace::kDone])).logical_or(terminated_);
  episodes_ = ends_.cumsum(0).sub(ends_.to(at::kLong)).add(rows_);
  id_count_ = steps + (job.offsets.defined() ? job.offsets.numel() : steps);
}

at::Tensor Episodes::flat(const Input& input) const {
  if (!input.tensor.defined()) return places_.new_full(places_.sizes(), input.fill);
  if (input.per_row) return input.tensor.reshape({-1}).index_select(0, rows_);
  at::DimVector aligned(input.tensor.sizes());
  aligned.resize(job_.data().dim(), 1);
  return input.tensor.reshape(aligned).expand_as(job_.data()).movedim(job_.row_dim(), -1).flatten();
}

at::Tensor Episodes::shaped(const at::Tensor& steps) const {
  return steps.view_as(job_.data().movedim(job_.row_dim(), -1)).movedim(-1, job_.row_dim());
}

at::Tensor Episodes::in_episode_of(const at::Tensor& steps) const {
  return places_.new_zeros({id_count_})
      .index_add_(0, episodes_, steps.to(at::kLong))
      .index_select(0, episodes_)
      .gt(0);
}

at::Tensor Episodes::last_of(const at::Tensor& steps, const at::Tensor& ids) const {
  const at::Tensor last = places_.new_full({id_count_}, -1)
                              .scatter_reduce_(0, ids, at::where(steps, places_, -1), "amax");
  return last.index_select(0, ids).eq(places_);
}

bool Episodes::shows_no_time_limit(const Job& job) {
  const at::Tensor& done = job.inputs[Trace::kDone].tensor;
  if (!reads_without_waiting(done)) return false;
  at::Tensor limits = done.ne(0).gt(job.inputs[Trace::kTerminated].tensor.ne(0));
  if (job.inputs[Trace::kBootstrap].tensor.defined() && !job.offsets.defined() && done.dim() > 0)
    limits = limits.slice(job.row_dim(), 0, -1);
  return !limits.any().item<bool>();
}

at::Tensor Episodes::open_time_limits() const {
  at::Tensor limits = ends_.logical_and(terminated_.logical_not());
  if (!job_.inputs[Trace::kBootstrap].tensor.defined()) return limits;
  return limits.logical_and(last_of(kept_, rows_).logical_not());
}

Job Episodes::without_unused_values() const {
  Job job = job_;
  job.whole = &job_;
  at::Tensor& next_values = job.inputs[Trace::kNext].tensor;
  if (has_next_values_) next_values = next_values.masked_fill(shaped(terminated_), 0);
  if (Input& bootstrap = job.inputs[Trace::kBootstrap]; bootstrap.tensor.defined()) {
    const at::Tensor each = flat(bootstrap);
    const at::Tensor needed =
        in_episode_of(last_of(kept_, rows_).logical_and(terminated_.logical_not()));
    bootstrap = {shaped(each.masked_fill(needed.logical_or(each.isfinite()).logical_not(), 0))};
  }
  return job;
}

at::Tensor Episodes::bad_steps(Job job) const {
  job.guard = {.reports = false};
  job.outputs.clear();
  job.valid = per_position(job.data(), at::kBool);
  run<math::SplitTrace>(job, {});
  return kept_.logical_and(flat({job.valid}).logical_not());
}

void Episodes::keep_ends(Job& job) const {
  const at::Tensor bad = bad_steps(job);
  const at::Tensor heirs = last_of(kept_.logical_and(bad.logical_not()), episodes_)
                               .logical_and(in_episode_of(bad.logical_and(ends_)));
  job.inputs[Trace::kDone] = {shaped(ends_.logical_or(heirs))};
  // Without next_values, the next value that is left belongs to another episode.
  job.inputs[Trace::kTerminated] = {
      shaped(has_next_values_ ? terminated_ : terminated_.logical_or(heirs))};
}

at::Tensor Episodes::drop_bad_episodes(Job& job) const {
  const at::Tensor bad = bad_steps(job);
  const at::Tensor dropped = in_episode_of(bad).logical_and(kept_).logical_xor(bad);
  job.mask = shaped(kept_.logical_xor(dropped));
  return dropped.sum();
}

}  // namespace rlguard::ops
