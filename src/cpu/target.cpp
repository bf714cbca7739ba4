// Compiled once for each instruction set: every formula's routines, and the conversions.
#include "cpu/highway.h"

#include "cpu/blocks.h"
#include "cpu/diagnosis.h"
#include "cpu/routines.h"
#include "cpu/sampler.h"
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
                       F::kAdds,
                       F::kRecurs,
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
  for (int k = 0; k < F::kInputs; ++k) routines.domains[k] = F::domain(k);
  return routines;
}

template <class F, class T>
  requires(F::kRecurs && std::is_same_v<T, float>)
constexpr Routines<T> routines_of() {
  return {};
}

template <class T>
constexpr auto kFormulas =
    kernels::Catalog::table([]<class F>(std::type_identity<F>) { return routines_of<F, T>(); });

template <class T>
constexpr Toolkit<T> toolkit() {
  static_assert(kLanes<T> <= kMaxLanes);
  return {kLanes<T>,   read_block<T>,    write_block<T>,     clear<T>,
          diagnose<T>, Sampler<T>::draw, kFormulas<T>.data()};
}

}  // namespace

extern constinit const Target kTarget{toolkit<float>(), toolkit<double>(), read_block<uint8_t>,
                                      write_block<uint8_t>};

}  // namespace rlguard::cpu::RLGUARD_TARGET

HWY_AFTER_NAMESPACE();
