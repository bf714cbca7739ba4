// Solves x[i] = offset[i] + gain[i] * x[i + 1] backward over one run, a vector at a time.
#pragma once

#include "cpu/lanes.h"
#include "cpu/target.h"

namespace rlguard::cpu::RLGUARD_TARGET {

template <class T>
class Recurrence {
 public:
  using V = Lanes<T>;

  HWY_INLINE void push(V offset, V gain) {
    offset.store(offsets_ + size_);
    gain.store(gains_ + size_);
    size_ += kLanes<T>;
  }

  /// `beyond` is x past the end. Writes x at the start to `carry`, and gives each position's next
  /// x.
  HWY_INLINE const T* solve(V beyond, bool across, T* carry) {
    if (!across) widen_steps();
    V x = beyond;
    x.store(offsets_ + size_);
    for (int i = size_ - kLanes<T>; i >= 0; i -= kLanes<T>) {
      x = V::load(offsets_ + i) + V::load(gains_ + i) * x;
      x.store(offsets_ + i);
    }
    (across ? x : V::broadcast(offsets_[0])).store(carry);
    return offsets_ + (across ? kLanes<T> : 1);
  }

 private:
  /// Along a row, composes each step with the next by doubling, until it spans a vector. The lanes
  /// are then independent, as they are across rows.
  HWY_INLINE void widen_steps() {
    V(0).store(offsets_ + size_);
    V(1).store(gains_ + size_);
    for (int reach = 1; reach < kLanes<T>; reach *= 2) {
      for (int i = 0; i < size_; i += kLanes<T>) {
        const math::Affine<V> own{V::load(offsets_ + i), V::load(gains_ + i)};
        const math::Affine<V> both =
            own.after({V::load(offsets_ + i + reach), V::load(gains_ + i + reach)});
        both.offset.store(offsets_ + i);
        both.gain.store(gains_ + i);
      }
    }
  }

  alignas(64) T offsets_[(kRunSteps + 1) * kLanes<T>];
  alignas(64) T gains_[(kRunSteps + 1) * kLanes<T>];
  int size_ = 0;
};

}  // namespace rlguard::cpu::RLGUARD_TARGET
