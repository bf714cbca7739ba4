// Sorts out the bad values of a tile, without a branch on where they are.
#pragma once

#include "backends/cpu/lanes.h"
#include "backends/cpu/target.h"

namespace rlguard::cpu::RLGUARD_TARGET {

template <class T>
void diagnose(const Tile<T>& tile, const Routines<T>& formula, uint8_t* HWY_RESTRICT used,
              int64_t* faults) {
  using V = Lanes<T>;
  const int count = tile.steps * tile.pitch;
  T* HWY_RESTRICT firsts = tile.status;
  // Each position is left with its first bad value, with 1 for one that is finite, or with 0.
  for (int i = 0; i < count; i += kLanes<T>) V(0).store(firsts + i);
  for (int k = formula.inputs - 1; k >= 0; --k) {
    const T* values = tile.inputs[k];
    const int index_mask = tile.index_masks[k];
    const math::Domain domain = formula.domains[k];
    const auto note = [&](auto screened) HWY_ATTR {
      for (int i = 0; i < count; i += kLanes<T>) {
        const V x = screened(V::load(values + (i & index_mask)));
        select(math::is_finite(x), V::load(firsts + i), x).store(firsts + i);
      }
    };
    if (domain == math::Domain::kFinite && k == formula.behavior_input) {
      note([&](V x) HWY_ATTR { return math::without_stand_in(x, V(tile.stand_in)); });
    } else if (domain == math::Domain::kFinite && (index_mask == -1 || !std::isfinite(*values))) {
      note([](V x) HWY_ATTR { return x; });
    }
    for (int i = 0; domain > math::Domain::kFinite && i < count; i += kLanes<T>) {
      const V x = V::load(values + (i & index_mask));
      select(math::in_domain(domain, x), V::load(firsts + i), select(math::is_finite(x), V(1), x))
          .store(firsts + i);
    }
  }
  math::Array<V, math::kFaultKinds> counts{V(0), V(0), V(0), V(0)};
  for (int i = 0; i < count; i += kLanes<T>) {
    const V x = only(load_keep<T>(tile.keep + i), V::load(firsts + i));
    const LaneMask<T> kinds[] = {math::is_nan(x), x == V(math::kInfinity), x == V(-math::kInfinity),
                                 x == V(1)};
    math::repeat<math::kFaultKinds>(
        [&](int k) HWY_ATTR { counts[k] = counts[k] + math::one_if<V>(kinds[k]); });
  }
  const uint8_t* HWY_RESTRICT keep = tile.keep;
  for (int i = 0; i < count; ++i) used[i] = (keep[i] != 0) & (firsts[i] == 0);
  for (int k = 0; k < math::kFaultKinds; ++k) faults[k] += static_cast<int64_t>(counts[k].sum());
}

}  // namespace rlguard::cpu::RLGUARD_TARGET
