// Sixteen bytes, the most that a thread moves in one instruction.
#pragma once

#include "backends/cuda/memory.cuh"

namespace rlguard::cuda {

using math::mark_rare;

struct alignas(16) Vector {
  uint32_t words[4];
};

template <class Stored>
inline constexpr int kPerVector = sizeof(Vector) / sizeof(Stored);

/// A row is read as if it began at a multiple of so many elements, which aligns its vectors.
/// Tensors of one shape then agree on where those begin, whatever their dtypes.
inline constexpr int kAlignment = 16;

RLGUARD_INLINE int misalignment(const void* first, int64_t element_size) {
  return static_cast<int>(reinterpret_cast<uintptr_t>(first) % (kAlignment * element_size)) /
         static_cast<int>(element_size);
}

/// Without this, a pointer that has been in memory gets the slower loads for any address space.
template <class T>
__device__ __forceinline__ T* in_global_memory(void* pointer) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(pointer));
#endif
  return static_cast<T*>(pointer);
}

template <class Stored, class T>
__device__ __forceinline__ void unpack(const Vector vector, T* to) {
#pragma unroll
  for (int i = 0; i < kPerVector<Stored>; ++i) {
    if constexpr (std::is_same_v<Stored, double>) {
      to[i] = __hiloint2double(static_cast<int>(vector.words[2 * i + 1]),
                               static_cast<int>(vector.words[ptrdiff_t{2} * i]));
    } else if constexpr (std::is_same_v<Stored, float>) {
      to[i] = __uint_as_float(vector.words[i]);
    } else if constexpr (std::is_same_v<Stored, BFloat16Bits>) {
      const uint32_t pair = vector.words[i / 2];
      to[i] = __uint_as_float(i % 2 == 0 ? pair << 16 : pair & 0xffff0000U);
    } else {
      to[i] = convert<float>(Stored{static_cast<uint16_t>(vector.words[i / 2] >> (i % 2 * 16))});
    }
  }
}

template <class Stored, class T>
__device__ __forceinline__ Vector pack(const T* from) {
  Vector vector;
#pragma unroll
  for (int w = 0; w < 4; ++w) {
    if constexpr (std::is_same_v<Stored, double>) {
      vector.words[w] = w % 2 == 0 ? __double2loint(from[w / 2]) : __double2hiint(from[w / 2]);
    } else if constexpr (std::is_same_v<Stored, float>) {
      vector.words[w] = __float_as_uint(from[w]);
    } else if constexpr (std::is_same_v<Stored, BFloat16Bits>) {
      const __nv_bfloat162_raw pair =
          __floats2bfloat162_rn(from[ptrdiff_t{2} * w], from[2 * w + 1]);
      vector.words[w] = pair.x | uint32_t{pair.y} << 16;
    } else {
      const __half2_raw pair = __floats2half2_rn(from[ptrdiff_t{2} * w], from[2 * w + 1]);
      vector.words[w] = pair.x | uint32_t{pair.y} << 16;
    }
  }
  return vector;
}

/// The vectors of one thread, in a group of kThreads whose vectors lie side by side.
template <class Stored, int kThreads, int kVectors = 4>
struct Strip {
  using Real = std::conditional_t<std::is_same_v<Stored, double>, double, float>;
  static constexpr int kPer = kPerVector<Stored>;
  static constexpr int kValues = kVectors * kPer;
  static constexpr int kSpan = kThreads * kValues;  ///< Of the whole group.

  Stored* data;
  int begin, end;  ///< The elements of `data` that exist.
  int member;

  /// Of value `i`, if the group's span begins at `start`.
  __device__ __forceinline__ int position(int start, int i) const {
    return start + (i / kPer * kThreads + member) * kPer + i % kPer;
  }

  __device__ __forceinline__ void load(int start, Real outside, Real (&x)[kValues]) const {
    if (is_whole(start)) {
#pragma unroll
      for (int i = 0; i < kValues; i += kPer) unpack<Stored>(*vector(start, i), x + i);
      return;
    }
    mark_rare();
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      x[i] = exists(position(start, i)) ? convert<Real>(data[position(start, i)]) : outside;
    }
  }

  __device__ __forceinline__ void store(int start, const Real (&x)[kValues]) const {
    if (is_whole(start)) {
#pragma unroll
      for (int i = 0; i < kValues; i += kPer) *vector(start, i) = pack<Stored>(x + i);
      return;
    }
    mark_rare();
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      if (exists(position(start, i))) data[position(start, i)] = convert<Stored>(x[i]);
    }
  }

  __device__ __forceinline__ bool exists(int at) const { return at >= begin && at < end; }

 private:
  __device__ __forceinline__ bool is_whole(int start) const {
    return start >= begin && start + kSpan <= end;
  }
  __device__ __forceinline__ Vector* vector(int start, int i) const {
    return in_global_memory<Vector>(data + position(start, 0)) + i / kPer * kThreads;
  }
};

}  // namespace rlguard::cuda
