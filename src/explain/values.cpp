#include "explain/values.h"

#include <ATen/ops/cat.h>
#include <c10/core/DeviceGuard.h>

#include <cstring>

#include "runtime/run.h"
#include "runtime/tensor_list.h"

namespace rlguard::explanation {
namespace {

/// 0 for a dtype that cannot be scanned.
double epsilon_of(at::ScalarType dtype) {
  switch (dtype) {
    case at::kDouble:
      return 0x1p-52;
    case at::kFloat:
      return 0x1p-23;
    case at::kHalf:
      return 0x1p-10;
    case at::kBFloat16:
      return 0x1p-7;
    default:
      return 0;
  }
}

at::Tensor scanned(const at::Tensor& tensor) {
  if (const kernels::Backend* backend = ops::backend_for(tensor)) {
    const c10::DeviceGuard guard(tensor.device());
    return ops::norm_records(*backend, tensor).cpu();
  }
  const ops::Magnitudes found = ops::scan_norms(tensor);
  return at::cat({found.sizes.cpu().to(at::kDouble), found.counts.cpu().to(at::kDouble)});
}

}  // namespace

bool is_plain(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && tensor.has_storage() &&
         !tensor.is_meta() && !tensor.is_nested() && !tensor._is_zerotensor() &&
         !tensor.key_set().has_any(c10::python_ks | c10::functorch_transforms_ks) &&
         tensor.storage().data() != nullptr;
}

bool is_readable(const at::Tensor& tensor) {
  return is_plain(tensor) && tensor.numel() > 0 && epsilon_of(tensor.scalar_type()) > 0;
}

Summary Summary::of(const at::Tensor& tensor) {
  Summary summary{{}, static_cast<double>(tensor.numel()), epsilon_of(tensor.scalar_type())};
  // The order of the elements does not matter, so a transposed tensor need not be copied.
  const bool is_permuted = !tensor.is_contiguous() && tensor.is_non_overlapping_and_dense();
  const at::Tensor fields =
      scanned(is_permuted ? tensor.as_strided({tensor.numel()}, {1}) : tensor);
  std::memcpy(&summary.sizes, fields.const_data_ptr(), sizeof summary.sizes);
  return summary;
}

void Summary::add(const Summary& other) {
  sizes = merge(sizes, other.sizes);
  count += other.count;
  epsilon = std::max(epsilon, other.epsilon);
}

void repair(const at::Tensor& tensor) {
  at::Tensor distinct = tensor;
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.stride(d) == 0) distinct = distinct.narrow(d, 0, 1);
  }
  distinct.nan_to_num_(1, 1, -1);
}

}  // namespace rlguard::explanation
