// Stands in for CUDA's header of this name: as much of it as the kernels use, on the emulator.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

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
inline const dim3& blockDim = emulator::block_size;
inline const dim3& gridDim = emulator::grid_size;

using cudaStream_t = void*;
enum cudaError_t : uint8_t {
  cudaSuccess,
  cudaErrorInsufficientDriver,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion
};
enum cudaDeviceAttr : uint8_t {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor
};
#define CUDART_VERSION 13000

inline void cudaGetDevice(int* device) { *device = 0; }
inline void cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? 7 : 5;
}

inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t count, cudaStream_t /*stream*/) {
  std::memset(to, byte, count);
  return cudaSuccess;
}

inline const char* cudaGetErrorString(cudaError_t /*error*/) { return "no error"; }

enum cudaStreamCaptureMode : uint8_t { cudaStreamCaptureModeRelaxed };
inline constexpr unsigned cudaHostAllocPortable = 1, cudaHostAllocMapped = 2;

inline cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaSuccess;
}
inline cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  *memory = ::operator new(bytes);
  return cudaSuccess;
}

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  static_assert((sizeof(Parameters) + ... + 0) <= 32764, "too many bytes of kernel parameters");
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

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  const auto lane = static_cast<int>(threadIdx.x % 32);
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane, line);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flips, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, static_cast<int>(threadIdx.x % 32) ^ flips, line);
}

inline unsigned __ballot_sync(unsigned /*mask*/, bool vote, int line = __builtin_LINE()) {
  return emulator::ballot(vote, line);
}

inline void __syncwarp(int line = __builtin_LINE()) { emulator::exchange(0, 0, line); }

// Only one fiber runs at a time.
inline void __threadfence() {}
inline void __threadfence_system() {}
template <class T>
T atomicAdd(T* to, T value) {
  return std::exchange(*to, *to + value);
}
template <class T>
T atomicMax(T* to, T value) {
  return std::exchange(*to, std::max(*to, value));
}
inline unsigned atomicInc(unsigned* to, unsigned last) {
  return std::exchange(*to, *to >= last ? 0 : *to + 1);
}

inline int min(int a, int b) { return std::min(a, b); }
inline int max(int a, int b) { return std::max(a, b); }
inline int __popc(unsigned x) { return std::popcount(x); }
inline int __clz(int x) { return std::countl_zero(static_cast<unsigned>(x)); }
inline int __ffs(int x) { return x == 0 ? 0 : std::countr_zero(static_cast<unsigned>(x)) + 1; }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline int __float2int_rd(float x) { return static_cast<int>(std::floor(x)); }
inline uint64_t __float2ull_rn(float x) { return static_cast<uint64_t>(std::rint(x)); }
inline int __double2loint(double x) { return static_cast<int>(std::bit_cast<uint64_t>(x)); }
inline int __double2hiint(double x) { return static_cast<int>(std::bit_cast<uint64_t>(x) >> 32); }
inline double __hiloint2double(int high, int low) {
  return std::bit_cast<double>(uint64_t{static_cast<unsigned>(high)} << 32 |
                               static_cast<unsigned>(low));
}
