// Stands in for CUDA's header of this name: as much of it as the kernels use, on the emulator.
#pragma once

#include <cstring>

#include "emulator/emulator.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
// Blocks run one at a time.
#define __shared__ static
// Empty, since the standard library writes __attribute__((__noinline__)).
#define __noinline__

using dim3 = emulator::Index;
inline const dim3& threadIdx = emulator::thread_index;
inline const dim3& blockIdx = emulator::block_index;
inline const dim3& gridDim = emulator::grid_size;

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess };

inline const char* cudaGetErrorString(cudaError_t /*error*/) { return "no error"; }

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 4096, "too many bytes of kernel parameters");
  emulator::launch(config->gridDim.x, config->blockDim.x, config->stream,
                   [&] { kernel(arguments...); });
  return cudaSuccess;
}

inline void __syncthreads(int line = __builtin_LINE()) { emulator::barrier(line); }

inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  static int votes;
  emulator::barrier(line);
  votes = 0;
  emulator::barrier(line);
  votes |= vote;
  emulator::barrier(line);
  return votes;
}

/// The whole warp must take part, whatever the mask says.
template <class T>
T __shfl_sync(unsigned /*mask*/, T value, int lane, int line = __builtin_LINE()) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulator::exchange(bits, lane % 32, line);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  const auto lane = static_cast<int>(threadIdx.x % 32);
  return __shfl_sync(mask, value, lane + distance < 32 ? lane + distance : lane, line);
}
