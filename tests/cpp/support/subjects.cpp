#include <ATen/detail/CUDAHooksInterface.h>

#include "remote/client.h"
#include "support/subject.h"

namespace rlguard::test {
namespace {

// CTest recognises a skipped run by the words "CUDA cannot run".
std::string why_cuda_cannot_run() {
  if (kernels::cuda_backend() == nullptr) return "CUDA cannot run: this build has no CUDA kernels";
  if (!at::detail::getCUDAHooks().hasCUDA()) return "CUDA cannot run: torch finds no GPU";
  return {};
}

}  // namespace

std::vector<Subject> subjects() {
  if (const kernels::Backend* remote = remote::backend())
    return {{.name = "remote", .backend = remote, .slow = true}};
  static const std::vector<kernels::Backend> cpu_backends = kernels::cpu_backends();
  std::vector<Subject> all;
  all.reserve(cpu_backends.size() + 2);
  for (const kernels::Backend& backend : cpu_backends) {
    all.push_back({.name = std::string("cpu_") + backend.name, .backend = &backend});
  }
  all.push_back({.name = "portable", .backend = nullptr});
  all.push_back({.name = "cuda", .device = {c10::kCUDA, 0}, .skip_reason = why_cuda_cannot_run()});
  return all;
}

}  // namespace rlguard::test
