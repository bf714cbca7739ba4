// Which launches the dense kernel takes.
#pragma once

#include "backends/cuda/teams.h"

namespace rlguard::math {
struct AdjustedTemperatureGradient;
struct KeptTokens;
struct LogRatio;
struct Mean;
struct PlanDraws;
struct Stats;
struct Temperature;
struct TemperatureGradient;
struct TokenTemperatureGradient;
struct TopKKl;
struct Whiten;
}  // namespace rlguard::math

namespace rlguard::cuda {

/// About 128 bytes of float32 in flight for each thread, and few merges for each value.
template <class F>
inline constexpr int kDenseRun = F::kInputs == 1   ? 32
                                 : F::kInputs == 2 ? 16
                                                   : 8;

/// The order of a row's operands.
template <class F>
struct DenseOperands {
  static constexpr int kMask = F::kInputs, kOutputs = kMask + 1, kValid = kOutputs + F::kOutputs;
  static constexpr int kCount = kValid + 1;

  RLGUARD_INLINE static const kernels::Operand& operand(const kernels::Launch& launch, int k) {
    if (k < kMask) return launch.inputs[k];
    return k == kMask ? launch.mask : k < kValid ? launch.outputs[k - kOutputs] : launch.valid;
  }
};

template <class F>
inline constexpr bool kIsLoss = requires(typename F::Params params) { params.reduction; };

template <class F, class... Listed>
inline constexpr bool kIsOneOf = (std::is_same_v<F, Listed> || ...);

/// The formulas that a trainer runs on every token or logit. Each costs two kernels to build.
template <class F>
inline constexpr bool kHasDenseKernel =
    kIsLoss<F> || kIsOneOf<F, math::Stats, math::Mean, math::Whiten, math::LogRatio> ||
    (std::is_base_of_v<math::ReadsLogits, F> &&
     !kIsOneOf<F, math::PlanDraws, math::KeptTokens, math::TopKKl, math::TemperatureGradient,
               math::TokenTemperatureGradient, math::AdjustedTemperatureGradient>);

/// The kWidth of the dense kernel for a launch, or 0 if there is none.
template <class F>
int dense_width(const kernels::Launch& launch) {
  using kernels::DType;
  using Operands = DenseOperands<F>;
  const kernels::Geometry& geometry = launch.geometry;
  constexpr int64_t kLongest = int64_t{1} << 30;  // Positions are 32-bit there.
  if (geometry.rows == 0 || geometry.order != nullptr || geometry.length > kLongest ||
      Teams::mean_length(geometry) < kWarp * kDenseRun<F> / 2 ||
      launch.inputs[0].strides.step != 1) {
    return 0;
  }
  int width = 4;
  for (int k = 0; k < Operands::kCount; ++k) {
    const kernels::Operand& operand = Operands::operand(launch, k);
    if (!operand.present() || (k <= Operands::kMask && operand.strides.step == 0)) continue;
    if (operand.strides.step != 1) return 0;
    if (k == Operands::kMask || k == Operands::kValid || operand.dtype == DType::kFloat32) continue;
    if (operand.dtype != DType::kFloat16 && operand.dtype != DType::kBFloat16) return 0;
    width = 8;
  }
  return width;
}

}  // namespace rlguard::cuda
