// Loads and stores of the dense kernel, in whose rows each operand is contiguous or constant.
#pragma once

#include "backends/cuda/teams.h"
#include "backends/cuda/vector.cuh"

namespace rlguard::cuda {

/// An operand in one row.
struct alignas(16) DenseLine {
  void* data;  ///< At the row's position 0.
  float constant;
  DType dtype;   ///< kAbsent if it is `constant` all along, or is not to be written.
  bool aligned;  ///< Its vectors begin where those of input 0 do.
};

/// A thread's kLength positions in a warp's run: packs of kWidth, those of a warp side by side. A
/// set of them is a bit for each.
template <int kWidth, int kLength>
struct Slots {
  static constexpr unsigned kAll = ~0U >> (32 - kLength);
  static constexpr int kPacks = kLength / kWidth;

  int first;
  unsigned inside;  ///< Those that lie in the chunk.

  __device__ __forceinline__ static Slots of(int first, int begin, int end) {
    if (first >= begin && first + offset(kLength - 1) < end) return {first, kAll};
    mark_rare();
    unsigned inside = 0;
#pragma unroll
    for (int i = 0; i < kLength; i += kWidth) {
      const auto below = [&](int edge) {
        return (1U << ::min(::max(edge - first - offset(i), 0), kWidth)) - 1;
      };
      inside |= (below(end) & ~below(begin)) << i;
    }
    return {first, inside};
  }

  __device__ __forceinline__ static constexpr int offset(int i) {
    return i / kWidth * kWarp * kWidth + i % kWidth;
  }

  __device__ __forceinline__ bool takes_vectors(const DenseLine& line) const {
    return inside == kAll && line.aligned;
  }

  /// Starts the loads. Those of half precision leave their bits in `x`, for `widen`, so that all
  /// inputs are on their way before any is waited for.
  __device__ __forceinline__ void load(const DenseLine& line, float (&x)[kLength]) const {
    if (line.dtype == DType::kAbsent) {
#pragma unroll
      for (float& value : x) value = line.constant;
    } else if (!takes_vectors(line)) {
      mark_rare();
      by_dtype(line, [&]<class Stored>(const Stored* data) {
#pragma unroll
        for (int i = 0; i < kLength; ++i)
          x[i] = has(inside, i) ? convert<float>(data[offset(i)]) : 0;
      });
    } else if (is_float(line)) {
      const float* data = at<float>(line);
#pragma unroll
      for (int i = 0; i < kLength; i += 4) unpack<float>(vector(data + offset(i)), x + i);
    } else {
      const Float16Bits* data = at<Float16Bits>(line);
#pragma unroll
      for (int i = 0; i < kLength; i += kWidth) {
        unpack<float>(vector(data + offset(i)), x + i);
        math::repeat<kWidth - 4>([&](int k) { x[i + 4 + k] = 0; });
      }
    }
  }

  __device__ __forceinline__ void widen(const DenseLine& line, float (&x)[kLength]) const {
    if constexpr (kWidth == 8) {
      if (!takes_vectors(line)) return;
      const auto as = [&]<class Stored>(Stored) {
#pragma unroll
        for (int i = 0; i < kLength; i += kWidth) unpack<Stored>(pack<float>(x + i), x + i);
      };
      if (line.dtype == DType::kBFloat16) {
        as(BFloat16Bits{});
      } else if (line.dtype == DType::kFloat16) {
        as(Float16Bits{});
      }
    }
  }

  __device__ __forceinline__ void store(const DenseLine& line, const float (&x)[kLength]) const {
    if (line.dtype == DType::kAbsent) return;
    by_dtype(line, [&]<class Stored>(Stored* data) {
      if (takes_vectors(line)) {
#pragma unroll
        for (int i = 0; i < kLength; i += kPerVector<Stored>) {
          *reinterpret_cast<Vector*>(data + offset(i)) = pack<Stored>(x + i);
        }
        return;
      }
      mark_rare();
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        if (has(inside, i)) data[offset(i)] = convert<Stored>(x[i]);
      }
    });
  }

