// What rlguard needs of the CUDA runtime beside its kernels.
#pragma once

#include <cuda_runtime.h>

#include "kernels/backend.h"

namespace rlguard::cuda {

/// Throws unless it is cudaSuccess, and says what to do if the library does not fit the GPU.
void check(cudaError_t error);

/// See kernels::Backend.
void upload(void* to, const void* from, size_t bytes, kernels::Services& services);

}  // namespace rlguard::cuda
