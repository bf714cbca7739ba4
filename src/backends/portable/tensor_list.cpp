#include "backends/portable/tensor_list.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include "backends/portable/lanes.h"
#include "backends/portable/layout.h"
#include "rlguard/math/magnitudes.h"

namespace rlguard::portable {
namespace {

at::TensorOptions compute_options(const at::Tensor& tensor) {
  return tensor.options().dtype(tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
}

ops::Magnitudes scan_one(const at::Tensor& tensor) {
  const ConstantScope constants(compute_options(tensor));
  // With one more zero, an empty tensor is no special case.
  const Lanes x =
      at::cat({tensor.reshape({-1}).to(compute_options(tensor)), Lanes(0.0).tensor.view({1})});
  const LaneMask finite = math::is_finite(x);
  const at::Tensor values = only(finite, x).tensor;
  const at::Tensor faults = unless(finite, math::fault_of(x)).tensor.to(at::kByte);
  const at::Tensor peak_index = values.abs().argmax().view({1});
  const at::Tensor fault_index = faults.clamp_max(1).argmax().view({1});
  const at::Tensor peak = values.index_select(0, peak_index)[0];
  const Lanes unit = unit_for(peak);
  const at::Tensor energy =
      math::divide_or_zero<Lanes>(pairwise_sum(values.mul(unit.tensor).square(), 0)[0],
                                  peak.mul(unit.tensor).square())
          .tensor;
  return {at::stack({peak, values.abs().index_fill_(0, peak_index, 0).max(), energy})
              .to(ops::widest_dtype(tensor.device())),
          at::stack({peak_index[0], values.count_nonzero(), faults.eq(int64_t{math::kIsNan}).sum(),
                     faults.eq(int64_t{math::kIsPosInf}).sum(),
                     faults.eq(int64_t{math::kIsNegInf}).sum(),
                     faults.index_select(0, fault_index)[0].to(at::kLong), fault_index[0]})};
}

}  // namespace

ops::Magnitudes scan_norms(at::TensorList tensors) {
  std::vector<at::Tensor> sizes, counts;
  for (const at::Tensor& tensor : tensors) {
    const ops::Magnitudes found = scan_one(tensor);
    sizes.push_back(found.sizes);
    counts.push_back(found.counts);
  }
  return {at::stack(sizes, 1), at::stack(counts, 1)};
}

void rescale(at::TensorList tensors, const at::Tensor& root) {
  for (const at::Tensor& tensor : tensors) {
    const at::TensorOptions options = compute_options(tensor);
    const ConstantScope constants(options);
    const at::Tensor here = root.to(options);
    const at::Tensor scaled = math::rescaled<Lanes>(tensor.to(options), here).tensor;
    tensor.copy_(at::where(here.eq(1), tensor, scaled.to(tensor.scalar_type())));
  }
}

}  // namespace rlguard::portable
