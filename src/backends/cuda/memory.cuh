// Loads and stores of any dtype and stride, a pack of neighbouring values at a time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "backends/common/launch.h"

namespace rlguard::cuda {

using kernels::BFloat16Bits;
using kernels::DType;
using kernels::Float16Bits;
using kernels::Operand;

inline constexpr int kPack = 4;

/// Aligned so that it moves in one vector instruction, or two for 8-byte values.
template <class T>
struct alignas(sizeof(T) < 8 ? kPack * sizeof(T) : 16) Pack {
  T at[kPack];
};

template <class To, class From>
__device__ __forceinline__ To convert(From x) {
  if constexpr (std::is_same_v<To, bool>) {
    return kernels::is_nonzero(x);
  } else if constexpr (std::is_same_v<From, Float16Bits>) {
    return __half2float(__ushort_as_half(static_cast<uint16_t>(x)));
  } else if constexpr (std::is_same_v<From, BFloat16Bits>) {
    return __bfloat162float(__ushort_as_bfloat16(static_cast<uint16_t>(x)));
  } else if constexpr (std::is_same_v<To, Float16Bits>) {
    return To{__half_as_ushort(__float2half_rn(static_cast<float>(x)))};
  } else if constexpr (std::is_same_v<To, BFloat16Bits>) {
    return To{__bfloat16_as_ushort(__float2bfloat16_rn(static_cast<float>(x)))};
  } else if constexpr (std::is_same_v<To, uint8_t>) {
    return x > 0;  // A bool output says whether the value is positive.
  } else {
    return static_cast<To>(x);
  }
}

/// Up to kPack positions of one row.
struct Stretch {
  int64_t position;
  int count;
  const int64_t* order;  ///< See kernels::Geometry.
};

/// An operand's elements in one row.
struct Line {
  void* data;
  int64_t origin;
  int64_t step;

  template <class Stored>
  __device__ __forceinline__ Stored* element(const Stretch& stretch, int i) const {
    const int64_t position = stretch.position + i;
    const int64_t steps = stretch.order == nullptr ? position : stretch.order[position];
    return static_cast<Stored*>(data) + origin + steps * step;
  }

  /// The stretch as one aligned pack, or null if it is not.
  template <class Stored>
  __device__ __forceinline__ Pack<Stored>* pack(const Stretch& stretch) const {
    if (step != 1 || stretch.count != kPack || stretch.order != nullptr) return nullptr;
    Stored* first = static_cast<Stored*>(data) + origin + stretch.position;
    const bool aligned = reinterpret_cast<uintptr_t>(first) % alignof(Pack<Stored>) == 0;
    return aligned ? reinterpret_cast<Pack<Stored>*>(first) : nullptr;
  }
};

template <class To, class From>
__device__ __forceinline__ Pack<To> convert_pack(const Pack<From> from) {
  Pack<To> to;
  math::repeat<kPack>([&](int i) { to.at[i] = convert<To>(from.at[i]); });
  return to;
}

template <class Stored, class T>
__device__ __forceinline__ Pack<T> load_as(const Line& line, const Stretch& stretch) {
  if (const Pack<Stored>* whole = line.pack<Stored>(stretch)) return convert_pack<T>(*whole);
  Pack<Stored> values{};
  math::repeat<kPack>([&](int i) {
    if (i < stretch.count) values.at[i] = *line.element<Stored>(stretch, i);
  });
  return convert_pack<T>(values);
}

template <class Stored, class T>
__device__ __forceinline__ void store_as(const Line& line, const Stretch& stretch,
                                         const Pack<T>& values) {
  const Pack<Stored> stored = convert_pack<Stored>(values);
  if (Pack<Stored>* whole = line.pack<Stored>(stretch)) {
    *whole = stored;
    return;
  }
  math::repeat<kPack>([&](int i) {
    if (i < stretch.count) *line.element<Stored>(stretch, i) = stored.at[i];
  });
}

/// Out of line, so that the switch over dtypes is not repeated for every operand of every kernel.
template <class T>
__device__ __noinline__ Pack<T> load_any(Line line, DType dtype, Stretch stretch) {
  return kernels::visit_dtype(
      dtype, [&]<class Stored>(Stored) { return load_as<Stored, T>(line, stretch); });
}

template <class T>
__device__ __noinline__ void store_any(Line line, DType dtype, Stretch stretch, Pack<T> values) {
  kernels::visit_dtype(dtype,
                       [&]<class Stored>(Stored) { store_as<Stored>(line, stretch, values); });
}

__device__ __forceinline__ Line line_of(const Operand& operand, const kernels::RowIndex& row) {
  return {operand.data, row.offset(operand.strides), operand.strides.step};
}

/// The usual case, a whole pack of a bool mask or of `Usual` values, stays inline.
template <class T, class Usual = T>
__device__ __forceinline__ Pack<T> load(const Operand& operand, const Line& line,
                                        const Stretch& stretch) {
  constexpr bool kIsMask = std::is_same_v<T, bool>;
  using Stored = std::conditional_t<kIsMask, uint8_t, Usual>;
  if (operand.dtype == (kIsMask ? DType::kBool : kernels::kDTypeOf<Usual>)) {
    if (const Pack<Stored>* whole = line.pack<Stored>(stretch)) return convert_pack<T>(*whole);
  }
  if (operand.present()) return load_any<T>(line, operand.dtype, stretch);
  const T fill = kIsMask ? T(1) : static_cast<T>(operand.fill);
  return {{fill, fill, fill, fill}};
}

template <class Usual, class T>
__device__ __forceinline__ void store(const Operand& operand, const Line& line,
                                      const Stretch& stretch, const Pack<T>& values) {
  if (operand.dtype == kernels::kDTypeOf<Usual>) {
    if (Pack<Usual>* whole = line.pack<Usual>(stretch)) {
      *whole = convert_pack<Usual>(values);
      return;
    }
  }
  if (operand.present()) store_any<T>(line, operand.dtype, stretch, values);
}

__device__ __noinline__ inline double load_row(const Operand& operand,
                                               const kernels::RowIndex& row) {
  if (!operand.present()) return operand.fill;
  return load_any<double>(line_of(operand, row), operand.dtype, {0, 1, nullptr}).at[0];
}

__device__ __noinline__ inline void store_row(const Operand& operand, const kernels::RowIndex& row,
                                              double value) {
  if (operand.present())
    store_any<double>(line_of(operand, row), operand.dtype, {0, 1, nullptr}, {{value}});
}

}  // namespace rlguard::cuda
