// From tensors to raw pointers, with the dimensions that number the rows merged where they can be.
#include "core/lowering.h"

#include <algorithm>

namespace rlguard::ops {

using kernels::DType;

DType dtype_of(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kBool:
      return DType::kBool;
    case at::kByte:
      return DType::kUInt8;
    case at::kChar:
      return DType::kInt8;
    case at::kShort:
      return DType::kInt16;
    case at::kInt:
      return DType::kInt32;
    case at::kLong:
      return DType::kInt64;
    case at::kHalf:
      return DType::kFloat16;
    case at::kBFloat16:
      return DType::kBFloat16;
    case at::kFloat:
      return DType::kFloat32;
    default:
      TORCH_INTERNAL_ASSERT(tensor.scalar_type() == at::kDouble);
      return DType::kFloat64;
  }
}

double stand_in_of(const Job& job, int k) {
  return k >= 0 && job.has_stand_ins && job.inputs[k].tensor.defined() ? math::kStandIn
                                                                       : math::kNan;
}

namespace {

class Lowering {
 public:
  explicit Lowering(const Job& job)
      : job_(job), sizes_(job.data().sizes()), row_dim_(job.row_dim()) {
    if (sizes_.empty()) sizes_.push_back(1);
  }

  enum Level : uint8_t { kPosition, kRow, kPool };
  enum Access : uint8_t { kRead, kWrite };

  void add(const at::Tensor& tensor, Level level, Access access, kernels::Operand& operand) {
    if (!tensor.defined()) return;
    // Asking for a const pointer leaves copy-on-write storage shared.
    operand.data =
        access == kWrite ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
    operand.dtype = dtype_of(tensor);
    if (level == kPool) return;
    if (level == kRow && job_.offsets.defined()) {
      operand.strides.rows[0] = tensor.numel() > 1 ? tensor.stride(0) : 0;
      return;
    }
    Entry& entry = entries_.emplace_back(Entry{&operand.strides, at::DimVector(sizes_.size(), 0)});
    const int64_t rank = std::min(tensor.dim(), std::ssize(sizes_) - (level == kRow ? 1 : 0));
    for (int64_t d = 0; d < rank; ++d) {
      const int64_t data_dim = level == kRow && d >= row_dim_ ? d + 1 : d;
      // An empty tensor's strides mean nothing, and would only keep dimensions apart.
      entry.by_dim[data_dim] = tensor.size(d) == 1 || tensor.numel() == 0 ? 0 : tensor.stride(d);
    }
  }

  bool finish(kernels::Geometry& geometry) {
    Entry& index = entries_.emplace_back(Entry{&geometry.index, at::DimVector(sizes_.size(), 1)});
    for (int64_t d = std::ssize(sizes_) - 1; d > 0; --d) {
      index.by_dim[d - 1] =
          index.by_dim[d] * (d == row_dim_ ? job_.shared_length.value_or(sizes_[d]) : sizes_[d]);
    }
    for (const Entry& entry : entries_) entry.strides->step = entry.by_dim[row_dim_];
    geometry.length = sizes_[row_dim_];
    geometry.rows = 1;
    std::fill_n(geometry.row_sizes, kernels::kMaxRowDims, 1);
    if (job_.offsets.defined()) {
      geometry.rows = geometry.row_sizes[0] = job_.offsets.numel() - 1;
      geometry.offsets = job_.offsets.const_data_ptr<int64_t>();
      geometry.unchecked_offsets = job_.unchecked_offsets;
      if (job_.order.defined()) geometry.order = job_.order.const_data_ptr<int64_t>();
      return true;
    }

    const auto groups = row_groups();
    if (groups.size() > kernels::kMaxRowDims) return false;
    for (size_t g = 0; g < groups.size(); ++g) {
      geometry.rows *= groups[g].size;
      geometry.row_sizes[g] = groups[g].size;
      for (const Entry& entry : entries_) entry.strides->rows[g] = entry.by_dim[groups[g].dim];
    }
    if (geometry.rows == 0) geometry.length = 0;  // It may have been any number.
    return true;
  }

 private:
  struct Entry {
    kernels::Strides* strides;
    at::DimVector by_dim;
  };

  /// Dimensions that every operand steps through as one; `dim` is the innermost.
  struct Group {
    int64_t dim;
    int64_t size;
  };

  /// In the order of the data's memory, but with a long one first, since rows are vectorised there.
  c10::SmallVector<Group, 4> row_groups() const {
    at::DimVector dims;
    for (int64_t d = std::ssize(sizes_) - 1; d >= 0; --d) {
      if (d != row_dim_ && sizes_[d] != 1) dims.push_back(d);
    }
    const at::DimVector& data = entries_[0].by_dim;
    std::ranges::sort(dims, {}, [&](int64_t d) { return std::pair(data[d], -d); });

    c10::SmallVector<Group, 4> groups;
    for (const int64_t d : dims) {
      const auto continues = [&](const Entry& entry) {
        return entry.by_dim[d] == entry.by_dim[groups.back().dim] * groups.back().size;
      };
      if (!groups.empty() && std::ranges::all_of(entries_, continues)) {
        groups.back().size *= sizes_[d];
      } else {
        groups.push_back({d, sizes_[d]});
      }
    }
    constexpr int64_t kFewRows = 16;
    if (!groups.empty() && groups[0].size < kFewRows) {
      std::swap(groups[0], *std::ranges::max_element(groups, {}, &Group::size));
    }
    return groups;
  }

  const Job& job_;
  at::DimVector sizes_;
  int64_t row_dim_;
  c10::SmallVector<Entry, 16> entries_;
};

}  // namespace

bool lower(const Job& job, kernels::Launch& launch) {
  using enum Lowering::Level;
  using enum Lowering::Access;

  launch.pooled = job.pooled;
  launch.policy = job.guard.policy;
  launch.by_position = job.by_position;
  launch.revisits = !job.guard.reports;  // The pass that screened the inputs came first.
  launch.ranks = job.ranks();

  Lowering lowering(job);
  const auto add_inputs = [&](const auto& inputs, Lowering::Level level, kernels::Operand* to) {
    for (const Input& input : inputs) {
      to->fill = input.fill;
      lowering.add(input.tensor, input.per_row ? kRow : level, kRead, *to++);
    }
  };
  const auto add_outputs = [&](const auto& outputs, Lowering::Level level, kernels::Operand* to) {
    for (const at::Tensor& output : outputs) lowering.add(output, level, kWrite, *to++);
  };
  const Lowering::Level finished = job.pooled ? kPool : kRow;
  add_inputs(job.inputs, kPosition, launch.inputs);
  add_inputs(job.row_inputs, finished, launch.row_inputs);
  add_outputs(job.outputs, kPosition, launch.outputs);
  add_outputs(job.row_outputs, finished, launch.row_outputs);
  add_outputs(job.saved_plans, kRow, launch.saved_plans);
  lowering.add(job.mask, kPosition, kRead, launch.mask);
  lowering.add(job.valid, kPosition, kWrite, launch.valid);
  lowering.add(job.row_kept, kRow, kWrite, launch.row_kept);
  lowering.add(job.row_used, kRow, kWrite, launch.row_used);
  lowering.add(job.pool_used, kPool, kWrite, launch.pool_used);
  return lowering.finish(launch.geometry);
}

}  // namespace rlguard::ops
