// A run: up to kRunSteps vectors of a tile, as a formula sees them.
#pragma once

#include "cpu/lanes.h"
#include "cpu/target.h"

namespace rlguard::cpu::RLGUARD_TARGET {

template <class F, class T>
class Run {
 public:
  using Real = T;
  using Lanes = RLGUARD_TARGET::Lanes<T>;
  using V = Lanes;
  using Mask = LaneMask<T>;

  class Position {
   public:
    HWY_INLINE Position(Run& run, int index, V offset)
        : run_(run), index_(index), offset_(offset) {}

    HWY_INLINE V operator[](int k) const { return V::load(run_.inputs_[k] + index_); }
    HWY_INLINE Mask used() const { return status() > V(0); }
    HWY_INLINE math::Place<V> place() const { return {run_.first_.block, offset_}; }

    HWY_INLINE V if_used(V x) const { return only(used(), x); }
    HWY_INLINE void add_unmasked(V& sum, V x) const { sum = sum + x; }
    HWY_INLINE void add(V& sum, V x) const { sum = sum + if_used(x); }
    HWY_INLINE void lower(V& low, V x) const {
      low = min(low, select(used(), x, V(math::kInfinity)));
    }
    HWY_INLINE void raise(V& high, V x) const {
      high = max(high, select(used(), x, V(-math::kInfinity)));
    }
    HWY_INLINE void clamped(Mask mask) const { count(run_.counts_.clamped, mask); }
    HWY_INLINE void saturated(Mask mask) const { count(run_.counts_.saturated, mask); }

    HWY_INLINE void put(int k, V x) const {
      select(used(), x + run_.poison_, status()).store(run_.outputs_[k] + index_);
    }

   private:
    HWY_INLINE V status() const { return V::load(run_.status_ + index_); }
    HWY_INLINE void count(V& sum, Mask mask) const { add(sum, math::one_if<V>(mask)); }

    Run& run_;
    int index_;
    V offset_;
  };

  /// Steps `first_step` onwards of the strip that starts at element `origin` of the tile.
  HWY_INLINE Run(const Tile<T>& tile, int origin, int first_step, V poison)
      : status_(tile.status),
        keep_(tile.keep),
        pitch_(tile.pitch),
        begin_(origin + first_step * pitch_),
        end_(origin + std::min(tile.steps, first_step + kRunSteps) * pitch_),
        advance_(tile.across ? 1 : kLanes<T>),
        poison_(poison),
        counts_{V(0), V(0), V(0), V(0)} {
    math::repeat<F::kInputs>([&](int k) HWY_ATTR { inputs_[k] = tile.inputs[k]; });
    math::repeat<F::kOutputs>([&](int k) HWY_ATTR { outputs_[k] = tile.outputs[k]; });
    // Tiles are aligned, so none straddles two blocks.
    constexpr int64_t kBlock = math::Place<V>::kBlock;
    const int64_t block = tile.first_position / kBlock;
    const V offset(static_cast<double>(tile.first_position % kBlock));
    first_ = {V(static_cast<double>(block)),
              offset + (tile.across ? V(0) : V::iota() + V(first_step * kLanes<T>))};
  }

  /// Finds and counts the used positions; the others' status is 0, or `bad_fill` if they are bad.
  HWY_INLINE void screen(V bad_fill) {
    for (int i = begin_; i < end_; i += pitch_) {
      const V kept = math::one_if<V>(load_keep<T>(keep_ + i));
      const Mask good = math::all_good<F, V>(Position(*this, i, V(0)));
      counts_.kept = counts_.kept + kept;
      counts_.used = counts_.used + only(good, kept);
      select(good, kept, only(kept > V(0), bad_fill)).store(status_ + i);
    }
  }

  template <class Body>
  HWY_INLINE void each(Body body) {
    V offset = first_.offset;
    for (int i = begin_; i < end_; i += pitch_) {
      const Position at(*this, i, offset);
      body(at);
      offset = offset + advance_;
    }
  }

  template <class Body>
  HWY_INLINE void each_rarely(Body body) {
    each(body);
  }

  HWY_INLINE V used() const { return counts_.used; }
  HWY_INLINE const math::Counts<V>& counts() const { return counts_; }

 private:
  const T* inputs_[F::kInputs];
  T* outputs_[F::kOutputs + 1];
  T* status_;
  const uint8_t* keep_;
  int pitch_, begin_, end_;
  V advance_, poison_;
  math::Place<V> first_;
  math::Counts<V> counts_;
};

}  // namespace rlguard::cpu::RLGUARD_TARGET
