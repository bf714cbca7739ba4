// Where the operators find a formula's kernels.
#pragma once

#include "rlguard/math/shapes.h"

namespace at {
class Tensor;
}
namespace rlguard::cpu {
template <class T>
struct Routines;
}
namespace rlguard::ops {
struct Job;
}

namespace rlguard::kernels {

struct Launch;
class Services;

enum class InstructionSet : uint8_t { baseline, sse4, avx2, avx512, kCount };

struct KernelTable {
  bool counts_rows;
  bool is_scan;
  int behavior_input;
  int params_size;

  /// Each back end fills in its own as the library loads. One that was not built stays null.
  const cpu::Routines<float>* cpu_float32[static_cast<int>(InstructionSet::kCount)] = {};
  const cpu::Routines<double>* cpu_float64[static_cast<int>(InstructionSet::kCount)] = {};
  void (*cuda)(const Launch&, Services&) = nullptr;
  void (*portable)(const ops::Job&, const void* params, const int64_t* label,
                   const at::Tensor& health) = nullptr;
};

template <class F>
inline constinit KernelTable kernels_of{math::IsLogitReduction<F>, math::IsScan<F>,
                                        F::kBehaviorInput, sizeof(typename F::Params)};

}  // namespace rlguard::kernels
