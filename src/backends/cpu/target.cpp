// Compiled once for each instruction set: the conversions, and what serves all formulas.
#include "backends/cpu/highway.h"

#include "backends/cpu/blocks.h"
#include "backends/cpu/diagnosis.h"
#include "backends/cpu/sampler.h"
#include "backends/cpu/short_sampler.h"

namespace rlguard::cpu::RLGUARD_TARGET {
namespace {

template <class T>
constexpr Toolkit<T> toolkit() {
  static_assert(kLanes<T> <= kMaxLanes);
  return {kLanes<T>,
          read_block<T>,
          write_block<T>,
          clear<T>,
          diagnose<T>,
          Sampler<T>::draw,
          ShortSampler<T>::draw,
          kernels::InstructionSet::RLGUARD_TARGET};
}

}  // namespace

extern constinit const Target kTarget{toolkit<float>(), toolkit<double>(), read_mask,
                                      write_block<uint8_t>};

}  // namespace rlguard::cpu::RLGUARD_TARGET

HWY_AFTER_NAMESPACE();
