#include "backends/portable/layout.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/where.h>

namespace rlguard::portable {

at::Tensor pairwise_sum(at::Tensor values, int64_t dim) {
  if (!values.is_floating_point() || values.size(dim) == 0) return values.sum(dim, true);
  for (int64_t size = values.size(dim); size > 1; size /= 2) {
    const int64_t half = size / 2;
    const at::Tensor pairs = values.narrow(dim, 0, half).add(values.narrow(dim, half, half));
    if (size % 2 == 1) pairs.narrow(dim, 0, 1).add_(values.narrow(dim, size - 1, 1));
    values = pairs;
  }
  return values;
}

namespace {

/// Rows along one dimension; a row's values keep that dimension with size 1.
class DenseLayout final : public Layout {
 public:
  explicit DenseLayout(const ops::Job& job)
      : sizes_(job.data().sizes()),
        dim_(job.row_dim()),
        shared_length_(job.shared_length),
        longs_(job.data().options().dtype(at::kLong)) {
    if (sizes_.empty()) sizes_.push_back(1);
    row_sizes_ = sizes_;
    row_sizes_[dim_] = 1;
  }

  at::Tensor positions(const at::Tensor& operand) const override {
    return padded(operand, sizes_.size()).expand(sizes_);
  }

  void write_positions(const at::Tensor& output, const at::Tensor& values) const override {
    output.copy_(values.expand(sizes_).reshape(output.sizes()));
  }

  at::Tensor steps() const override {
    std::vector<int64_t> sizes(sizes_.size(), 1);
    sizes[dim_] = sizes_[dim_];
    return at::arange(sizes_[dim_], longs_).view(sizes);
  }

  at::Tensor ahead(const at::Tensor& positions, int64_t reach,
                   const at::Tensor& otherwise) const override {
    return at::where(steps().lt(longest() - reach), positions.expand(sizes_).roll(-reach, dim_),
                     otherwise);
  }

  int64_t longest() const override { return sizes_[dim_]; }

  at::Tensor rows(const at::Tensor& operand) const override {
    return padded(operand, sizes_.size() - 1).unsqueeze(dim_);
  }

  at::Tensor fold(Fold how, const at::Tensor& positions) const override {
    const at::Tensor all = positions.expand(sizes_);
    if (how == Fold::kSum || sizes_[dim_] == 0) return pairwise_sum(all, dim_);
    return how == Fold::kMin ? all.amin(dim_, true) : all.amax(dim_, true);
  }

  at::Tensor list(const at::Tensor& rows) const override {
    return rows.expand(row_sizes_).reshape({-1});
  }

  at::Tensor row_count() const override {
    return at::scalar_tensor(c10::multiply_integers(row_sizes_), longs_);
  }

  at::Tensor index_at(const at::Tensor& steps) const override {
    const int64_t inner =
        std::max<int64_t>(c10::multiply_integers(at::IntArrayRef(sizes_).slice(dim_ + 1)), 1);
    const at::Tensor row = at::arange(c10::multiply_integers(row_sizes_), longs_).view(row_sizes_);
    const at::Tensor within = row.remainder(inner);
    return row.sub(within)
        .mul(shared_length_.value_or(sizes_[dim_]))
        .add(within)
        .add(steps.mul(inner));
  }

 private:
  static at::Tensor padded(const at::Tensor& operand, size_t rank) {
    at::DimVector sizes(operand.sizes());
    sizes.resize(rank, 1);
    return operand.reshape(sizes);
  }

  at::DimVector sizes_;
  at::DimVector row_sizes_;
  int64_t dim_;
  std::optional<int64_t> shared_length_;
  at::TensorOptions longs_;
};

/// Rows of any lengths, end to end; a row's values are repeated at each of its positions.
class RaggedLayout final : public Layout {
 public:
  RaggedLayout(const ops::Job& job, const at::Tensor& offsets)
      : order_(job.order.defined() ? job.order
                                   : at::arange(job.data().numel(), job.offsets.options())),
        begins_(offsets.slice(0, 0, -1)),
        ends_(offsets.slice(0, 1)),
        count_(job.data().numel()),
        has_spare_rows_(job.order.defined()) {
    const at::Tensor position = at::arange(count_, order_.options());
    row_ = at::searchsorted(ends_.contiguous(), position, false, true);
    steps_ = position.sub(begins_.index_select(0, row_));
    last_ = ends_.index_select(0, row_).sub(1);
  }

  at::Tensor positions(const at::Tensor& operand) const override {
    return operand.expand({count_}).index_select(0, order_);
  }

  void write_positions(const at::Tensor& output, const at::Tensor& values) const override {
    output.index_copy_(0, order_, values.expand({count_}).to(output.scalar_type()));
  }

  at::Tensor steps() const override { return steps_; }

  at::Tensor ahead(const at::Tensor& positions, int64_t reach,
                   const at::Tensor& otherwise) const override {
    const at::Tensor inside = at::arange(reach, count_ + reach, last_.options()).le(last_);
    return at::where(inside, positions.expand({count_}).roll(-reach), otherwise);
  }

  int64_t longest() const override { return count_; }

  at::Tensor rows(const at::Tensor& operand) const override {
    return operand.reshape({-1}).expand(begins_.sizes()).index_select(0, row_);
  }

  /// A segmented scan by doubling: repeatable and pairwise, which a scatter is not.
  at::Tensor fold(Fold how, const at::Tensor& positions) const override {
    at::Tensor values = positions.expand({count_});
    for (int64_t reach = 1; reach < count_; reach *= 2) {
      const at::Tensor earlier = values.roll(reach);
      const at::Tensor extreme =
          how == Fold::kMin ? values.minimum(earlier) : values.maximum(earlier);
      values =
          at::where(steps_.ge(reach), how == Fold::kSum ? values.add(earlier) : extreme, values);
    }
    return values.index_select(0, last_);
  }

  at::Tensor list(const at::Tensor& rows) const override {
    if (count_ == 0) return rows.new_zeros(begins_.sizes());
    const at::Tensor firsts = rows.expand({count_}).index_select(0, begins_.clamp_max(count_ - 1));
    return firsts.masked_fill(ends_.eq(begins_), 0);
  }

  at::Tensor row_count() const override {
    return (has_spare_rows_ ? ends_.gt(begins_) : ends_.ge(begins_)).sum();
  }

  at::Tensor index_at(const at::Tensor& steps) const override {
    return order_.index_select(0, begins_.index_select(0, row_).add(steps));
  }

 private:
  at::Tensor order_, begins_, ends_;
  int64_t count_;
  bool has_spare_rows_;
  at::Tensor row_, steps_, last_;  ///< For each position.
};

}  // namespace

std::unique_ptr<Layout> Layout::of(const ops::Job& job, const at::Tensor& bad_offsets) {
  if (!job.offsets.defined()) return std::make_unique<DenseLayout>(job);
  if (!bad_offsets.defined()) return std::make_unique<RaggedLayout>(job, job.offsets);
  const at::Tensor safe = job.offsets.masked_fill(bad_offsets.any(), job.data().numel());
  safe[0].zero_();
  return std::make_unique<RaggedLayout>(job, safe);
}

at::Tensor find_bad_offsets(const ops::Job& job) {
  if (!job.unchecked_offsets) return {};
  const at::Tensor& given = job.offsets;
  const int64_t positions = job.data().numel();
  const at::Tensor good = given.ge(given.roll(1)).logical_and(given.le(positions));
  good[0].copy_(given[0].eq(0));
  good[-1].logical_and_(given[-1].eq(positions));
  return good.logical_not();
}

}  // namespace rlguard::portable
