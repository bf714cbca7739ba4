// Solves x[i] = offset[i] + gain[i] * x[i + 1] backward, a vector at a time.
#pragma once

#include "backends/cpu/lanes.h"
#include "backends/cpu/target.h"

namespace rlguard::cpu::RLGUARD_TARGET {

template <class T>
HWY_INLINE Lanes<T> first_lane(Lanes<T> x) {
  return Lanes<T>::broadcast(hn::GetLane(x.raw));
}

/// Each lane takes the value `reach` lanes on, or `beyond` if there is none.
template <class T>
HWY_INLINE Lanes<T> lanes_ahead(Lanes<T> x, int reach, Lanes<T> beyond) {
  const hn::RebindToSigned<Tag<T>> ints;
  const auto indices = hn::And(hn::Iota(ints, reach), hn::Set(ints, kLanes<T> - 1));
  const Lanes<T> turned = hn::TableLookupLanes(x.raw, hn::IndicesFromVec(Tag<T>(), indices));
  return select(Lanes<T>::iota() < Lanes<T>(kLanes<T> - reach), turned, beyond);
}

/// Gives each lane's x, and moves `x` from past the vector to its start. Across rows, each lane is
/// a recurrence of its own.
template <class T, class V = Lanes<T>>
HWY_INLINE V step_back(math::Affine<Lanes<T>> map, Lanes<T>& x, bool across) {
  if (across) return x = map(x);
  // By doubling, each lane's map comes to reach the end of the vector.
  math::repeat<std::countr_zero(unsigned{kLanes<T>})>([&](int round) RLGUARD_ALWAYS HWY_ATTR {
    map = map.after(
        {lanes_ahead(map.offset, 1 << round, V(0)), lanes_ahead(map.gain, 1 << round, V(1))});
  });
  // The next vector then waits for one multiply-add, and for no shuffle.
  const math::Affine<V> whole{first_lane(map.offset), first_lane(map.gain)};
  return map(std::exchange(x, whole(x)));
}

}  // namespace rlguard::cpu::RLGUARD_TARGET
