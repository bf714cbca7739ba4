#pragma once

#include "rlguard/math/lanes.h"

namespace rlguard::kernels {

enum class DType : uint8_t {
  kAbsent,
  kBool,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};

enum class Float16Bits : uint16_t {};
enum class BFloat16Bits : uint16_t {};

/// Calls `visit` with a value of the type that `dtype` is stored as.
template <class Visit>
RLGUARD_INLINE auto visit_dtype(DType dtype, Visit&& visit) {
  switch (dtype) {
    case DType::kInt8:
      return visit(int8_t{});
    case DType::kInt16:
      return visit(int16_t{});
    case DType::kInt32:
      return visit(int32_t{});
    case DType::kInt64:
      return visit(int64_t{});
    case DType::kFloat16:
      return visit(Float16Bits{});
    case DType::kBFloat16:
      return visit(BFloat16Bits{});
    case DType::kFloat32:
      return visit(float{});
    case DType::kFloat64:
      return visit(double{});
    default:
      return visit(uint8_t{});
  }
}

RLGUARD_INLINE int64_t size_of(DType dtype) {
  return visit_dtype(dtype, [](auto x) { return int64_t{sizeof x}; });
}

template <class Stored>
RLGUARD_INLINE bool is_nonzero(Stored x) {
  if constexpr (std::is_enum_v<Stored>) {
    return (static_cast<uint16_t>(x) & 0x7fff) != 0;
  } else {
    return x != 0;
  }
}

template <class T>
inline constexpr DType kDTypeOf = sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;

}  // namespace rlguard::kernels
