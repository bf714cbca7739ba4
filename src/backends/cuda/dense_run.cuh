// A run of the dense kernel: up to 32 values of each input in a thread's registers, and a bit for
// each that says whether it is used.
#pragma once

#include "backends/cuda/dense.h"
#include "backends/cuda/dense_memory.cuh"

namespace rlguard::cuda {

template <class F>
struct DenseLines : DenseOperands<F> {
  DenseLine of[DenseOperands<F>::kCount];
};

/// A thread's values of each input, and which of them count.
template <class F, int kWidth>
struct DenseInputs {
  static constexpr int kLength = kDenseRun<F>;
  using Own = Slots<kWidth, kLength>;

  Own slots;
  unsigned kept, used;
  float of[F::kInputs][kLength];

  __device__ __forceinline__ void load(const DenseLines<F>& lines, float stand_in) {
    math::repeat<F::kInputs>([&](int k) { slots.load(lines.of[k], of[k]); });
    math::repeat<F::kInputs>([&](int k) { slots.widen(lines.of[k], of[k]); });
    const auto probe = [&](int i) {
      return math::fault_probe<F, float>(
          math::from_fields<math::Array<float, F::kInputs>>([&](int k) { return of[k][i]; }),
          stand_in);
    };
    used = kept;
    if constexpr (F::kInputs == 1) {
      // One test for all is cheaper where there are so few bytes for each.
      float all = 0;
#pragma unroll
      for (const float x : of[0]) all += F::domain(0) == math::Domain::kUnchecked ? 0 : x * 0;
      if (F::domain(0) <= math::Domain::kFinite && all == 0) return;
      mark_rare();
    }
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      if (!(probe(i) == 0)) used &= ~(1U << i);
    }
  }
};

/// If kWhole, all positions are used.
template <class F, int kWidth, bool kWhole>
class DenseRun {
 public:
  using Real = float;
  using Lanes = float;
  using Inputs = DenseInputs<F, kWidth>;
  using Own = typename Inputs::Own;
  static constexpr int kLength = Inputs::kLength;
  using InputValues = float[F::kInputs][kLength];
  using OutputValues = float[F::kOutputs > 0 ? F::kOutputs : 1][kLength];

  class Position {
   public:
    __device__ __forceinline__ Position(DenseRun& run, const InputValues& inputs,
                                        OutputValues& outputs, int i)
        : run_(run), inputs_(inputs), outputs_(outputs), i_(i) {}

    __device__ __forceinline__ float operator[](int k) const { return inputs_[k][i_]; }

    __device__ __forceinline__ math::Place<float> place() const {
      mark_rare();
      constexpr auto kPerBlock = static_cast<unsigned>(math::Place<float>::kBlock);
      const auto position = static_cast<unsigned>(run_.inputs_.slots.first + Own::offset(i_));
      const unsigned block = position / kPerBlock;
      return {static_cast<float>(block), static_cast<float>(position % kPerBlock)};
    }

    __device__ __forceinline__ float if_used(float x) const { return math::only(used(), x); }
    __device__ __forceinline__ void add_unmasked(float& sum, float x) const { sum += x; }
    __device__ __forceinline__ void add(float& sum, float x) const { sum = used() ? sum + x : sum; }
    __device__ __forceinline__ void lower(float& low, float x) const {
      low = used() ? math::min(low, x) : low;
    }
    __device__ __forceinline__ void raise(float& high, float x) const {
      high = used() ? math::max(high, x) : high;
    }
    __device__ __forceinline__ void clamped(bool mask) const { count(run_.clamped_, mask); }
    __device__ __forceinline__ void saturated(bool mask) const { count(run_.saturated_, mask); }

    __device__ __forceinline__ void put(int k, float x) const {
      outputs_[k][i_] = used() ? x + run_.poison_ : 0;
      run_.written_ = true;
    }

   private:
    __device__ __forceinline__ bool used() const {
      return kWhole || Own::has(run_.inputs_.used, i_);
    }
    __device__ __forceinline__ void count(float& sum, bool mask) const {
      sum = mask && used() ? sum + 1 : sum;
    }

    DenseRun& run_;
    const InputValues& inputs_;
    OutputValues& outputs_;
    int i_;
  };

  /// The warp's run begins at `start`.
  __device__ __forceinline__ DenseRun(const Inputs& inputs, int start, float poison)
      : inputs_(inputs), start_(start), poison_(poison) {}

  template <class Body>
  __device__ __forceinline__ void each(Body body) {
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      const Position at(*this, inputs_.of, outputs_, i);
      body(at);
    }
  }

  template <class Body, class Close>
  __device__ __forceinline__ void each_in_blocks(Body body, Close close) {
    each(body);
    close();
  }

  /// Registers cannot be indexed, so a loop that is not unrolled works on a copy in local memory.
  template <class Body>
  __device__ __forceinline__ void each_rarely(Body body) {
    mark_rare();
    InputValues inputs;
    OutputValues outputs{};
    math::repeat<F::kInputs>([&](int k) { assign(inputs[k], inputs_.of[k]); });
    written_ = false;
#pragma unroll 1
    for (int i = 0; i < kLength; ++i) {
      const Position at(*this, inputs, outputs, i);
      body(at);
    }
    if (written_) math::repeat<F::kOutputs>([&](int k) { assign(outputs_[k], outputs[k]); });
  }

  /// The same for the whole warp.
  __device__ __forceinline__ bool reaches(float position) const {
    return position >= static_cast<float>(start_) &&
           position < static_cast<float>(start_ + kWarp * kLength);
  }

  __device__ __forceinline__ float used() const { return size_of(inputs_.used); }
  __device__ __forceinline__ math::Counts<float> counts() const {
    return {size_of(inputs_.kept), used(), clamped_, saturated_};
  }

  __device__ __forceinline__ void write(const DenseLines<F>& lines, math::Policy policy) {
    if (const unsigned bad = inputs_.kept & ~inputs_.used; !kWhole && bad != 0) {
      mark_rare();
      const auto fill = static_cast<float>(math::bad_fill<F>(policy));
#pragma unroll
      for (int i = 0; i < kLength; ++i) {
        if (Own::has(bad, i)) math::repeat<F::kOutputs>([&](int k) { outputs_[k][i] = fill; });
      }
    }
    math::repeat<F::kOutputs>(
        [&](int k) { inputs_.slots.store(lines.of[lines.kOutputs + k], outputs_[k]); });
  }

 private:
  __device__ __forceinline__ static float size_of(unsigned set) {
    return static_cast<float>(kWhole ? kLength : __popc(set));
  }

  __device__ __forceinline__ static void assign(float (&to)[kLength],
                                                const float (&from)[kLength]) {
#pragma unroll
    for (int i = 0; i < kLength; ++i) to[i] = from[i];
  }

  const Inputs& inputs_;
  int start_;
  float poison_;
  float clamped_ = 0, saturated_ = 0;
  bool written_ = false;
  OutputValues outputs_;
};

}  // namespace rlguard::cuda
