// The vocabulary that formulas are written in.
//
// A formula is a template over a lane type V: `float` or `double` (one CUDA thread), a Highway
// vector (CPU), or a whole tensor (any other device). V has arithmetic, comparisons that give a
// MaskOf<V> with `&&`, `||` and `!`, a constructor from a constant, and the functions of the first
// section. This file defines them for plain numbers; each back end overloads them for its own type.
#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "rlguard's formulas look for NaN, so they cannot be compiled with -ffast-math"
#endif

#ifdef __CUDACC__
#define RLGUARD_INLINE __host__ __device__ __forceinline__
#elif defined(__OPTIMIZE__) && !defined(__SANITIZE_ADDRESS__)
// A call in the loop over positions would pass its vectors through memory.
#define RLGUARD_INLINE inline __attribute__((always_inline))
#else
#define RLGUARD_INLINE inline
#endif

/// For a lambda that is called from several loops, which a compiler would otherwise keep apart.
#if !defined(__CUDACC__) && defined(__OPTIMIZE__) && !defined(__SANITIZE_ADDRESS__)
#define RLGUARD_ALWAYS __attribute__((always_inline))
#else
#define RLGUARD_ALWAYS
#endif

namespace rlguard::math {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
template <class T>
inline constexpr double kLargest = std::numeric_limits<T>::max();
template <class T>
inline constexpr double kSmallestNormal = std::numeric_limits<T>::min();
/// exp is finite up to here.
template <class T>
inline constexpr double kLargestExponent = sizeof(T) == 4 ? 88.72 : 709.78;

/// exp is a normal number within plus or minus this.
template <class T>
inline constexpr double kNormalExponent = sizeof(T) == 4 ? 87 : 708;

inline constexpr double kLog2OfE = 1.4426950408889634;
inline constexpr double kLogOfTwo = 0.69314718055994531;
/// The same in two parts, the first short enough to multiply exactly by any exponent.
inline constexpr double kLogOfTwoHigh = 0x1.62e4p-1;
inline constexpr double kLogOfTwoLow = 1.4286068203094173e-6;

template <class V>
using MaskOf = decltype(std::declval<V>() < std::declval<V>());

/// The exponent field of T.
template <class T>
struct ExponentBits {
  using Int = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  static constexpr int kShift = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  static constexpr Int kOne = Int{1} << kShift;
  static constexpr Int kTwiceBias = kOne * 2 * kBias;
  static constexpr Int kField = kTwiceBias + kOne;
};

/// Does nothing, but shows in compiled CUDA code that clean, aligned data seldom comes this way.
RLGUARD_INLINE void mark_rare() {
#ifdef __CUDA_ARCH__
  asm volatile("pmevent 0;");
#endif
}

// What each lane type supplies.

template <std::floating_point T>
RLGUARD_INLINE T select(bool mask, T yes, T no) {
  return mask ? yes : no;
}

/// `value` where `mask` holds, and 0 elsewhere even if `value` is NaN.
template <std::floating_point T>
RLGUARD_INLINE T only(bool mask, T value) {
  return mask ? value : T(0);
}

/// The opposite.
template <std::floating_point T>
RLGUARD_INLINE T unless(bool mask, T value) {
  return mask ? T(0) : value;
}

/// False only if no lane is set. It lets a formula pass over rare work, whose result must then be
/// selected by the same mask: a back end that cannot look without waiting always says true.
template <std::same_as<bool> M>
RLGUARD_INLINE bool any(M mask) {
  if (mask) mark_rare();
  return mask;
}

/// Given a NaN, min and max may return either argument.
template <std::floating_point T>
RLGUARD_INLINE T min(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) return fminf(a, b);  // One instruction, where a select is two.
#endif
  return a < b ? a : b;
}

template <std::floating_point T>
RLGUARD_INLINE T max(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) return fmaxf(a, b);
#endif
  return a > b ? a : b;
}

template <std::floating_point T>
RLGUARD_INLINE T abs(T x) {
  return std::fabs(x);
}

template <std::floating_point T>
RLGUARD_INLINE T sqrt(T x) {
  return std::sqrt(x);
}

