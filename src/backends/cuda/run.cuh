// A run: the few values of each input that one thread holds in registers.
#pragma once

#include "backends/cuda/memory.cuh"
#include "backends/cuda/reduce.cuh"

namespace rlguard::cuda {

/// Counts and locates the first bad input at a position. It is rare, so it reads the inputs again.
template <class F>
__device__ __noinline__ void report_fault(const kernels::Launch& launch,
                                          const kernels::RowIndex& row, int64_t position,
                                          kernels::Tally& tally) {
  const kernels::Geometry& geometry = launch.geometry;
#pragma unroll 1
  for (int k = 0; k < F::kInputs; ++k) {
    const Operand& input = launch.inputs[k];
    if (!input.present()) continue;
    const double value = math::screened<F, double>(
        k, load_any<double>(line_of(input, row), input.dtype, {position, 1, geometry.order}).at[0],
        launch.stand_in);
    if (math::in_domain(F::domain(k), value)) continue;
    const auto fault = static_cast<int>(math::fault_of(value));
    tally.count_faults(fault, 1);
    tally.blame(row.offset(geometry.index) + geometry.steps_to(position) * geometry.index.step, k,
                fault);
    return;
  }
}

template <class F, class T>
class Run {
 public:
  using Real = T;
  using Lanes = T;
  /// Shorter where the inputs would not fit in registers.
  static constexpr int kLength = F::kInputs + F::kTemps > 6 ? kPack : kRun;

  class Position {
   public:
    __device__ __forceinline__ Position(Run& run, int i, int turns = 0)
        : run_(run), pack_(i / kPack), i_(i % kPack), number_(i + turns) {}

    __device__ __forceinline__ T operator[](int k) const { return run_.inputs_[k][pack_].at[i_]; }

    __device__ __forceinline__ void store_temp(int k, T x) const {
      run_.inputs_[k][pack_].at[i_] = x;
    }
    __device__ __forceinline__ math::Place<T> place() const {
      const int64_t position = run_.start_of(number_ / kPack) + number_ % kPack;
      const int64_t block = position / math::Place<T>::kBlock;
      return {static_cast<T>(block), static_cast<T>(position % math::Place<T>::kBlock)};
    }

    __device__ __forceinline__ T if_used(T x) const { return math::only(used(), x); }
    __device__ __forceinline__ void add_unmasked(T& sum, T x) const { sum += x; }
    __device__ __forceinline__ void add(T& sum, T x) const { sum += if_used(x); }
    __device__ __forceinline__ void lower(T& low, T x) const {
      low = used() ? math::min(low, x) : low;
    }
    __device__ __forceinline__ void raise(T& high, T x) const {
      high = used() ? math::max(high, x) : high;
    }
    __device__ __forceinline__ void clamped(bool mask) const { add(run_.counts_.clamped, mask); }
    __device__ __forceinline__ void saturated(bool mask) const {
      add(run_.counts_.saturated, mask);
    }

    __device__ __forceinline__ void put(int k, T x) const {
      run_.outputs_[k][pack_].at[i_] = used() ? x + run_.poison_ : status();
    }

   private:
    friend Run;

    __device__ __forceinline__ bool used() const { return status() > 0; }
    __device__ __forceinline__ T status() const { return run_.status_[pack_].at[i_]; }

    Run& run_;
    int pack_, i_;  ///< Where its values are now.
    int number_;
  };

  /// Loads and screens the run at `start`. A team's packs lie side by side, so its loads coalesce.
  __device__ __forceinline__ Run(const kernels::Launch& launch, const Slice& slice, int64_t start,
                                 bool dropped, T poison, T* carries)
      : launch_(launch), slice_(slice), start_(start), poison_(poison), carries_(carries) {
    const auto bad_fill = static_cast<T>(math::bad_fill<F>(launch.policy));
    Pack<bool> keep[kPacks];
    math::repeat<kPacks>([&](int p) {
      const Stretch part = stretch(p);
      keep[p] = part.count > 0 && !dropped
                    ? load<bool>(launch.mask, line_of(launch.mask, slice.row), part)
                    : Pack<bool>{};
      bool any_kept = false;
      math::repeat<kPack>([&](int i) { any_kept |= keep[p].at[i] &= i < part.count; });
      // Padding is not even read.
      math::repeat<F::kInputs>([&](int k) {
        const Operand& input = launch.inputs[k];
        inputs_[k][p] =
            any_kept ? load<T, Usual>(input, line_of(input, slice.row), part) : Pack<T>{};
      });
    });
    math::repeat<kLength>([&](int i) {
      const bool kept = keep[i / kPack].at[i % kPack];
      const bool good =
          math::fault_probe<F, T>(Position(*this, i), static_cast<T>(launch.stand_in)) == 0;
      counts_.kept += kept;
      counts_.used += kept && good;
      bad_ |= unsigned{kept && !good} << i;
      status_[i / kPack].at[i % kPack] = kept ? (good ? T(1) : bad_fill) : T(0);
    });
  }

