// The back end, and the general kernels for sampling.

#include "backends/cuda/lists.h"
#include "backends/cuda/runtime.h"
#include "backends/cuda/sampler.cuh"
#include "backends/cuda/tile_sampler.h"

namespace rlguard {
namespace {

void run(const kernels::Launch& launch, kernels::Services& services) {
  launch.formula->cuda(launch, services);
}

void draw(const kernels::Launch& launch, kernels::Services& services) {
  if (cuda::draw_by_tiles(launch, services)) return;
  launch.float64 ? cuda::draw_as<double>(launch, services) : cuda::draw_as<float>(launch, services);
}

}  // namespace

const kernels::Backend* kernels::cuda_backend() {
  static constexpr Backend kBackend{.name = "cuda",
                                    .run = run,
                                    .draw = draw,
                                    .scan_norms = cuda::scan_norms,
                                    .rescale = cuda::rescale,
                                    .on_host = false,
                                    .summarize = cuda::summarize,
                                    .upload = cuda::upload,
                                    .map_memory = cuda::map_memory,
                                    .note = cuda::note};
  return &kBackend;
}

}  // namespace rlguard
