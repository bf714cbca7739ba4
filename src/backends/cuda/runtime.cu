#include "backends/cuda/runtime.h"

#include <cstring>
#include <stdexcept>
#include <string>

#include "backends/cuda/enqueue.cuh"
#include "backends/cuda/progress.cuh"

namespace rlguard::cuda {
namespace {

/// Bytes that travel as a kernel's parameters, of which a graph keeps its own copy.
template <size_t kCapacity>
struct Parcel {
  alignas(8) char bytes[kCapacity];
};

template <size_t kCapacity>
__global__ void __launch_bounds__(kBlock)
    upload_kernel(const __grid_constant__ Parcel<kCapacity> parcel, char* to, int bytes) {
  const int at = static_cast<int>(blockIdx.x * kBlock + threadIdx.x) * 8;
  if (at + 8 <= bytes) {
    *reinterpret_cast<uint64_t*>(to + at) = *reinterpret_cast<const uint64_t*>(parcel.bytes + at);
  } else {
    for (int i = at; i < bytes; ++i) to[i] = parcel.bytes[i];
  }
}

template <size_t kCapacity>
size_t upload_some(char* to, const char* from, size_t bytes, void* stream) {
  const auto count = static_cast<int>(std::min(bytes, kCapacity));
  Parcel<kCapacity> parcel;
  std::memcpy(parcel.bytes, from, count);
  enqueue(upload_kernel<kCapacity>, {divide_up(count, 8 * int64_t{kBlock})}, stream, parcel, to,
          count);
  return count;
}

__global__ void note_kernel(const kernels::FaultLogEntry log, const int64_t* health) {
  if (threadIdx.x == 0) note_fault(log, health);
}

std::string advice_for(cudaError_t error) {
  if (error == cudaErrorInsufficientDriver || error == cudaErrorUnsupportedPtxVersion) {
    return ". It was built with CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
           std::to_string(CUDART_VERSION % 1000 / 10) +
           "; update the driver, or build it again with the nvcc of torch.version.cuda";
  }
  if (error != cudaErrorNoKernelImageForDevice) return "";
  int device = 0, major = 0, minor = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  const std::string own = std::to_string(major) + "." + std::to_string(minor);
  return ". It was not built for this GPU's architecture, " + own +
         "; build it again with TORCH_CUDA_ARCH_LIST=" + own;
}

}  // namespace

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("rlguard: cannot launch a CUDA kernel: ") +
                           cudaGetErrorString(error) + advice_for(error));
}

void* map_memory(size_t bytes) {
  // The first call may come during a capture, which forbids this unless it is told otherwise.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode));
  void* memory = nullptr;
  const cudaError_t error =
      cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped);
  cudaThreadExchangeStreamCaptureMode(&mode);
  check(error);
  return memory;
}

void note(const kernels::FaultLogEntry& log, const int64_t* health, kernels::Services& services) {
  enqueue(note_kernel, {1, kWarp}, services.stream(), log, health);
}

void upload(void* to, const void* from, size_t bytes, kernels::Services& services) {
  // A launch takes longer the more parameters it has, and may have 32,764 bytes of them.
  constexpr size_t kSmall = 4000, kLarge = 32'000;
  for (size_t done = 0; done < bytes;) {
    done += (bytes - done > kSmall ? upload_some<kLarge>
                                   : upload_some<kSmall>)(static_cast<char*>(to) + done,
                                                          static_cast<const char*>(from) + done,
                                                          bytes - done, services.stream());
  }
}

}  // namespace rlguard::cuda
