// The kernels for float64 data.
#include <array>

#include "cuda/launches.cuh"

namespace rlguard::cuda {
namespace {

template <class F>
void run_formula(const kernels::Launch& launch, kernels::Services& services) {
  if constexpr (!F::kRecurs) run_as<F, double>(launch, services);
}

template <class... Formulas>
constexpr auto table_of(kernels::FormulaList<Formulas...> /*catalog*/) {
  return std::array{run_formula<Formulas>...};
}

}  // namespace

void run_float64(const kernels::Launch& launch, kernels::Services& services) {
  table_of(kernels::Catalog())[launch.formula](launch, services);
}

}  // namespace rlguard::cuda
