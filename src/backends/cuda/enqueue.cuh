// Starts kernels and borrows their memory. Nothing here waits for the device or allocates from
// CUDA, so a launch can be captured in a graph.
#pragma once

#include <cuda_runtime.h>

#include "backends/common/backend.h"
#include "backends/cuda/runtime.h"
#include "backends/cuda/teams.h"

namespace rlguard::cuda {

struct Grid {
  int64_t blocks;
  int threads = kBlock;
};

template <class... Parameters, class... Arguments>
void enqueue(void (*kernel)(Parameters...), Grid grid, void* stream,
             const Arguments&... arguments) {
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.stream = static_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <class T>
void enqueue_zeroing(T* object, void* stream) {
  check(cudaMemsetAsync(object, 0, sizeof(T), static_cast<cudaStream_t>(stream)));
}

template <class T>
struct Room {
  T*& pointer;
  int64_t count;  ///< With 0, the pointer is left null.

  size_t bytes() const { return divide_up(count * static_cast<int64_t>(sizeof(T)), 128) * 128; }
};
template <class T>
Room(T*&, int64_t) -> Room<T>;

/// One allocation serves them all.
template <class... T>
void borrow(kernels::Services& services, const Room<T>&... rooms) {
  const size_t bytes = (rooms.bytes() + ...);
  if (bytes == 0) return;
  char* next = static_cast<char*>(services.scratch(bytes));
  ((rooms.pointer = rooms.count > 0
                        ? reinterpret_cast<T*>(std::exchange(next, next + rooms.bytes()))
                        : nullptr),
   ...);
}

}  // namespace rlguard::cuda
