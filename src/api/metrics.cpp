#include <ATen/ops/stack.h>

#include "core/magnitudes.h"
#include "rlguard/types.h"

namespace rlguard {

std::map<std::string, double> to_numbers(const Metrics& metrics) {
  std::map<std::string, double> numbers;
  if (metrics.empty()) return numbers;
  std::vector<at::Tensor> values;
  for (const auto& [name, value] : metrics) {
    TORCH_CHECK_VALUE(value.dim() == 0, "to_numbers: ", name,
                      " must be a 0-dim tensor, but got shape ", value.sizes());
    values.push_back(value.detach().to(ops::widest_dtype(value.device())));
  }
  const at::Tensor host = at::stack(values).cpu().to(at::kDouble);
  const double* next = host.const_data_ptr<double>();
  for (const auto& [name, value] : metrics) numbers.emplace(name, *next++);
  return numbers;
}

}  // namespace rlguard
