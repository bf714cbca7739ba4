// What rlguard needs of the CUDA runtime beside its kernels.
#pragma once

#include <cuda_runtime.h>

#include "backends/common/backend.h"

namespace rlguard::cuda {

/// Throws unless it is cudaSuccess, and says what to do if the library does not fit the GPU.
void check(cudaError_t error);

/// For these three, see kernels::Backend.
void* map_memory(size_t bytes);
void note(const kernels::FaultLogEntry& log, const int64_t* health, kernels::Services& services);
void upload(void* to, const void* from, size_t bytes, kernels::Services& services);

}  // namespace rlguard::cuda
