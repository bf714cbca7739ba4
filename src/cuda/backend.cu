// The back end, and the kernels that serve float32 and half-precision data. None may spill
// registers.
#include <array>

#include "cuda/launches.cuh"

namespace rlguard {
namespace {

template <class F>
void run_formula(const kernels::Launch& launch, kernels::Services& services) {
  if constexpr (F::kRecurs) {
    cuda::run_as<F, double>(launch, services);
  } else {
    launch.float64 ? cuda::run_float64(launch, services) : cuda::run_as<F, float>(launch, services);
  }
}

template <class... Formulas>
constexpr auto table_of(kernels::FormulaList<Formulas...> /*catalog*/) {
  return std::array{run_formula<Formulas>...};
}

void run(const kernels::Launch& launch, kernels::Services& services) {
  table_of(kernels::Catalog())[launch.formula](launch, services);
}

}  // namespace

const kernels::Backend* kernels::cuda_backend() {
  static constexpr Backend kBackend{"cuda", run};
  return &kBackend;
}

}  // namespace rlguard
