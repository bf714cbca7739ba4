#include "runtime/tensor_list.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include "backends/common/tensor_list.h"
#include "backends/portable/tensor_list.h"
#include "core/lowering.h"
#include "core/services.h"
#include "runtime/run.h"

namespace rlguard::ops {
namespace {

static_assert(sizeof(math::Magnitudes) ==
              (int{Magnitudes::kSizes} + Magnitudes::kCounts) * sizeof(double));

/// Calls `use(part)` for each stretch of the list that is on one device.
template <class Use>
void each_device(at::TensorList tensors, Use use) {
  while (!tensors.empty()) {
    const at::Device device = tensors[0].device();
    const auto* end =
        std::ranges::find_if(tensors, [&](const at::Tensor& t) { return t.device() != device; });
    const c10::DeviceGuard guard(device);
    use(tensors.slice(0, end - tensors.begin()));
    tensors = tensors.slice(end - tensors.begin());
  }
}

Magnitudes scan_norms_on(const kernels::Backend& backend, at::TensorList tensors) {
  const at::Tensor fields = norm_records(backend, tensors).t();
  return {fields.slice(0, 0, Magnitudes::kSizes),
          fields.slice(0, Magnitudes::kSizes).to(at::kLong)};
}

void rescale_on(const kernels::Backend& backend, at::TensorList tensors, const at::Tensor& root) {
  std::vector<at::Tensor> dense;
  std::vector<kernels::Flat> flats;
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor& values =
        dense.emplace_back(tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous());
    flats.push_back({values.mutable_data_ptr(), values.numel(), dtype_of(values)});
  }
  const at::Tensor here = root.to(tensors[0].device(), at::kDouble);
  TorchServices services(here.device());
  backend.rescale({flats, here.const_data_ptr<double>()}, services);
  for (size_t k = 0; k < tensors.size(); ++k) {
    if (!dense[k].is_same(tensors[k])) tensors[k].copy_(dense[k]);
  }
}

}  // namespace

at::Tensor norm_records(const kernels::Backend& backend, at::TensorList tensors) {
  std::vector<at::Tensor> dense;
  std::vector<kernels::Flat> flats;
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor& values = dense.emplace_back(tensor.contiguous());
    flats.push_back({const_cast<void*>(values.const_data_ptr()), values.numel(), dtype_of(values)});
  }
  at::Tensor records = at::empty({std::ssize(tensors), sizeof(math::Magnitudes) / sizeof(double)},
                                 tensors[0].options().dtype(at::kDouble));
  TorchServices services(records.device());
  backend.scan_norms({flats, static_cast<math::Magnitudes*>(records.mutable_data_ptr())}, services);
  return records;
}

Magnitudes scan_norms(at::TensorList tensors) {
  const at::Device home = tensors[0].device();
  std::vector<at::Tensor> sizes, counts;
  each_device(tensors, [&](at::TensorList part) {
    const kernels::Backend* backend = backend_for(part[0]);
    const Magnitudes found =
        backend != nullptr ? scan_norms_on(*backend, part) : portable::scan_norms(part);
    sizes.push_back(found.sizes.to(home, widest_dtype(home)));
    counts.push_back(found.counts.to(home));
  });
  return {at::cat(sizes, 1), at::cat(counts, 1)};
}

void rescale(at::TensorList tensors, const at::Tensor& root) {
  each_device(tensors, [&](at::TensorList part) {
    const kernels::Backend* backend = backend_for(part[0]);
    backend != nullptr ? rescale_on(*backend, part, root) : portable::rescale(part, root);
  });
}

at::Tensor sent(const at::Tensor& host, at::Device device) {
  if (!host.is_cpu() || !device.is_cuda()) return host.to(device);
  at::Tensor there = at::empty(host.sizes(), host.options().device(device));
  const kernels::Backend* backend = backend_for(there);
  if (backend == nullptr) return there.copy_(host.pin_memory(), true);
  // Unlike a copy from pinned memory, this can be captured with any version of torch.
  const c10::DeviceGuard guard(there.device());
  TorchServices services(there.device());
  backend->upload(there.mutable_data_ptr(), host.contiguous().const_data_ptr(), host.nbytes(),
                  services);
  return there;
}

at::Tensor sent(const std::vector<int64_t>& words, at::Device device) {
  const at::Tensor host = at::empty({std::ssize(words)}, at::kLong);
  std::ranges::copy(words, host.mutable_data_ptr<int64_t>());
  return sent(host, device);
}

}  // namespace rlguard::ops
