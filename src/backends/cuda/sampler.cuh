// Sampling on any layout: a team draws from each row. Floors, and then the token, are found four
// bits at a time, each by a pass that weighs the sixteen possible next digits.
#pragma once

#include "backends/common/draws.h"
#include "backends/cuda/enqueue.cuh"
#include "backends/cuda/rows.cuh"

namespace rlguard::cuda {

inline constexpr int kDigitBits = 4;
inline constexpr int kDigits = 1 << kDigitBits;

struct DigitWeights {
  math::Array<double, kDigits> of;
  RLGUARD_FIELDS(of);
};

RLGUARD_INLINE DigitWeights merge(const DigitWeights& a, const DigitWeights& b) {
  return math::from_fields<DigitWeights>([&](int digit) { return a.of[digit] + b.of[digit]; });
}

/// All threads of a block call each method together.
template <class T>
class Sampler {
 public:
  __device__ __forceinline__ Sampler(const kernels::Launch& launch,
                                     const math::SampleParams& params, const Slice& slice)
      : logits_(launch.inputs[0]),
        line_(line_of(logits_, slice.row)),
        slice_(slice),
        draw_(launch, slice.row),
        weight_of_(params, draw_.plan()) {}

  __device__ __forceinline__ void run(int index_bits) {
    const math::Draw<T>& plan = draw_.plan();
    const bool random = slice_.end > 0 && plan.is_random();
    Found found{};
#pragma unroll 1
    for (int goal = kTopK; goal <= kToken; ++goal) {
      const bool wanted =
          random && (goal == kTopK ? plan.top_k > 0 : goal == kToken || plan.top_p < 1);
      if (__syncthreads_or(wanted ? 1 : 0) == 0) continue;
      const double amount = goal == kTopK   ? plan.top_k
                            : goal == kTopP ? plan.top_p
                                            : draw_.uniform();
      found = descend(static_cast<Goal>(goal), wanted, amount, index_bits);
      if (wanted && goal != kToken && found.key > floor_) floor_ = found.key;
    }
    if (!slice_.leads) return;
    if (!random) return draw_.write_planned();
    const auto token = static_cast<int64_t>(found.key ^ all_ones(index_bits));
    draw_.write_drawn(token, load_any<T>(line_, logits_.dtype, {token, 1, nullptr}).at[0],
                      found.total, logit_of(floor_));
  }

 private:
  using Key = std::make_unsigned_t<typename math::ExponentBits<T>::Int>;
  static constexpr int kKeyBits = 8 * sizeof(Key);

  enum Goal : uint8_t { kTopK, kTopP, kToken };
  struct Found {
    Key key;
    double total;
  };

  __device__ __forceinline__ static Key all_ones(int bits) { return (Key{1} << bits) - 1; }

  /// Keys are in the order of their logits. The addition joins the two zeros.
  __device__ __forceinline__ static Key key_of(T logit) {
    logit += T(0);
    Key bits = 0;
    std::memcpy(&bits, &logit, sizeof bits);
    constexpr Key kSign = Key{1} << (kKeyBits - 1);
    return (bits & kSign) != 0 ? ~bits : bits | kSign;
  }

  /// NaN for a key below that of -inf.
  __device__ __forceinline__ static T logit_of(Key key) {
    constexpr Key kSign = Key{1} << (kKeyBits - 1);
    const Key bits = (key & kSign) != 0 ? key ^ kSign : ~key;
    T logit = 0;
    std::memcpy(&logit, &bits, sizeof bits);
    return logit;
  }

  /// The bits below these do not tell two logits apart.
  __device__ __forceinline__ int telling_bits() const {
    if (logits_.dtype == DType::kFloat64) return kKeyBits;
    return logits_.dtype == DType::kFloat32 ? (sizeof(T) == 4 ? 32 : 36) : 24;
  }