  /// The positions that a mask keeps.
  __device__ __forceinline__ unsigned load_mask(const DenseLine& line) const {
    if (line.dtype == DType::kAbsent) return line.constant != 0 ? inside : 0;
    if (line.dtype != DType::kBool || !takes_vectors(line)) return load_any_mask(*this, line);
    const uint8_t* data = at<uint8_t>(line);
    Flags packs[kPacks];
#pragma unroll
    for (int p = 0; p < kPacks; ++p)
      packs[p] = *reinterpret_cast<const Flags*>(data + offset(p * kWidth));
    unsigned kept = 0;
#pragma unroll
    for (int i = 0; i < kLength; i += 4) {
      // The top bit of each byte that is not 0, and a product that brings the four together.
      const uint32_t bytes = packs[i / kWidth].words[i % kWidth / 4];
      const uint32_t tops = (((bytes & 0x7f7f7f7fU) + 0x7f7f7f7fU) | bytes) & 0x80808080U;
      kept |= tops * 0x204081U >> 28 << i;
    }
    return kept;
  }

  __device__ __forceinline__ void store_flags(const DenseLine& line, unsigned set) const {
    if (line.dtype == DType::kAbsent) return;
    uint8_t* data = at<uint8_t>(line);
    if (!takes_vectors(line)) {
      mark_rare();
#pragma unroll 1
      for (int i = 0; i < kLength; ++i) {
        if (has(inside, i)) data[offset(i)] = has(set, i) ? 1 : 0;
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kLength; i += kWidth) {
      Flags flags;
      math::repeat<kWidth / 4>(
          [&](int w) { flags.words[w] = (set >> (i + 4 * w) & 15) * 0x204081U & 0x01010101U; });
      *reinterpret_cast<Flags*>(data + offset(i)) = flags;
    }
  }

  __device__ __forceinline__ static bool has(unsigned set, int i) { return (set >> i & 1) != 0; }

 private:
  struct alignas(kWidth) Flags {
    uint32_t words[kWidth / 4];
  };

  /// Packs of 4 are for rows that are all float32.
  __device__ __forceinline__ static bool is_float(const DenseLine& line) {
    return kWidth == 4 || line.dtype == DType::kFloat32;
  }

  template <class Stored>
  __device__ __forceinline__ Stored* at(const DenseLine& line) const {
    return in_global_memory<Stored>(line.data) + first;
  }

  __device__ __forceinline__ static Vector vector(const void* data) {
    return *static_cast<const Vector*>(data);
  }

  template <class Use>
  __device__ __forceinline__ void by_dtype(const DenseLine& line, Use use) const {
    if (is_float(line)) return use(at<float>(line));
    if constexpr (kWidth == 8) {
      line.dtype == DType::kBFloat16 ? use(at<BFloat16Bits>(line)) : use(at<Float16Bits>(line));
    }
  }

  /// Integers need only their size.
  __device__ __noinline__ static unsigned load_any_mask(const Slots slots, const DenseLine line) {
    const bool floating = line.dtype >= DType::kFloat16;
    const auto as = [&]<class Bits>(Bits all) {
      const Bits magnitude = floating ? all >> 1 : all;
      const Bits* data = slots.at<Bits>(line);
      const bool whole = slots.takes_vectors(line);
      unsigned kept = 0;
      // Eight values at a time leave the caller its registers.
#pragma unroll 1
      for (int group = 0; group < kLength; group += 8, data += 8 * kWarp) {
        Pack<Bits> packs[2];
        if (whole) {
          math::repeat<2>([&](int p) {
            packs[p] = *reinterpret_cast<const Pack<Bits>*>(data + offset(4 * p));
          });
        } else {
          math::repeat<8>([&](int i) {
            packs[i / 4].at[i % 4] = has(slots.inside, group + i) ? data[offset(i)] : 0;
          });
        }
        math::repeat<8>([&](int i) {
          kept |= unsigned{(packs[i / 4].at[i % 4] & magnitude) != 0} << (group + i);
        });
      }
      return kept;
    };
    switch (kernels::size_of(line.dtype)) {
      case 1:
        return as(uint8_t{UINT8_MAX});
      case 2:
        return as(uint16_t{UINT16_MAX});
      case 4:
        return as(uint32_t{UINT32_MAX});
      default:
        return as(uint64_t{UINT64_MAX});
    }
  }
};

}  // namespace rlguard::cuda
