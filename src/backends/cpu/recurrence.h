// Solves x[i] = offset[i] + gain[i] * x[i + 1] backward, a vector at a time.
#pragma once

#include "backends/cpu/lanes.h"
#include "backends/cpu/target.h"

namespace rlguard::cpu::RLGUARD_TARGET {

template <class T>
HWY_INLINE Lanes<T> first_lane(Lanes<T> x) {
  return Lanes<T>::broadcast(hn::GetLane(x.raw));
}

/// In each group of 2 * `half` lanes, the first half takes the first value of the second, and the
/// second takes `beyond`.
HWY_INLINE Wide from_next_half(Wide x, int half, Wide beyond) {
#if HWY_TARGET != HWY_SCALAR
  // A shuffle within 128 bits is several times as fast.
  if (half == 1) return hn::InterleaveUpper(Tag<double>(), x.raw, beyond.raw);
#endif
  const hn::RebindToSigned<Tag<double>> ints;
  const auto lanes = hn::Iota(ints, 0), bit = hn::Set(ints, half);
  const auto indices = hn::And(hn::Or(lanes, bit), hn::Set(ints, -half));
  const Wide taken = hn::TableLookupLanes(x.raw, hn::IndicesFromVec(Tag<double>(), indices));
  return select({hn::RebindMask(Tag<double>(), hn::TestBit(lanes, bit))}, beyond, taken);
}

/// Gives each lane's x, and moves `x` from past the vector to its start. Across rows, each lane is
/// a recurrence of its own.
template <class T, class V = Lanes<T>>
HWY_INLINE V step_back(math::Affine<Lanes<T>> map, Lanes<T>& x, bool across) {
  if (across) return x = map(x);
  // By doubling, each lane's map comes to reach the end of the vector.
  math::repeat<std::countr_zero(unsigned{kLanes<T>})>([&](int round) RLGUARD_ALWAYS HWY_ATTR {
    map = map.after(
        {from_next_half(map.offset, 1 << round, V(0)), from_next_half(map.gain, 1 << round, V(1))});
  });
  // The next vector then waits for one multiply-add, and for no shuffle.
  const math::Affine<V> whole{first_lane(map.offset), first_lane(map.gain)};
  return map(std::exchange(x, whole(x)));
}

}  // namespace rlguard::cpu::RLGUARD_TARGET
