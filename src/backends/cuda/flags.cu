#include "backends/cuda/flags.cuh"

#include "backends/common/flags.h"
#include "backends/cuda/enqueue.cuh"
#include "backends/cuda/reduce.cuh"

namespace rlguard::cuda {
namespace {

constexpr int kPerThread = 16;

__global__ void __launch_bounds__(kBlock)
    flags_kernel(const kernels::UncheckedFlags flags, Progress* progress) {
  const int64_t first = int64_t{blockIdx.x} * kBlock * kPerThread + threadIdx.x;
  int bad = kernels::visit_dtype(flags.values.dtype, [&]<class Stored>(Stored) {
    Stored values[kPerThread] = {};
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      const int64_t at = first + int64_t{i} * kBlock;
      if (at < flags.values.count) values[i] = static_cast<const Stored*>(flags.values.data)[at];
    }
    int count = 0;
#pragma unroll
    for (const Stored value : values) count += kernels::is_flag(value) ? 0 : 1;
    return count;
  });
  bad = reduce_lanes(bad, kWarp, [](int a, int b) { return a + b; });
  if (bad == 0 || lane_number() != 0) return;
  kernels::Tally tally = kernels::Tally::empty();
  tally.count_faults(math::kOutOfDomain, bad);
  tally.blame(0, flags.argument, math::kOutOfDomain);
  progress->tally.add(tally);
  atomicMax(&progress->has_bad_flags, 1U);
}

}  // namespace

void check_flags(const kernels::Launch& launch, Progress* progress, void* stream) {
  for (const kernels::UncheckedFlags& flags : std::span(launch.unchecked, launch.unchecked_count)) {
    enqueue(flags_kernel, {divide_up(flags.values.count, int64_t{kBlock} * kPerThread)}, stream,
            flags, progress);
  }
}

}  // namespace rlguard::cuda
