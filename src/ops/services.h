#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "kernels/backend.h"

namespace rlguard::ops {

/// Whether torch's CUDA library is loaded. It is not in a ROCm build, whose tensors also say
/// "cuda".
RLGUARD_API bool has_cuda_streams();

/// PyTorch's intra-op threads, caching allocator and current stream.
class TorchServices final : public kernels::Services {
 public:
  explicit TorchServices(at::Device device) : device_(device) {}

  void parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& body) override;
  void* scratch(size_t bytes) override;
  void* stream() override;

 private:
  at::Device device_;
  /// The allocator orders reuse on the stream, so these may be freed while kernels are queued.
  std::vector<at::Tensor> scratch_;
};

}  // namespace rlguard::ops