  /// The highest key at or above which the weights reach `amount`: a count for top-k, and otherwise
  /// a share. A token's key is its index inverted. Only digits with some weight are ever chosen.
  __device__ __forceinline__ Found descend(Goal goal, bool wanted, double amount,
                                           int index_bits) const {
    const int top = goal == kToken ? index_bits : kKeyBits;
    const int bottom = goal == kToken ? 0 : kKeyBits - telling_bits();
    Found found{};
#pragma unroll 1
    for (int shift = top - kDigitBits; shift >= bottom; shift -= kDigitBits) {
      DigitWeights weights{};
      if (wanted) weigh(goal, found.key, shift, index_bits, weights);
      reduce<double>(weights, slice_.team_size);
      if (shift == top - kDigitBits) {
        math::repeat<kDigits>([&](int digit) { found.total += weights.of[digit]; });
        if (goal != kTopK) amount *= found.total;
      }
      int chosen = 0;
      double before = 0, passed = 0;
#pragma unroll 1
      for (int digit = kDigits - 1; digit >= 0; --digit) {
        if (weights.of[digit] == 0) continue;
        chosen = digit;
        before = passed;
        passed += weights.of[digit];
        if (passed >= amount) break;
      }
      amount -= before;
      found.key |= static_cast<Key>(chosen) << shift;
    }
    return found;
  }

  /// Adds this thread's share of the keys that begin with `prefix`, by their digit at `shift`.
  __device__ __noinline__ void weigh(Goal goal, Key prefix, int shift, int index_bits,
                                     DigitWeights& weights) const {
    constexpr int kPacksInT = 8;
    const Key inverter = all_ones(index_bits);
    int64_t begin = 0, end = slice_.end;
    if (goal == kToken) {
      begin = static_cast<int64_t>((prefix ^ inverter) & ~all_ones(shift + kDigitBits));
      end = std::min(end, begin + (int64_t{kDigits} << shift));
    }
    for (int64_t start = begin + int64_t{slice_.member} * kPack; start < end;) {
      math::Array<T, kDigits> recent{};
#pragma unroll 1
      for (int n = 0; n < kPacksInT && start < end;
           ++n, start += int64_t{slice_.team_size} * kPack) {
        const int count = end - start < kPack ? static_cast<int>(end - start) : kPack;
        const Pack<T> pack = load<T>(logits_, line_, {start, count, nullptr});
        math::repeat<kPack>([&](int i) {
          const Key rank = key_of(pack.at[i]);
          const Key key = goal == kToken ? static_cast<Key>(start + i) ^ inverter : rank;
          const Key digit = (key ^ prefix) >> shift;
          if (i >= count || digit >= kDigits || rank < floor_) return;
          const T weight = goal == kTopK ? T(1) : weight_of_(pack.at[i]);
          math::repeat<kDigits>(
              [&](int d) { recent[d] += digit == static_cast<Key>(d) ? weight : T(0); });
        });
      }
      math::repeat<kDigits>([&](int d) { weights.of[d] += recent[d]; });
    }
  }

  const Operand& logits_;
  Line line_;
  const Slice& slice_;
  kernels::RowDraw<T> draw_;
  math::DrawWeights<T, T> weight_of_;
  Key floor_ = 0;
};

template <class T>
__global__ void __launch_bounds__(kBlock, 1)
    draw_kernel(const __grid_constant__ kernels::Launch launch, const math::SampleParams params,
                const Teams teams, int index_bits) {
  share_out(launch.geometry.rows, teams.size, blockIdx.x, gridDim.x, [&](int64_t item, int member) {
    Slice slice;
    locate_slice(launch.geometry, teams, item, member, false, slice);
    Sampler<T>(launch, params, slice).run(index_bits);
  });
}

template <class T>
void draw_as(const kernels::Launch& launch, kernels::Services& services) {
  const kernels::Geometry& geometry = launch.geometry;
  launch.formula->cuda(launch, services);
  if (geometry.rows == 0) return;
  const Teams teams{Teams::size_for(geometry.length), 1, 1};
  const auto digits =
      divide_up(std::bit_width(static_cast<uint64_t>(geometry.length - 1) | 1), kDigitBits);
  enqueue(draw_kernel<T>, {Teams::blocks_for(geometry.rows, teams.size)}, services.stream(), launch,
          *static_cast<const math::SampleParams*>(launch.params), teams,
          static_cast<int>(digits) * kDigitBits);
}

}  // namespace rlguard::cuda
