#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "backends/common/backend.h"
#include "rlguard/group.h"

namespace rlguard::ops {

/// Whether torch's CUDA library is loaded. It is not in a ROCm build, whose tensors also say
/// "cuda".
bool has_cuda_streams();

/// Whether the current stream of `device` is being captured in a CUDA graph.
bool is_capturing(at::Device device);

/// Throws if it is. `caller` keeps state
/// on the host, which a replay would not advance.
void refuse_capture(const char* caller, at::Device device);

/// PyTorch's intra-op threads, caching allocator, current stream and process group.
class TorchServices final : public kernels::Services {
 public:
  explicit TorchServices(at::Device device, Group group = {})
      : device_(device), group_(std::move(group)) {}

  void parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& body) override;
  void* scratch(size_t bytes) override;
  void* stream() override;
  double* gather(double* values, int64_t count) override;

 private:
  at::Device device_;
  Group group_;
  /// The allocator orders reuse on the stream, so these may be freed while kernels are queued.
  std::vector<at::Tensor> scratch_;
};

}  // namespace rlguard::ops
