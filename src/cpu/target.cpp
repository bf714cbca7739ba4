// Compiled once for each instruction set: every formula's routines, and the conversions.
#include "cpu/highway.h"

#include "cpu/convert.h"
#include "cpu/routines.h"
#include "kernels/catalog.h"

namespace rlguard::cpu::RLGUARD_TARGET {
namespace {

template <class F, class T>
constexpr Routines<T> routines_of() {
  using S = Steps<F, T>;
  Routines<T> routines{F::kInputs,
                       F::kOutputs,
                       F::kRowInputs,
                       F::kRowOutputs,
                       math::kFieldsOf<typename S::RowRecord, Wide>,
                       math::kFieldsOf<typename S::PoolRecord, Wide>,
                       math::kFieldsOf<math::PlanOf<F, Wide>, Wide>,
                       F::kRecurs,
                       {},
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
  for (int k = 0; k < F::kInputs; ++k) routines.domains[k] = F::domain(k);
  return routines;
}

template <class F, class T>
  requires(F::kRecurs && std::is_same_v<T, float>)
constexpr Routines<T> routines_of() {
  return {};
}

template <class T, class... Formulas>
constexpr Routines<T> kFormulas[] = {routines_of<Formulas, T>()...};

template <class T, class... Formulas>
constexpr Toolkit<T> toolkit_of(kernels::FormulaList<Formulas...> /*catalog*/) {
  static_assert(kLanes<T> <= kMaxLanes);
  return {kLanes<T>, read<T>, write<T>, diagnose<T>, kFormulas<T, Formulas...>};
}

}  // namespace

extern constinit const Target kTarget{toolkit_of<float>(kernels::Catalog()),
                                      toolkit_of<double>(kernels::Catalog()), read_mask,
                                      write_mask};

}  // namespace rlguard::cpu::RLGUARD_TARGET

HWY_AFTER_NAMESPACE();
