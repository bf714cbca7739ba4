#include "core/services.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <dlfcn.h>
#include <torch/csrc/stable/c/shim.h>

namespace rlguard::ops {
namespace {

using GetStream = AOTITorchError (*)(int32_t device, void** stream);
using IsCapturing = int (*)(void* stream, int* status);

/// Looked up at run time, so that one library serves CPU-only and CUDA builds of torch.
template <class Function>
Function loaded_function(const char* library_name, const char* name) {
  void* library = dlopen(library_name, RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<Function>(library != nullptr ? dlsym(library, name) : nullptr);
}

GetStream stream_getter() {
  static const auto getter =
      loaded_function<GetStream>("libtorch_cuda.so", "aoti_torch_get_current_cuda_stream");
  return getter;
}

}  // namespace

bool has_cuda_streams() { return stream_getter() != nullptr; }

bool is_capturing(at::Device device) {
  if (!device.is_cuda() || !has_cuda_streams()) return false;
  static const auto ask = loaded_function<IsCapturing>("libcuda.so.1", "cuStreamIsCapturing");
  int status = 0;
  ask(TorchServices(device).stream(), &status);
  return status != 0;
}

void refuse_capture(const char* caller, at::Device device) {
  TORCH_CHECK(
      !is_capturing(device), caller,
      " cannot be captured in a CUDA graph, since a replay would not count as a step. Call it "
      "outside the graph, after each replay.");
}

void TorchServices::parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& body) {
  // Unlike at::parallel_for, the C entry point uses all threads without our being built with
  // OpenMP.
  const auto* context = &body;
  const AOTITorchError error = torch_parallel_for(
      0, count, 1,
      [](int64_t begin, int64_t end, void* held) {
        (**static_cast<decltype(&context)>(held))(begin, end);
      },
      static_cast<void*>(&context));
  TORCH_CHECK(error == AOTI_TORCH_SUCCESS, "rlguard: a worker thread failed");
}

void* TorchServices::scratch(size_t bytes) {
  const auto options = at::TensorOptions().device(device_).dtype(at::kByte);
  return scratch_.emplace_back(at::empty({static_cast<int64_t>(bytes)}, options))
      .mutable_data_ptr();
}

double* TorchServices::gather(double* values, int64_t count) {
  const at::Tensor own =
      at::from_blob(values, {count}, at::TensorOptions().device(device_).dtype(at::kDouble));
  return scratch_.emplace_back(group_.gather(own)).mutable_data_ptr<double>();
}

void* TorchServices::stream() {
  void* stream = nullptr;
  if (device_.is_cuda()) {
    TORCH_CHECK(stream_getter()(device_.index(), &stream) == AOTI_TORCH_SUCCESS,
                "rlguard: cannot get the current stream of ", device_);
  }
  return stream;
}

}  // namespace rlguard::ops
