// The back end, and the general kernels for float32 and half-precision data.

#include "cuda/launches.cuh"
#include "cuda/lists.h"
#include "cuda/runtime.h"
#include "cuda/sampler.cuh"
#include "cuda/tile_sampler.h"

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

constexpr auto kFormulas =
    kernels::Catalog::table([]<class F>(std::type_identity<F>) { return run_formula<F>; });

void run(const kernels::Launch& launch, kernels::Services& services) {
  kFormulas[launch.formula](launch, services);
}

void draw(const kernels::Launch& launch, kernels::Services& services) {
  if (cuda::draw_by_tiles(launch, services)) return;
  launch.float64 ? cuda::draw_float64(launch, services) : cuda::draw_as<float>(launch, services);
}

}  // namespace

const kernels::Backend* kernels::cuda_backend() {
  static constexpr Backend kBackend{.name = "cuda",
                                    .run = run,
                                    .draw = draw,
                                    .survey = cuda::survey,
                                    .rescale = cuda::rescale,
                                    .on_host = false,
                                    .summarize = cuda::summarize,
                                    .upload = cuda::upload,
                                    .map_memory = cuda::map_memory,
                                    .note = cuda::note};
  return &kBackend;
}

}  // namespace rlguard
