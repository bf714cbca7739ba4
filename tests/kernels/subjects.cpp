// In this program `cpu_backends` and `cuda_backend` are its own sanitized copies of the kernels.
#include "support/subject.h"

namespace rlguard::test {

std::vector<Subject> subjects() {
  static const std::vector<kernels::Backend> cpu_backends = kernels::cpu_backends();
  std::vector<Subject> all{
      {.name = "emulated_cuda", .backend = kernels::cuda_backend(), .slow = true}};
  for (const kernels::Backend& backend : cpu_backends) {
    all.push_back(
        {.name = std::string("sanitized_") + backend.name, .backend = &backend, .slow = true});
  }
  return all;
}

}  // namespace rlguard::test
