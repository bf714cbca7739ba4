// Dtypes and fresh tensors for results. Sizes may be symbolic.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "core/job.h"

namespace rlguard::ops {

inline bool has_float64(c10::ArrayRef<Input> inputs) {
  return std::ranges::any_of(inputs, [](const Input& input) {
    return input.tensor.defined() && input.tensor.scalar_type() == at::kDouble;
  });
}

inline at::ScalarType compute_dtype(const Job& job) {
  return job.float64 ? at::kDouble : at::kFloat;
}

/// Whether gradients that are added up, and may not fit one by one, can be kept in float64.
inline bool can_widen_sums(const Job& job) { return job.data().is_cpu() || job.data().is_cuda(); }

inline double largest_of(at::ScalarType dtype) {
  if (dtype == at::kHalf) return std::numeric_limits<at::Half>::max();
  if (dtype == at::kBFloat16) return std::numeric_limits<at::BFloat16>::max();
  return dtype == at::kFloat ? math::kLargest<float> : math::kLargest<double>;
}

inline at::Tensor new_tensor(const at::Tensor& beside, c10::SymIntArrayRef sizes,
                             at::ScalarType dtype) {
  // The dispatcher would take longer than the allocation.
  if (beside.is_cpu()) return at::detail::empty_cpu(C10_AS_INTARRAYREF_SLOW(sizes), dtype);
  return at::empty_symint(sizes, beside.options().dtype(dtype));
}

inline at::Tensor per_position(const at::Tensor& data, at::ScalarType dtype) {
  return new_tensor(data, data.sym_sizes(), dtype);
}

inline c10::SymDimVector row_sizes(const Job& job) {
  if (job.offsets.defined()) return {job.offsets.sym_numel() - 1};
  c10::SymDimVector sizes(job.data().sym_sizes());
  if (!sizes.empty()) sizes.erase(sizes.begin() + job.row_dim());
  return sizes;
}

inline at::Tensor per_row(const Job& job, at::ScalarType dtype) {
  return new_tensor(job.data(), row_sizes(job), dtype);
}

/// `count` values for each row in the compute type, along a first dimension.
inline at::Tensor stacked_per_row(const Job& job, int count) {
  c10::SymDimVector sizes = row_sizes(job);
  sizes.insert(sizes.begin(), count);
  return new_tensor(job.data(), sizes, compute_dtype(job));
}

/// Room for a row output.
inline at::Tensor per_row_or_pool(const Job& job, at::ScalarType dtype) {
  return job.pooled ? new_tensor(job.data(), {}, dtype) : per_row(job, dtype);
}

/// A tensor on the same storage, whose shape is yet to be set.
inline at::Tensor alias_of(const at::Tensor& x) {
  return at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(x.storage()),
                                                  x.key_set(), x.dtype());
}

/// `stacked[k]`, without the dispatcher's cost.
inline at::Tensor row_of(const at::Tensor& stacked, int64_t k) {
  if (!stacked.is_cpu() && !stacked.is_cuda()) return stacked[k];
  at::Tensor row = alias_of(stacked);
  row.unsafeGetTensorImpl()->set_sizes_and_strides(
      stacked.sizes().slice(1), stacked.strides().slice(1),
      stacked.storage_offset() + k * stacked.stride(0));
  return row;
}

/// The same for `x.reshape(sizes)`. The sizes must be right, and none -1.
inline at::Tensor reshaped(const at::Tensor& x, at::IntArrayRef sizes) {
  if (x.sizes() == sizes) return x;
  if ((!x.is_cpu() && !x.is_cuda()) || !x.is_contiguous()) return x.reshape(sizes);
  at::Tensor view = alias_of(x);
  view.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  view.unsafeGetTensorImpl()->set_storage_offset(x.storage_offset());
  return view;
}

/// Gives the job `count` more row outputs, each a tensor of its own.
inline void add_row_outputs(Job& job, int count) {
  for (int k = 0; k < count; ++k)
    job.row_outputs.push_back(per_row_or_pool(job, compute_dtype(job)));
}

/// Makes the values that `stacked_per_row` had room for the job's next row inputs.
inline void add_row_inputs(Job& job, const at::Tensor& stacked) {
  for (int64_t k = 0; k < stacked.sym_size(0); ++k) job.row_inputs.push_back({row_of(stacked, k)});
}

}  // namespace rlguard::ops
