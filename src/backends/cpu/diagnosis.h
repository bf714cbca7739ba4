// Sorts out the bad values of a tile, without a branch on where they are.
#pragma once

#include "backends/cpu/lanes.h"
#include "backends/cpu/target.h"

namespace rlguard::cpu::RLGUARD_TARGET {

/// Calls `use(first)` with a function of a position. That gives the value of input `k` if it is
/// not finite, 1 if it is otherwise bad, and else its second argument.
template <class T, class Use>
HWY_INLINE void with_screen(const Tile<T>& tile, const Routines<T>& formula, int k, Use use) {
  using V = Lanes<T>;
  const auto load = [values = tile.inputs[k], index_mask = tile.index_masks[k]](int i)
                        HWY_ATTR { return V::load(values + (i & index_mask)); };
  const math::Domain domain = formula.domains[k];
  if (domain == math::Domain::kFinite && k != formula.behavior_input) {
    return use([=](int i, V later)
                   HWY_ATTR { return select(math::is_finite(load(i)), later, load(i)); });
  }
  const V stand_in(k == formula.behavior_input ? tile.stand_in : math::kNan);
  use([=](int i, V later) HWY_ATTR {
    const V x = math::without_stand_in(load(i), stand_in);
    return select(math::in_domain(domain, x), later, select(math::is_finite(x), V(1), x));
  });
}

template <class T>
HWY_FLATTEN void diagnose(const Tile<T>& tile, const Routines<T>& formula, uint8_t* used,
                          int64_t* faults) {
  using V = Lanes<T>;
  const int count = tile.steps * tile.pitch;
  // Each position's first bad value among the later inputs, or 0. At first, all share one vector.
  T* firsts = tile.status;
  int index_mask = 0;
  V(0).store(firsts);
  for (int k = formula.inputs - 1; k > 0; --k) {
    const bool is_good_constant = tile.index_masks[k] != -1 && k != formula.behavior_input &&
                                  math::in_domain(formula.domains[k], *tile.inputs[k]);
    if (is_good_constant || formula.domains[k] == math::Domain::kUnchecked) continue;
    with_screen(tile, formula, k, [&](auto first) HWY_ATTR {
      // Backward, so that the shared vector is overwritten last.
      for (int i = count - kLanes<T>; i >= 0; i -= kLanes<T>)
        first(i, V::load(firsts + (i & index_mask))).store(firsts + i);
    });
    index_mask = -1;
  }
  const uint8_t* keep = tile.keep;
  // By value, since a store of bytes may alias all that a reference can reach.
  with_screen(tile, formula, 0, [=](auto first) HWY_ATTR {
    math::Array<V, math::kFaultKinds> counts{V(0), V(0), V(0), V(0)};
    for (int i = 0; i < count; i += kLanes<T>) {
      const LaneMask<T> kept = load_keep<T>(keep + i);
      const V x = only(kept, first(i, V::load(firsts + (i & index_mask))));
      const LaneMask<T> kinds[] = {math::is_nan(x), x == V(math::kInfinity),
                                   x == V(-math::kInfinity), x == V(1)};
      math::repeat<math::kFaultKinds>(
          [&](int k) HWY_ATTR { counts[k] = select(kinds[k], counts[k] + V(1), counts[k]); });
      store_keep(kept && x == V(0), used + i);
    }
    math::repeat<math::kFaultKinds>(
        [&](int k) HWY_ATTR { faults[k] += static_cast<int64_t>(counts[k].sum()); });
  });
}

}  // namespace rlguard::cpu::RLGUARD_TARGET
