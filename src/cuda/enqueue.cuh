// Starts kernels and borrows their memory. Nothing here waits for the device or allocates from
// CUDA, so a launch can be captured in a graph.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/teams.h"
#include "kernels/backend.h"

namespace rlguard::cuda {

template <class... Parameters, class... Arguments>
void enqueue(void (*kernel)(Parameters...), int64_t blocks, void* stream,
             const Arguments&... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(kBlock);
  config.stream = static_cast<cudaStream_t>(stream);
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("rlguard: cannot launch a CUDA kernel: ") +
                             cudaGetErrorString(error));
  }
}

template <class T>
T* scratch(kernels::Services& services, bool needed, int64_t count) {
  if (!needed) return nullptr;
  return static_cast<T*>(services.scratch(sizeof(T) * std::max<int64_t>(count, 1)));
}

}  // namespace rlguard::cuda
