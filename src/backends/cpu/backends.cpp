// Chooses among the instruction sets at run time.
#include "backends/common/summary.h"
#include "backends/cpu/driver.h"
#include "backends/cpu/lists.h"

namespace rlguard {
namespace cpu {

#define RLGUARD_DECLARE_TARGET(name)       \
  namespace name {                         \
  extern const Target kTarget;             \
  extern const ListRoutines kListRoutines; \
  }
RLGUARD_DECLARE_TARGET(baseline)
RLGUARD_DECLARE_TARGET(sse4)
RLGUARD_DECLARE_TARGET(avx2)
RLGUARD_DECLARE_TARGET(avx512)
#undef RLGUARD_DECLARE_TARGET

namespace {

void summarize(const kernels::Summary& summary, kernels::Services& /*services*/) {
  math::Magnitudes all{};
  for (int64_t k = 0; k < summary.count; ++k) all = merge(all, summary.take(k));
  summary.finish(all);
}

template <const Target& kTarget, const ListRoutines& kLists>
kernels::Backend backend_on(const char* name) {
  return {
      name,
      [](const Launch& launch, kernels::Services& services) { run(kTarget, launch, services); },
      [](const Launch& launch, kernels::Services& services) { draw(kTarget, launch, services); },
      [](const kernels::NormScan& list, kernels::Services& services) {
        scan_norms(kLists, list, services);
      },
      [](const kernels::Rescaling& list, kernels::Services& services) {
        rescale(kLists, list, services);
      },
      /*on_host=*/true,
      summarize};
}

}  // namespace
}  // namespace cpu

std::vector<kernels::Backend> kernels::cpu_backends() {
  std::vector<Backend> backends;
  // Asking the compiler's runtime, not Highway's, keeps libhwy out of the link.
#ifdef RLGUARD_HAS_avx512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512cd")) {
    backends.push_back(cpu::backend_on<cpu::avx512::kTarget, cpu::avx512::kListRoutines>("avx512"));
  }
#endif
#ifdef RLGUARD_HAS_avx2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    backends.push_back(cpu::backend_on<cpu::avx2::kTarget, cpu::avx2::kListRoutines>("avx2"));
  }
#endif
#ifdef RLGUARD_HAS_sse4
  if (__builtin_cpu_supports("sse4.2")) {
    backends.push_back(cpu::backend_on<cpu::sse4::kTarget, cpu::sse4::kListRoutines>("sse4"));
  }
#endif
  backends.push_back(
      cpu::backend_on<cpu::baseline::kTarget, cpu::baseline::kListRoutines>("baseline"));
  return backends;
}

}  // namespace rlguard
