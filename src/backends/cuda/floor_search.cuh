// Finds a filter's floor by narrowing a range of logits, with a histogram for each step. Weights
// are integers there, so that the order of the atomics changes nothing.
#pragma once

#include "backends/cuda/memory.cuh"
#include "backends/cuda/reduce.cuh"

namespace rlguard::cuda {

template <class T>
struct Crossing {
  int index;  ///< -1 if all weights are 0.
  T before, total;
};

/// The first of `count` weights at which their running sum reaches `amount_of(total)`, or else the
/// last. One of 0 is never chosen. The whole warp calls this.
template <class T, class Weight, class Amount>
__device__ __forceinline__ Crossing<T> find_crossing(int count, Weight weight, Amount amount_of) {
  const int lane = lane_number(), share = (count + kWarp - 1) / kWarp;
  T own = 0;
  for (int i = lane * share; i < ::min((lane + 1) * share, count); ++i) own += weight(i);
  T through = own;
#pragma unroll
  for (int reach = 1; reach < kWarp; reach *= 2) {
    const T earlier = __shfl_up_sync(kWholeWarp, through, reach);
    if (lane >= reach) through += earlier;
  }
  Crossing<T> found{-1, 0, __shfl_sync(kWholeWarp, through, kWarp - 1)};
  const T amount = amount_of(found.total);
  const auto weighty = static_cast<int>(__ballot_sync(kWholeWarp, own > 0));
  const auto reaching = static_cast<int>(__ballot_sync(kWholeWarp, own > 0 && through >= amount));
  if (weighty == 0) return found;
  const int chosen = reaching != 0 ? __ffs(reaching) - 1 : kWarp - 1 - __clz(weighty);
  T passed = __shfl_sync(kWholeWarp, through - own, chosen);
  for (int i = chosen * share; i < ::min((chosen + 1) * share, count); ++i) {
    const T next = weight(i);
    if (next == 0) continue;
    found.index = i;
    found.before = passed;
    passed += next;
    if (passed >= amount) break;
  }
  return found;
}

/// Numbers the values of a dtype in order, with both zeros as 0.
template <class Stored>
struct Ranks {
  /// The low bits of a float32 that no such value uses.
  static constexpr int kSpare = sizeof(Stored) == 4                   ? 0
                                : std::is_same_v<Stored, Float16Bits> ? 13
                                                                      : 16;

  __device__ __forceinline__ static int of(float x) {
    const auto size = static_cast<int>(__float_as_uint(math::abs(x)) >> kSpare);
    return x < 0 ? -size : size;
  }
  __device__ __forceinline__ static float value(int rank) {
    const float size = __uint_as_float(static_cast<unsigned>(rank < 0 ? -rank : rank) << kSpare);
    return rank < 0 ? -size : size;
  }
  /// The lowest whose value is not below `x`.
  __device__ __forceinline__ static int from(float x) { return of(x) + (value(of(x)) < x ? 1 : 0); }
};

/// Cuts the ranks from `low` to `high` into bins, the highest first.
template <class Stored>
class Bins {
 public:
  static constexpr int kCount = 256;
  using Rank = Ranks<Stored>;

  /// Most ranks of a wide range lie near 0, where few logits do. So its first cut is `by_value`, at
  /// multiples of a power of two, which are exact. Cuts by rank then end within four steps.
  __device__ __forceinline__ Bins(int low, int high, bool by_value) : low_(low), high_(high) {
    const unsigned range = static_cast<unsigned>(high) - static_cast<unsigned>(low);
    const float half_width = Rank::value(high) * 0.5F - Rank::value(low) * 0.5F;
    shift_ = ::max(24 - __clz(static_cast<int>(range)), 0);
    if (by_value && range >> (24 - Rank::kSpare) > 0 && half_width > 0x1p-100F) {
      per_value_ = math::unit_for(half_width) * 32;
      top_ = __float2int_rd(Rank::value(high) * per_value_);
    }
  }

  __device__ __forceinline__ int of(float x) const {
    if (per_value_ > 0) return top_ - __float2int_rd(x * per_value_);
    return static_cast<int>((static_cast<unsigned>(high_) - static_cast<unsigned>(Rank::of(x))) >>
                            shift_);
  }

  __device__ __forceinline__ int lowest_in(int bin) const {
    const int64_t edge = per_value_ > 0 ? Rank::from(static_cast<float>(top_ - bin) / per_value_)
                                        : high_ - ((int64_t{bin} + 1) << shift_) + 1;
    return static_cast<int>(std::clamp<int64_t>(edge, low_, high_));
  }
  __device__ __forceinline__ int highest_in(int bin) const {
    return bin == 0 ? high_ : lowest_in(bin - 1) - 1;
  }

 private:
  int low_, high_, shift_, top_ = 0;
  float per_value_ = 0;
};

/// Sums of 64 bits in two halves, since shared memory adds only 32 at once.
struct Histogram {
  unsigned low[Bins<float>::kCount], high[Bins<float>::kCount];

  __device__ __forceinline__ void add(int bin, uint64_t weight) {
    const auto part = static_cast<unsigned>(weight);
    const unsigned carry = atomicAdd(low + bin, part) + part < part ? 1 : 0;
    const unsigned rest = static_cast<unsigned>(weight >> 32) + carry;
    if (rest != 0) atomicAdd(high + bin, rest);
  }
  __device__ __forceinline__ uint64_t operator()(int bin) const {
    return uint64_t{high[bin]} << 32 | low[bin];
  }
};

/// The highest rank from `low` to `high` at or above which the weights reach `amount`, or a lower
/// one if that takes more than `steps`; `low` if they never do. `visit(lowest, highest, add)` calls
/// `add(logit, weight)` for the logits within those two. The whole block calls this.
template <class Stored, class Visit>
__device__ __forceinline__ int find_floor(int low, int high, uint64_t amount, int steps,
                                          Histogram& histogram, Visit visit) {
#pragma unroll 1
  for (int step = 0; step < steps && low < high; ++step) {
    const Bins<Stored> bins(low, high, step == 0);
    __syncthreads();
    if (threadIdx.x < bins.kCount) histogram.low[threadIdx.x] = histogram.high[threadIdx.x] = 0;
    __syncthreads();
    visit(Ranks<Stored>::value(low), Ranks<Stored>::value(high),
          [&](float logit, uint64_t weight) { histogram.add(bins.of(logit), weight); });
    __syncthreads();
    const auto found = find_crossing<uint64_t>(
        bins.kCount, [&](int bin) { return histogram(bin); }, [&](uint64_t) { return amount; });
    if (found.total < amount) break;
    amount -= found.before;
    low = bins.lowest_in(found.index);
    high = bins.highest_in(found.index);
  }
  return low;
}

}  // namespace rlguard::cuda
