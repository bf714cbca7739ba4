// One draw from a row that is in the cache. A floor is found by quickselect on weighted logits.
#pragma once

#include "backends/cpu/target.h"
#include "backends/cpu/vector_pair.h"
#include "rlguard/math/formulas/vocabulary/sample.h"

namespace rlguard::cpu::RLGUARD_TARGET {

/// Stores the chosen lanes of `x` side by side, and some values after them.
template <class T>
HWY_INLINE void store_packed(Lanes<T> x, LaneMask<T> chosen, T* to) {
  if constexpr (std::is_same_v<T, float> && kLanes<T> == 8) {
    // Highway 1.0's own table is copied to the stack at every call.
    static constexpr auto kOrders = [] {
      std::array<std::array<int32_t, 8>, 256> map_args{};
      for (int bits = 0; bits < 256; ++bits) {
        for (int lane = 0, next = 0; lane < 8; ++lane) {
          if ((bits >> lane & 1) != 0) map_args[bits][next++] = lane;
        }
      }
      return map_args;
    }();
    uint8_t bits[8];
    hn::StoreMaskBits(Tag<T>(), chosen.raw, bits);
    Lanes<T>(hn::TableLookupLanes(x.raw, hn::SetTableIndices(Tag<T>(), kOrders[bits[0]].data())))
        .store(to);
  } else {
    // Not CompressStore, which some AMD processors do a hundred times more slowly.
    Lanes<T>(hn::Compress(x.raw, chosen.raw)).store(to);
  }
}

template <class T>
class Sampler {
 public:
  static Drawn draw(const math::SampleParams& params, const math::Draw<T>& plan, double uniform,
                    const T* logits, const Candidates<T>& row, const Candidates<T>& scratch) {
    // The row's own weights are not needed if a few candidates stand in for it.
    const int room = row.count / 4;
    Candidates<T> few{row.weights, row.weights + room + kStep, 0};
    T* tokens = few.weights + room + kStep;
    if (!shortlist({logits, logits + row.count}, plan.top_k, scratch, room, few, tokens)) {
      if (logits != row.logits) std::copy_n(logits, row.count, row.logits);
      return Sampler(row, scratch).run(params, plan, uniform);
    }
    Drawn drawn = Sampler(few, scratch).run(params, plan, uniform);
    drawn.token = static_cast<int>(tokens[drawn.token]);
    return drawn;
  }

 private:
  using V = VectorPair<T>;
  using Half = Lanes<T>;
  static constexpr int kStep = 2 * kLanes<T>;
  /// Sums go on in float64 after this many values.
  static constexpr int kBlock = 16 * kStep;
  static constexpr T kNone = -std::numeric_limits<T>::infinity();

  Sampler(const Candidates<T>& row, const Candidates<T>& scratch) : row_(row), scratch_(scratch) {}

  /// Lists the logits that reach the k-th highest of the maxima of the row's stretches, which the
  /// top k all do. False if that would save little, or take more than `room`.
  static bool shortlist(std::span<const T> row, T k, const Candidates<T>& scratch, int room,
                        Candidates<T>& few, T* tokens) {
    constexpr int kStretch = 128;
    const int count = static_cast<int>(row.size()), whole = count / kStretch;
    if (!(k > 0) || 2 * (k + 2) > whole) return false;
    const Candidates<T> maxima{scratch.logits, scratch.weights, whole};
    // Last to first, since the caches hold more of the row's end.
    for (int stretch = whole - 1; stretch >= 0; --stretch) {
      const T* logits = row.data() + int64_t{stretch} * kStretch;
      for (int i = 0; i < kStretch; i += kCacheLine / sizeof(T))
        fetch(address_of(logits + i) - sizeof(T) * 4 * kStretch);
      V high = load(logits);
      for (int i = kStep; i < kStretch; i += kStep) high = max(high, load(logits + i));
      maxima.logits[stretch] = static_cast<T>(max(high.first, high.second).highest());
    }
    const int used = whole + kStep;
    const T edge = Sampler(maxima, {scratch.logits + used, scratch.weights + used, 0}).highest(k);
    for (int stretch = 0; stretch < whole; ++stretch) {
      if (maxima.logits[stretch] < edge) continue;
      if (few.count + 2 * kStretch > room) return false;
      for (int i = stretch * kStretch; i < (stretch + 1) * kStretch; i += kLanes<T>) {
        const Half logit = Half::load(&row[i]);
        const LaneMask<T> keep = logit >= Half::broadcast(edge);
        store_packed(logit, keep, few.logits + few.count);
        store_packed(Half::iota() + Half(i), keep, tokens + few.count);
        few.count += static_cast<int>(hn::CountTrue(Tag<T>(), keep.raw));
      }
    }
    for (int i = whole * kStretch; i < count; ++i) {
      few.logits[few.count] = row[i];
      tokens[few.count++] = static_cast<T>(i);
    }
    return true;
  }

  /// The k-th highest logit.
  T highest(T k) {
    std::fill_n(row_.weights, row_.count, T(1));
    pad(row_);
    return floor_for(k);
  }

