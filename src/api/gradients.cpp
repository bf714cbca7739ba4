#include "rlguard/gradients.h"

#include <unordered_set>

#include "api/parameters.h"
#include "generated/gradients.h"
#include "ops/scan_format.h"
#include "runtime/tensor_list.h"

namespace rlguard {

TensorScan scan_tensors(const NamedTensors& tensors, const GuardOptions& options) {
  std::vector<std::string> names;
  std::vector<at::Tensor> values;
  for (const auto& [name, tensor] : tensors.items("tensors")) {
    names.push_back(name);
    values.push_back(tensor);
  }
  const auto [sizes, counts, total_norm, health] =
      ops::call_scan_tensors(values, names, options.on_nonfinite);
  using enum ops::Magnitudes::Count;
  return {sizes[ops::kPeakValue].abs(),
          counts[kPeakIndex],
          sizes[ops::kRunnerUp],
          sizes[ops::kNorm],
          counts[kNonzero],
          counts[kNan],
          counts[kPosInf],
          counts[kNegInf],
          total_norm,
          Health(health)};
}

Reduced clip_grad_norm_(const NamedTensors& parameters, double max_norm,
                        const ClipOptions& options) {
  std::vector<std::string> names;
  std::vector<at::Tensor> gradients;
  std::unordered_set<const void*> seen;
  for (const auto& [name, parameter] : parameters.items("parameters")) {
    TORCH_CHECK_TYPE(parameter.defined(), "clip_grad_norm_: ", name,
                     " must be a tensor, but got an undefined one");
    at::Tensor& gradient = parameter.mutable_grad();
    if (gradient.defined() && gradient.is_sparse() && !gradient.is_coalesced())
      gradient = gradient.coalesce();
    const bool tied = !seen.insert(gradient.unsafeGetTensorImpl()).second;
    names.push_back(api::gradient_name(name, gradient));
    gradients.push_back(api::elements_of(tied ? at::Tensor() : gradient, parameter.device()));
  }
  if (gradients.empty()) {
    names.emplace_back();
    gradients.push_back(api::elements_of({}, at::kCPU));
  }
  const auto [value, health] = ops::call_clip_grad_norm(
      gradients, max_norm, names, options.on_nonfinite, options.group.name(), options.copies);
  return {value, Health(health)};
}

}  // namespace rlguard