  template <class Body>
  __device__ __forceinline__ void each(Body body) {
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      const Position at(*this, i);
      body(at);
    }
  }

  template <class Body, class Close>
  __device__ __forceinline__ void each_in_blocks(Body body, Close close) {
    each(body);
    close();
  }

  /// The same for the whole team.
  __device__ __forceinline__ bool reaches(T position) const {
    return position >= static_cast<T>(start_) &&
           position < static_cast<T>(start_ + int64_t{slice_.team_size} * kLength);
  }

  /// Registers cannot be indexed, so a loop that is not unrolled turns the values past position 0.
  template <class Body>
  __device__ __forceinline__ void each_rarely(Body body) {
#pragma unroll 1
    for (int turns = 0; turns < kLength; ++turns) {
      const Position at(*this, 0, turns);
      body(at);
      math::repeat<F::kInputs + F::kTemps>([&](int k) { turn(inputs_[k]); });
      math::repeat<F::kOutputs>([&](int k) { turn(outputs_[k]); });
      turn(status_);
    }
  }

  /// The team is one thread, a warp or the block. Each thread composes its pack, and a scan joins
  /// the packs.
  template <class Step>
  __device__ __forceinline__ void recur(int k, T last, Step step) {
    T& carry = *carries_++;
    carry = carry == T(math::kInfinity) ? last : carry;
    math::repeat<kPacks>([&](int from_end) {
      const int first = (kPacks - 1 - from_end) * kPack;
      math::Affine<T> maps[kPack];
      math::Affine<T> whole{0, 1};
      math::repeat<kPack>([&](int i) {
        const Position at(*this, first + i);
        maps[i] = at.used() ? step(at) : math::Affine<T>{at.status(), 1};
        whole = whole.after(maps[i]);
      });
      T later = slice_.team_size == 1 ? std::exchange(carry, whole(carry))
                                      : scan_backward(whole, slice_.team_size, carry);
      math::repeat<kPack>([&](int back) {
        Position(*this, first + kPack - 1 - back).store_temp(k, later);
        later = maps[kPack - 1 - back](later);
      });
    });
  }

  template <class Value>
  __device__ __forceinline__ void look_ahead(int k, T last, Value value) {
    recur(k, last, [&](const Position& at) { return math::Affine<T>{value(at), 0}; });
  }

  __device__ __forceinline__ T used() const { return counts_.used; }
  __device__ __forceinline__ const math::Counts<T>& counts() const { return counts_; }

  __device__ __forceinline__ void write() const {
    math::repeat<kPacks>([&](int p) {
      const Stretch part = stretch(p);
      if (part.count <= 0) return;
      math::repeat<F::kOutputs>([&](int k) {
        store<Usual>(launch_.outputs[k], line_of(launch_.outputs[k], slice_.row), part,
                     outputs_[k][p]);
      });
      store<Usual>(launch_.valid, line_of(launch_.valid, slice_.row), part, status_[p]);
    });
  }

  __device__ __forceinline__ void report_faults(kernels::Tally& tally) const {
    for (unsigned bad = bad_, i = 0; bad != 0; bad >>= 1, ++i) {
      if ((bad & 1) == 0) continue;
      const int64_t position = slice_.row_begin + start_of(i / kPack) + i % kPack;
      report_fault<F>(launch_, slice_.row, position, tally);
    }
  }

 private:
  static constexpr int kPacks = kLength / kPack;
  /// A recurrence works in float64 whatever its data is.
  using Usual = std::conditional_t<math::IsScan<F>, float, T>;

  __device__ __forceinline__ static void turn(Pack<T> (&packs)[kPacks]) {
    const auto at = [&](int i) -> T& { return packs[i / kPack].at[i % kPack]; };
    const T first = at(0);
    math::repeat<kLength - 1>([&](int i) { at(i) = at(i + 1); });
    at(kLength - 1) = first;
  }

  __device__ __forceinline__ int64_t start_of(int pack) const {
    return start_ + int64_t{pack * slice_.team_size + slice_.member} * kPack;
  }

  __device__ __forceinline__ Stretch stretch(int pack) const {
    const int64_t left = slice_.end - start_of(pack);
    return {slice_.row_begin + start_of(pack), static_cast<int>(left < kPack ? left : kPack),
            launch_.geometry.order};
  }

  const kernels::Launch& launch_;
  const Slice& slice_;
  int64_t start_;
  T poison_;
  /// For each call of `recur`, what it hands to the run before; +inf until a row has begun.
  T* carries_;
  Pack<T> inputs_[F::kInputs + F::kTemps][kPacks] = {};
  Pack<T> outputs_[F::kOutputs > 0 ? F::kOutputs : 1][kPacks] = {};
  Pack<T> status_[kPacks];  ///< 1 where used, and elsewhere what the outputs must hold.
  math::Counts<T> counts_{};
  unsigned bad_ = 0;
};

}  // namespace rlguard::cuda
