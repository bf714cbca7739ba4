// The kernels of one file of formulas.
#include "backends/common/formula_file.h"
#include "backends/cuda/launches.cuh"

namespace rlguard::cuda {
namespace {

template <class F>
void run_formula(const kernels::Launch& launch, kernels::Services& services) {
  if constexpr (!math::IsScan<F>) {
    if (!launch.float64) return run_as<F, float>(launch, services);
  }
  run_as<F, double>(launch, services);
}

struct Register {
  template <class F>
  void operator()(std::type_identity<F> /*formula*/) const {
    kernels::kernels_of<F>.cuda = run_formula<F>;
  }
};

const bool registered = formulas::RLGUARD_FORMULAS::each(Register());

}  // namespace
}  // namespace rlguard::cuda
