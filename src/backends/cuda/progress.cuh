// What the blocks of a launch share: the counts for the health, and how many blocks are done. These
// are integers, so the order of the atomics changes nothing.
#pragma once

#include <cuda_runtime.h>

#include "backends/common/launch.h"

namespace rlguard::cuda {

/// A Tally that many threads add to. All 0 when empty.
struct SharedTally {
  unsigned long long words[kernels::kLabel];  ///< The culprit's counts down from kNone.

  __device__ __noinline__ void add(const kernels::Tally& tally) {
#pragma unroll
    for (int w = 0; w < kernels::kLabel; ++w) {
      const auto word = static_cast<unsigned long long>(flipped(w, tally.words[w]));
      if (word != 0)
        w == kernels::kCulprit ? atomicMax(words + w, word) : atomicAdd(words + w, word);
    }
  }

  __device__ __forceinline__ kernels::Tally read() const volatile {
    kernels::Tally tally;
#pragma unroll
    for (int w = 0; w < kernels::kLabel; ++w) {
      tally.words[w] = flipped(w, static_cast<int64_t>(words[w]));
    }
    return tally;
  }

 private:
  __device__ __forceinline__ static int64_t flipped(int w, int64_t word) {
    return w == kernels::kCulprit ? kernels::Culprit::kNone - word : word;
  }
};

__device__ __forceinline__ void note_fault(const kernels::FaultLogEntry& log,
                                           const int64_t* health) {
  log.note(health, [] { __threadfence_system(); });
}

/// Zeroed before a launch's first kernel.
struct Progress {
  SharedTally tally;
  unsigned blocks_done;
  unsigned has_bad_flags;

  /// True in the block that calls it last, which then sees all that the others wrote before. The
  /// whole block calls it. The count is 0 again for the next kernel.
  __device__ __forceinline__ bool is_last_block() {
    __syncthreads();
    if (gridDim.x == 1) return true;
    bool last = false;
    if (threadIdx.x == 0) {
      __threadfence();
      last = atomicInc(&blocks_done, gridDim.x - 1) == gridDim.x - 1;
      if (last) __threadfence();
    }
    return __syncthreads_or(last ? 1 : 0) != 0;
  }

  /// One thread of the last block calls this.
  __device__ __noinline__ void close(const kernels::Launch& launch) const {
    kernels::write_health(launch, tally.read());
    if (launch.fault_log.logs != nullptr) note_fault(launch.fault_log, launch.health);
  }
};

}  // namespace rlguard::cuda
