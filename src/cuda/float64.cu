// The kernels for float64 data.

#include "cuda/launches.cuh"
#include "cuda/sampler.cuh"

namespace rlguard::cuda {
namespace {

template <class F>
void run_formula(const kernels::Launch& launch, kernels::Services& services) {
  if constexpr (!F::kRecurs) run_as<F, double>(launch, services);
}

constexpr auto kFormulas =
    kernels::Catalog::table([]<class F>(std::type_identity<F>) { return run_formula<F>; });

}  // namespace

void run_float64(const kernels::Launch& launch, kernels::Services& services) {
  kFormulas[launch.formula](launch, services);
}

void draw_float64(const kernels::Launch& launch, kernels::Services& services) {
  draw_as<double>(launch, services);
}

}  // namespace rlguard::cuda
