// Reductions over a team, in a fixed order. Every thread of the warp must call them together, and
// for a larger team every thread of the block.
#pragma once

#include <cuda_runtime.h>

#include "backends/cuda/teams.h"

namespace rlguard::cuda {

inline constexpr unsigned kWholeWarp = 0xffffffffU;

__device__ __forceinline__ int lane_number() { return static_cast<int>(threadIdx.x % kWarp); }
__device__ __forceinline__ int warp_number() { return static_cast<int>(threadIdx.x / kWarp); }

/// Combines one number of each thread in a group of neighbours, and gives all of them the result.
template <class T, class Combine>
__device__ __forceinline__ T reduce_lanes(T value, int size, Combine combine) {
#pragma unroll
  for (int reach = 1; reach < size; reach *= 2) {
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, reach));
  }
  return value;
}

/// Lets `reduce` treat a Tally like a record.
struct TallyFields {
  math::Array<int64_t, kernels::kLabel> words;
  RLGUARD_FIELDS(words);
};

RLGUARD_INLINE TallyFields merge(const TallyFields& a, const TallyFields& b) {
  return math::from_fields<TallyFields>(
      [&](int w) { return kernels::Tally::merge_word(w, a.words[w], b.words[w]); });
}

template <class S>
__device__ __noinline__ void merge_into(S& into, const S& other) {
  into = merge(into, other);
}

/// Merges the values of each team of `size` threads, and gives all of them the result.
template <class Field, class S>
__device__ __noinline__ void reduce(S& value, int size) {
  if (size == 1) return;
  __shared__ S of_warps[kWarps];
  const int lane = lane_number();
  S merged = value;
#pragma unroll 1
  for (int reach = 1; reach < size; reach *= 2) {
    if (reach == kWarp) {
      // Each warp goes on with the results of all warps in its first lanes.
      if (lane == 0) of_warps[warp_number()] = merged;
      __syncthreads();
      merged = of_warps[lane % kWarps];
      __syncthreads();  // The next call writes here again.
    }
    const int distance = reach < kWarp ? reach : reach / kWarp;
    const S other = math::map_fields<S, Field>(
        merged, [&](Field x) { return __shfl_down_sync(kWholeWarp, x, distance); });
    // Two large records and their merge do not fit in registers.
    if constexpr (sizeof(S) > 256) {
      merge_into(merged, other);
    } else {
      merged = merge(merged, other);
    }
  }
  const int leader = lane & -size;
  value = math::map_fields<S, Field>(merged,
                                     [&](Field x) { return __shfl_sync(kWholeWarp, x, leader); });
}

/// Applies the maps of a warp, or of the block, to `carry`, the last thread's first. Gives the
/// value that this thread's map meets. Only those threads need call it together.
template <class T>
__device__ __forceinline__ T scan_backward(math::Affine<T> map, int size, T& carry) {
  const int lane = lane_number();
#pragma unroll 1
  for (int reach = 1; reach < kWarp; reach *= 2) {
    const T offset = __shfl_down_sync(kWholeWarp, map.offset, reach);
    const T gain = __shfl_down_sync(kWholeWarp, map.gain, reach);
    if (lane + reach < kWarp) map = map.after({offset, gain});
  }
  T entering = carry;
  if (size > kWarp) {
    __shared__ math::Affine<T> of_warps[kWarps];
    if (lane == 0) of_warps[warp_number()] = map;
    __syncthreads();
#pragma unroll 1
    for (int warp = kWarps - 1; warp >= 0; --warp) {
      if (warp == warp_number()) entering = carry;
      carry = of_warps[warp](carry);
    }
    __syncthreads();  // The next call writes here again.
  }
  const T own = map(entering);
  const T next = __shfl_down_sync(kWholeWarp, own, 1);
  if (size == kWarp) carry = __shfl_sync(kWholeWarp, own, 0);
  return lane + 1 < kWarp ? next : entering;
}

__device__ __forceinline__ void reduce_block(kernels::Tally& tally) {
  auto fields = math::from_fields<TallyFields>([&](int w) { return tally.words[w]; });
  reduce<int64_t>(fields, kBlock);
  math::for_fields(fields, [&](int w, int64_t word) { tally.words[w] = word; });
}

}  // namespace rlguard::cuda
