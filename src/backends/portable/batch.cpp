#include "backends/portable/batch.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>

#include "core/flags.h"

namespace rlguard::portable {

using kernels::Culprit;
using math::Place;

Batch::Batch(const ops::Job& job, math::Domain (*domain)(int), int behavior_input, double bad_fill)
    : job_(job),
      dtype_(job.float64 ? at::kDouble : at::kFloat),
      constants_(job.data().options().dtype(dtype_)),

      poison_(0.0) {
  const auto longs = job.data().options().dtype(at::kLong);
  words_.assign(kernels::kLabel, at::scalar_tensor(0, longs));
  words_[kernels::kCulprit] = at::scalar_tensor(Culprit::kNone, longs);

  const at::Tensor bad_offsets = find_bad_offsets(job);
  layout_ = Layout::of(job, bad_offsets);
  LaneMask kept{layout_->positions(job.mask.defined() ? job.mask.ne(0) : Lanes(0.0).tensor.eq(0))};
  if (bad_offsets.defined()) {
    kept = kept && !LaneMask{bad_offsets.any()};
    blame(bad_offsets.mul(int64_t{math::kOutOfDomain}), at::scalar_tensor(Culprit::kOffsets, longs),
          at::arange(bad_offsets.numel(), longs));
  }
  for (const auto& [flags, argument] : job.unchecked()) {
    const at::Tensor bad = ops::non_flags(flags);
    kept = kept && !LaneMask{bad.any()};
    blame(bad.mul(int64_t{math::kOutOfDomain}), at::scalar_tensor(argument, longs),
          at::scalar_tensor(0, longs));
  }
  used_ = kept;
  for (const ops::Input& input : job.inputs) {
    const auto k = static_cast<int>(inputs_.size());
    const bool given = input.tensor.defined();
    const at::Tensor values = given ? input.tensor.to(dtype_) : Lanes(input.fill).tensor;
    Lanes x =
        inputs_.emplace_back(input.per_row ? layout_->rows(values) : layout_->positions(values));
    if (k == behavior_input) x = math::without_stand_in(x, Lanes(ops::stand_in_of(job, k)));
    if (!given || domain(k) == math::Domain::kUnchecked) continue;
    const LaneMask good = math::in_domain(domain(k), x);
    if (job.guard.reports) {
      blame(only(used_ && !good, math::fault_of(x)).tensor, at::scalar_tensor(k, longs),
            layout_->index_at(layout_->steps()));
    }
    used_ = used_ && good;
  }

  fill_ = only(kept && !used_, Lanes(bad_fill));
  row_kept_ = layout_->fold(Fold::kSum, kept.tensor.to(at::kLong));
  row_used_ = layout_->fold(Fold::kSum, used_.tensor.to(at::kLong));
  row_flawed_ = row_used_.lt(row_kept_);
  if (job.guard.policy == math::Policy::kSkipRow) {
    used_ = used_ && !flawed();
    row_used_ = row_used_.masked_fill(row_flawed_, 0);
  }
}

Place<Lanes> Batch::Position::place() const {
  const at::Tensor steps = batch_.layout_->steps();
  return {steps.floor_divide(Place<Lanes>::kBlock).to(batch_.dtype_),
          steps.remainder(Place<Lanes>::kBlock).to(batch_.dtype_)};
}

void Batch::Position::store_temp(int k, const Lanes& x) const {
  if (k >= std::ssize(batch_.inputs_)) batch_.inputs_.resize(k + 1);
  batch_.inputs_[k] = x;
}

/// By doubling: after each round, a position's map spans twice as many steps.
Lanes Batch::solve(const math::Affine<Lanes>& step, const Lanes& last) const {
  const auto ahead = [&](const Lanes& x, int64_t reach, const Lanes& otherwise) {
    return Lanes(layout_->ahead(x.tensor, reach, otherwise.tensor));
  };
  math::Affine<Lanes> map{select(used_, step.offset, fill_), select(used_, step.gain, Lanes(1.0))};
  for (int64_t reach = 1; reach < layout_->longest(); reach *= 2) {
    map = map.after({ahead(map.offset, reach, Lanes(0.0)), ahead(map.gain, reach, Lanes(1.0))});
  }
  return ahead(map(last), 1, last);
}

void Batch::count_clamped(const Lanes& rows) {
  words_[kernels::kClamped] = words_[kernels::kClamped].add(list(rows).tensor.to(at::kLong).sum());
}

void Batch::Position::add_unmasked(Lanes& sum, const Lanes& x) const {
  sum = sum + batch_.layout_->fold(Fold::kSum, x.tensor);
}

void Batch::Position::lower(Lanes& low, const Lanes& x) const {
  low =
      min(low, batch_.layout_->fold(Fold::kMin, select(used(), x, Lanes(math::kInfinity)).tensor));
}

void Batch::Position::raise(Lanes& high, const Lanes& x) const {
  high = max(high,
             batch_.layout_->fold(Fold::kMax, select(used(), x, Lanes(-math::kInfinity)).tensor));
}

void Batch::Position::put(int k, const Lanes& x) const {
  const at::Tensor& output = batch_.job_.outputs[k];
  if (!output.defined()) return;
  const at::Tensor values = select(used(), x + batch_.poison_, batch_.fill_).tensor;
  batch_.layout_->write_positions(output,
                                  output.scalar_type() == at::kBool ? values.gt(0) : values);
}

Lanes Batch::row_input(int k) const {
  const ops::Input& input = job_.row_inputs[k];
  if (!input.tensor.defined()) return Lanes(input.fill);
  const at::Tensor values = input.tensor.to(dtype_);
  return job_.pooled ? values : layout_->rows(values);
}

at::Tensor Batch::finished(const at::Tensor& values) const {
  return job_.pooled ? values.reshape({1}) : layout_->list(values);
}

void Batch::write_row_output(int k, const Lanes& values) const {
  if (k >= std::ssize(job_.row_outputs) || !job_.row_outputs[k].defined()) return;
  job_.row_outputs[k].copy_(finished(values.tensor).view_as(job_.row_outputs[k]));
}

void Batch::count(kernels::HealthWord word, const LaneMask& mask) {
  if (job_.guard.reports) words_[word] = words_[word].add(mask.tensor.sum());
}

void Batch::blame(const at::Tensor& faults, const at::Tensor& arguments,
                  const at::Tensor& indices) {
  if (faults.numel() == 0) return;
  const at::Tensor kinds = faults.to(at::kLong);
  count(kernels::kBad, {kinds.gt(0)});
  for (int k = 0; k < math::kFaultKinds; ++k) {
    count(static_cast<kernels::HealthWord>(kernels::kNanCount + k), {kinds.eq(k + 1)});
  }
  const at::Tensor keys = indices.mul(Culprit::kPerIndex)
                              .add(arguments.to(at::kLong).mul(Culprit::kPerArgument))
                              .add(kinds);
  at::Tensor& culprit = words_[kernels::kCulprit];
  culprit = culprit.minimum(keys.masked_fill(kinds.eq(0), Culprit::kNone).min());
}

void Batch::report(const Lanes& saturated, const math::BadValue<Lanes>& fault, bool counts_rows) {
  const LaneMask faulty = fault.kind > Lanes(0.0);
  if (counts_rows) {
    row_kept_ = row_kept_.clamp_max(1);
    row_used_ = row_kept_.masked_fill(faulty.tensor, 0);
  }
  if (!job_.guard.reports) return;
  words_[kernels::kSaturated] =
      words_[kernels::kSaturated].add(finished(saturated.tensor).to(at::kLong).sum());
  const auto whole = [&](const Lanes& part) { return only(faulty, part).tensor.to(at::kLong); };
  const at::Tensor steps =
      whole(fault.place.block).mul(Place<Lanes>::kBlock).add(whole(fault.place.offset));
  blame(finished(fault.kind.tensor), finished(fault.argument.tensor),
        finished(job_.pooled ? steps : layout_->index_at(steps)));
}

void Batch::close(const int64_t* label, const at::Tensor& health) {
  const at::Tensor used = layout_->list(row_used_);
  if (job_.valid.defined()) layout_->write_positions(job_.valid, used_.tensor);
  if (job_.row_kept.defined()) job_.row_kept.copy_(layout_->list(row_kept_).view_as(job_.row_kept));
  if (job_.row_used.defined()) job_.row_used.copy_(used.view_as(job_.row_used));
  if (job_.pool_used.defined()) job_.pool_used.copy_(job_.group.gather(used.sum()).sum());
  if (!health.defined()) return;
  words_[kernels::kKept] = layout_->list(row_kept_).sum();
  words_[kernels::kUsed] = used.sum();
  words_[kernels::kEmptyRows] = layout_->row_count().sub(used.gt(0).sum());
  // Word by word, since a copy from the host would wait for the device.
  for (int w = 0; w < kernels::kLabelWords; ++w)
    words_.push_back(at::scalar_tensor(label[w], health.options()));
  health.copy_(at::stack(words_));
}

}  // namespace rlguard::portable