  Drawn run(const math::SampleParams& params, const math::Draw<T>& plan, double uniform) {
    T floor = plan.top_k > 0 ? highest(plan.top_k) : kNone;
    pad(row_);
    const auto lanes = math::map_fields<math::Draw<V>, T>(
        plan, [](T x) HWY_ATTR { return V(Half::broadcast(x)); });
    const math::DrawWeights<T, V> weight_of(params, lanes);
    double total = reweigh(floor, [&](V logit, V /*weight*/) HWY_ATTR { return weight_of(logit); });
    if (plan.top_p < 1) {
      floor = floor_for(plan.top_p * total);
      total = reweigh(floor, [](V /*logit*/, V weight) HWY_ATTR { return weight; });
    }
    return {token_at(uniform * total), total, floor};
  }

  HWY_INLINE static V load(const T* from) {
    return {Half::load(from), Half::load(from + kLanes<T>)};
  }

  HWY_INLINE static void pad(const Candidates<T>& some) {
    std::fill_n(some.logits + some.count, kStep, kNone);
    std::fill_n(some.weights + some.count, kStep, T(0));
  }

  /// The sum of `term(i)`, a vector, over the block that starts at `begin`.
  template <class Term>
  HWY_INLINE static double block_sum(int begin, int count, Term term) {
    Half sum(0);
    for (int i = begin; i < std::min(begin + kBlock, count); i += kStep) {
      const V terms = term(i);
      sum = sum + (terms.first + terms.second);
    }
    return sum.sum();
  }

  template <class Term>
  HWY_INLINE static double sum_of(int count, Term term) {
    double sum = 0;
    for (int begin = 0; begin < count; begin += kBlock) sum += block_sum(begin, count, term);
    return sum;
  }

  /// Gives the row the weights `change(logit, weight)`, and 0 below the floor. Returns their sum.
  template <class Change>
  HWY_INLINE double reweigh(T floor, Change change) {
    const Candidates<T> row = row_;
    return sum_of(row.count, [&](int i) HWY_ATTR {
      const V logit = load(row.logits + i);
      const V weight =
          only(logit >= V(Half::broadcast(floor)), change(logit, load(row.weights + i)));
      weight.first.store(row.weights + i);
      weight.second.store(row.weights + i + kLanes<T>);
      return weight;
    });
  }

  /// The highest logit at or above which the weights add up to `wanted`, which is positive.
  HWY_NOINLINE T floor_for(double wanted) {
    for (Candidates<T> left = row_;;) {
      const T pivot = pick_pivot(left);
      const V bar(Half::broadcast(pivot));
      const double reached = sum_of(left.count, [&](int i) HWY_ATTR {
        return only(load(left.logits + i) >= bar, load(left.weights + i));
      });
      if (reached < wanted) {
        wanted -= reached;
        left = those_of(left, [&](Half logit) HWY_ATTR { return logit < bar.first; });
        if (left.count == 0) return pivot;
      } else {
        // If those above the pivot fall short of what is wanted, the pivot makes up the rest.
        left = those_of(left, [&](Half logit) HWY_ATTR { return logit > bar.first; });
        if (sum_of(left.count, [&](int i) HWY_ATTR { return load(left.weights + i); }) < wanted)
          return pivot;
      }
    }
  }

  /// The median of a few scattered logits.
  T pick_pivot(const Candidates<T>& some) {
    const auto any_one = [&] {
      scatter_ = scatter_ * 1664525U + 1013904223U;
      return some.logits[(uint64_t{scatter_} * some.count) >> 32];
    };
    const auto median = [](auto next) {
      const T a = next(), b = next();
      return std::clamp(next(), std::min(a, b), std::max(a, b));
    };
    return some.count < kBlock ? median(any_one) : median([&] { return median(any_one); });
  }

  /// Packs into the scratch those that have weight and pass `test`.
  template <class Test>
  HWY_INLINE Candidates<T> those_of(const Candidates<T> some, Test test) const {
    Candidates<T> kept{scratch_.logits, scratch_.weights, 0};
    for (int i = 0; i < some.count; i += kLanes<T>) {
      const Half logit = Half::load(some.logits + i), weight = Half::load(some.weights + i);
      const LaneMask<T> keep = test(logit) && weight > Half(0);
      store_packed(logit, keep, kept.logits + kept.count);
      store_packed(weight, keep, kept.weights + kept.count);
      kept.count += static_cast<int>(hn::CountTrue(Tag<T>(), keep.raw));
    }
    pad(kept);
    return kept;
  }

  /// The first token at which the running weight reaches `wanted`; if rounding leaves it short, the
  /// last that has any.
  int token_at(double wanted) const {
    int block = 0;
    double before = 0;
    for (int begin = 0; begin < row_.count; begin += kBlock) {
      const double sum =
          block_sum(begin, row_.count, [&](int i) HWY_ATTR { return load(row_.weights + i); });
      if (sum > 0) block = begin;
      if (sum > 0 && before + sum >= wanted) break;
      before += sum;
    }
    int token = block;
    for (int i = block; i < std::min(block + kBlock, row_.count); ++i) {
      if (row_.weights[i] == 0) continue;
      token = i;
      before += row_.weights[i];
      if (before >= wanted) break;
    }
    return token;
  }

  Candidates<T> row_, scratch_;
  uint32_t scatter_ = 1;
};

}  // namespace rlguard::cpu::RLGUARD_TARGET
