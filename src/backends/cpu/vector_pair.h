// The lane type of a run: two vectors, for two consecutive steps.
//
// Their instructions interleave, which hides the latency of a long formula, and adding the two
// before they join a sum halves its rounding error. What is not per position is the same in both
// halves, so the compiler keeps one copy of it.
#pragma once

#include "backends/cpu/lanes.h"
#include "rlguard/math/exponential.h"

namespace rlguard::cpu::RLGUARD_TARGET {

template <class T>
struct MaskPair {
  LaneMask<T> first, second;
};

template <class T>
struct VectorPair {
  Lanes<T> first, second;

  VectorPair() = default;
  HWY_INLINE VectorPair(Lanes<T> a, Lanes<T> b) : first(a), second(b) {}
  HWY_INLINE VectorPair(Lanes<T> both) : first(both), second(both) {}
  HWY_INLINE explicit VectorPair(double constant) : first(constant), second(constant) {}
};

#define RLGUARD_UNARY(Type, name)           \
  template <class T>                        \
  HWY_INLINE Type<T> name(Type<T> x) {      \
    return {name(x.first), name(x.second)}; \
  }
RLGUARD_UNARY(VectorPair, operator-)
RLGUARD_UNARY(VectorPair, abs)
RLGUARD_UNARY(VectorPair, sqrt)
RLGUARD_UNARY(VectorPair, nearest_integer)
RLGUARD_UNARY(VectorPair, exp)
RLGUARD_UNARY(VectorPair, log)
RLGUARD_UNARY(VectorPair, unit_for)
RLGUARD_UNARY(VectorPair, exponent_of)
RLGUARD_UNARY(VectorPair, power_of_two)
RLGUARD_UNARY(MaskPair, operator!)
#undef RLGUARD_UNARY

#define RLGUARD_BINARY(Result, name, Left, Right)              \
  template <class T>                                           \
  HWY_INLINE Result<T> name(Left<T> a, Right<T> b) {           \
    return {name(a.first, b.first), name(a.second, b.second)}; \
  }
RLGUARD_BINARY(VectorPair, operator+, VectorPair, VectorPair)
RLGUARD_BINARY(VectorPair, operator-, VectorPair, VectorPair)
RLGUARD_BINARY(VectorPair, operator*, VectorPair, VectorPair)
RLGUARD_BINARY(VectorPair, operator/, VectorPair, VectorPair)
RLGUARD_BINARY(VectorPair, min, VectorPair, VectorPair)
RLGUARD_BINARY(VectorPair, max, VectorPair, VectorPair)
RLGUARD_BINARY(VectorPair, only, MaskPair, VectorPair)
RLGUARD_BINARY(VectorPair, unless, MaskPair, VectorPair)
RLGUARD_BINARY(MaskPair, operator<, VectorPair, VectorPair)
RLGUARD_BINARY(MaskPair, operator<=, VectorPair, VectorPair)
RLGUARD_BINARY(MaskPair, operator>, VectorPair, VectorPair)
RLGUARD_BINARY(MaskPair, operator>=, VectorPair, VectorPair)
RLGUARD_BINARY(MaskPair, operator==, VectorPair, VectorPair)
RLGUARD_BINARY(MaskPair, operator&&, MaskPair, MaskPair)
RLGUARD_BINARY(MaskPair, operator||, MaskPair, MaskPair)
#undef RLGUARD_BINARY

template <class T>
HWY_INLINE VectorPair<T> select(MaskPair<T> mask, VectorPair<T> yes, VectorPair<T> no) {
  return {select(mask.first, yes.first, no.first), select(mask.second, yes.second, no.second)};
}

template <class T>
HWY_INLINE bool any(MaskPair<T> mask) {
  return any(mask.first || mask.second);
}

template <class To, class T>
HWY_INLINE VectorPair<T> round_to(VectorPair<T> x) {
  return {round_to<To>(x.first), round_to<To>(x.second)};
}

/// Adding this rounds to an integer, which is then in the lowest bits.
template <class T>
inline constexpr double kRounder = 1.5 * math::ExponentBits<T>::kOne;

/// x * 2^(rounded - kRounder), if that is a normal number.
template <class T>
HWY_INLINE VectorPair<T> times_power_of_two(VectorPair<T> x, VectorPair<T> rounded) {
  const hn::RebindToUnsigned<Tag<T>> ints;
  const auto half = [&](Lanes<T> y, Lanes<T> low_bits) HWY_ATTR {
    const auto exponent =
        hn::ShiftLeft<math::ExponentBits<T>::kShift>(hn::BitCast(ints, low_bits.raw));
    return hn::BitCast(Tag<T>(), hn::Add(hn::BitCast(ints, y.raw), exponent));
  };
  return {half(x.first, rounded.first), half(x.second, rounded.second)};
}

/// Half the instructions of Highway's Exp, which also serves subnormal results.
template <class T>
HWY_INLINE VectorPair<T> exp_normal(VectorPair<T> x) {
  using V = VectorPair<T>;
  const V rounded = x * V(math::kLog2OfE) + V(kRounder<T>);
  const V twos = rounded - V(kRounder<T>);
  const V r = (x - twos * V(math::kLogOfTwoHigh)) - twos * V(math::kLogOfTwoLow);
  const V square = r * r;
  if constexpr (std::is_same_v<T, double>) {
    return times_power_of_two(V(1) + (r + square * math::exp_series<2, 13>(r)), rounded);
  } else {
    // A fit of (e^r - 1 - r) / r^2 on |r| <= ln(2) / 2, in Estrin's form for a short chain.
    const V tail = (V(0.499999934) + V(0.166665201) * r) +
                   square * ((V(0.0416683943) + V(0.00836878062) * r) + square * V(0.00138144648));
    return times_power_of_two((V(1) + r) + square * tail, rounded);
  }
}

HWY_INLINE VectorPair<double> exp2_normal(VectorPair<double> x) {
  return exp_normal(x * VectorPair<double>(math::kLogOfTwo));
}

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3

/// 2^(i / 32), which fill two registers.
inline constexpr auto kRootsOfTwo = [] {
  std::array<float, 32> roots{};
  for (int i = 0; i < 32; ++i)
    roots[i] = static_cast<float>(math::exp_series<0, 13>(i * math::kLogOfTwo / 32));
  return roots;
}();

/// A table shortens the chain of dependent instructions, which is what sets the pace.
HWY_INLINE VectorPair<float> exp2_normal(VectorPair<float> x) {
  using V = Lanes<float>;
  const hn::RebindToUnsigned<Tag<float>> ints;
  const auto half = [&](V y) HWY_ATTR -> V {
    const V rounded = y + V(kRounder<float> / 32);
    const V f = y - (rounded - V(kRounder<float> / 32));
    const auto bits = hn::BitCast(ints, rounded.raw);
    const V root = hn::Vec<Tag<float>>{_mm512_permutex2var_ps(
        V::load(kRootsOfTwo.data()).raw.raw, bits.raw, V::load(kRootsOfTwo.data() + 16).raw.raw)};
    // A minimax fit of 2^f on |f| <= 1/64, within 5.4e-8.
    const V power = root + (root * f) * (V(0.693157344) + f * V(0.240226507));
    const auto exponent = hn::ShiftLeft<23>(hn::ShiftRight<5>(bits));
    return hn::BitCast(Tag<float>(), hn::Add(hn::BitCast(ints, power.raw), exponent));
  };
  return {half(x.first), half(x.second)};
}

#else

HWY_INLINE VectorPair<float> exp2_normal(VectorPair<float> x) {
  using V = VectorPair<float>;
  const V rounded = x + V(kRounder<float>);
  const V f = x - (rounded - V(kRounder<float>));
  // A minimax fit of 2^f on |f| <= 1/2, within 1.1e-7.
  const V tail =
      V(0.240222424) + f * (V(0.0555073395) + f * (V(0.00967151765) + f * V(0.00132647355)));
  return times_power_of_two(V(1) + f * (V(0.693147004) + f * tail), rounded);
}

#endif

}  // namespace rlguard::cpu::RLGUARD_TARGET