template <std::floating_point T>
RLGUARD_INLINE T nearest_integer(T x) {
  return std::rint(x);
}

/// Within 2 ulp for any x but NaN; +inf beyond kLargestExponent.
template <std::floating_point T>
RLGUARD_INLINE T exp(T x) {
  return std::exp(x);
}

/// The same for |x| <= kNormalExponent, and faster; some number for other values.
template <std::floating_point T>
RLGUARD_INLINE T exp_normal(T x) {
  return std::exp(x);
}

/// 2^x within 3 ulp, over the same range of results; 1 at 0.
template <std::floating_point T>
RLGUARD_INLINE T exp2_normal(T x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4) {
    // What exp2f does, less its three instructions for subnormal results.
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return std::exp2(x);
}

/// Within 4 ulp for any finite x > 0, subnormals included; some number for other values.
template <std::floating_point T>
RLGUARD_INLINE T log(T x) {
  return std::log(x);
}

/// The power of two that brings |x| into [1, 2), kept within the normal range: multiplying by it is
/// exact. Finite for every x. The unit for a unit is its reciprocal.
template <std::floating_point T>
RLGUARD_INLINE T unit_for(T x) {
  using Bits = ExponentBits<T>;
  typename Bits::Int bits = 0;
  std::memcpy(&bits, &x, sizeof x);
  bits &= Bits::kField;
  bits = bits < Bits::kOne ? Bits::kOne : bits;
  bits = bits < Bits::kTwiceBias ? Bits::kTwiceBias - bits : Bits::kOne;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

/// -log2(unit_for(x)).
template <std::floating_point T>
RLGUARD_INLINE T exponent_of(T x) {
  using Bits = ExponentBits<T>;
  const T unit = unit_for(x);
  typename Bits::Int bits = 0;
  std::memcpy(&bits, &unit, sizeof unit);
  return static_cast<T>(Bits::kBias - static_cast<int>(bits >> Bits::kShift));
}

/// 2^exponent for any result of `exponent_of`, and some number for other values.
template <std::floating_point T>
RLGUARD_INLINE T power_of_two(T exponent) {
  using Bits = ExponentBits<T>;
  // The addition leaves the biased exponent in the lowest bits.
  T result = exponent + static_cast<T>(Bits::kOne + Bits::kBias);
  std::make_unsigned_t<typename Bits::Int> bits = 0;
  std::memcpy(&bits, &result, sizeof bits);
  bits <<= Bits::kShift;
  std::memcpy(&result, &bits, sizeof bits);
  return result;
}

/// The nearest value that T can hold.
template <class T, std::floating_point W>
RLGUARD_INLINE W round_to(W x) {
  return static_cast<W>(static_cast<T>(x));
}

// Built on those, for every lane type.

template <class V>
RLGUARD_INLINE MaskOf<V> is_finite(V x) {
  return abs(x) < V(kInfinity);
}

template <class V>
RLGUARD_INLINE MaskOf<V> is_nan(V x) {
  return !(x <= V(kInfinity));
}

template <class V>
RLGUARD_INLINE V one_if(MaskOf<V> mask) {
  return only(mask, V(1));
}

template <class V>
RLGUARD_INLINE V clamp(V x, V low, V high) {
  return min(max(x, low), high);
}

template <class V>
RLGUARD_INLINE V within(V x, V bound) {
  return clamp(x, -bound, bound);
}

/// a / b, or 0 unless b is positive.
template <class V>
RLGUARD_INLINE V divide_or_zero(V a, V b) {
  return only(b > V(0), a / b);
}

/// False only if none of the values whose squares add up to `squares` is NaN or reaches `bound`.
template <class V>
RLGUARD_INLINE bool may_reach(V squares, double bound) {
  return any(!(sqrt(squares) < V(bound)));
}

/// `x` cut to the finite range of T; `saturated` gains 1 where that changed it.
template <class T, class V>
RLGUARD_INLINE V saturate(V x, V& saturated) {
  const V largest(kLargest<T>);
  saturated = saturated + one_if<V>(abs(x) > largest);
  return within(x, largest);
}

}  // namespace rlguard::math
