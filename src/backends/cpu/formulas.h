// The routines of one file of formulas, for the instruction set that the including file names.
#pragma once

#include "backends/cpu/highway.h"

#include "backends/cpu/routines.h"

// Last, so that its templates too are compiled for this instruction set.
#include "backends/common/formula_file.h"

namespace rlguard::cpu::RLGUARD_TARGET {

template <class F, class T>
constexpr Routines<T> routines_of() {
  using S = Steps<F, T>;
  Routines<T> routines{kLanes<T>,
                       F::kInputs,
                       F::kOutputs,
                       F::kRowInputs,
                       F::kRowOutputs,
                       math::kFieldsOf<typename S::RowRecord, Wide>,
                       math::kFieldsOf<typename S::PoolRecord, Wide>,
                       math::kFieldsOf<math::PlanOf<F, Wide>, Wide>,
                       math::IsScan<F>,
                       S::kFastSteps,
                       math::IsLogitReduction<F> ? 0 : kAhead<F>,
                       {},
                       F::kBehaviorInput,
                       S::passes,
                       S::prepare,
                       S::visit,
                       halve<typename S::RowRecord>,
                       halve<typename S::PoolRecord>,
                       S::admit,
                       S::finish};
  static_assert(math::kFieldsOf<typename S::RowRecord, Wide> <= kMaxRecordFields);
  static_assert(math::kFieldsOf<typename S::PoolRecord, Wide> <= kMaxRecordFields);
  static_assert(math::kFieldsOf<math::PlanOf<F, Wide>, Wide> <= kMaxPlanFields);
  static_assert(F::kTemps <= kernels::kMaxTemps && F::kCarries <= kernels::kMaxCarries);
  for (int k = 0; k < F::kInputs; ++k) routines.domains[k] = F::domain(k);
  return routines;
}

template <class F, class T>
  requires(math::IsScan<F> && std::is_same_v<T, float>)
constexpr Routines<T> routines_of() {
  return {};
}

template <class F, class T>
inline constexpr Routines<T> kRoutines = routines_of<F, T>();

}  // namespace rlguard::cpu::RLGUARD_TARGET

HWY_AFTER_NAMESPACE();

namespace rlguard::cpu::RLGUARD_TARGET {

// This runs on any processor.
static const bool registered = formulas::RLGUARD_FORMULAS::each([]<class F>(std::type_identity<F>) {
  constexpr auto kSet = static_cast<int>(kernels::InstructionSet::RLGUARD_TARGET);
  kernels::kernels_of<F>.cpu_float32[kSet] = &kRoutines<F, float>;
  kernels::kernels_of<F>.cpu_float64[kSet] = &kRoutines<F, double>;
});

}  // namespace rlguard::cpu::RLGUARD_TARGET
