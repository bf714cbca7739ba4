// In this program `cpu_backends` and `cuda_backend` are its own sanitized copies of the kernels.
#include "support/subject.h"

namespace rlguard::test {

std::vector<Subject> subjects() {
  static const kernels::Backend cpu = kernels::cpu_backends().front();
  return {{.name = "emulated_cuda", .backend = kernels::cuda_backend(), .slow = true},
          {.name = "sanitized_cpu", .backend = &cpu, .slow = true}};
}

}  // namespace rlguard::test
