// A Highway vector as a lane type. See math/lanes.h for what each function promises.
#pragma once

#include "backends/cpu/highway.h"
#include "rlguard/math/lanes.h"

namespace rlguard::cpu::RLGUARD_TARGET {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using Tag = hn::ScalableTag<T>;

template <class T>
inline constexpr int kLanes = static_cast<int>(hn::MaxLanes(Tag<T>()));

// The members are mutable because GCC 12 will not keep a const struct in registers otherwise.
template <class T>
struct LaneMask {
  mutable hn::Mask<Tag<T>> raw;
};

template <class T>
struct Lanes {
  mutable hn::Vec<Tag<T>> raw;

  Lanes() = default;
  HWY_INLINE Lanes(hn::Vec<Tag<T>> vector) : raw(vector) {}
  HWY_INLINE explicit Lanes(double constant) : raw(hn::Set(Tag<T>(), static_cast<T>(constant))) {}

  HWY_INLINE static Lanes load(const T* from) { return hn::LoadU(Tag<T>(), from); }
  HWY_INLINE static Lanes broadcast(T value) { return hn::Set(Tag<T>(), value); }
  /// Highway's own is a scalar loop, which GCC does not fold.
  HWY_INLINE static Lanes iota() {
    static constexpr T kValues[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(kValues);
  }
  HWY_INLINE void store(T* to) const { hn::StoreU(raw, Tag<T>(), to); }
  /// Past the caches, to an aligned address.
  HWY_INLINE void stream(T* to) const { hn::Stream(raw, Tag<T>(), to); }
  HWY_INLINE T highest() const { return hn::GetLane(hn::MaxOfLanes(Tag<T>(), raw)); }
  HWY_INLINE T sum() const { return hn::GetLane(hn::SumOfLanes(Tag<T>(), raw)); }
};

using Wide = Lanes<double>;

#define RLGUARD_BINARY(Result, name, Operand, Function)   \
  template <class T>                                      \
  HWY_INLINE Result<T> name(Operand<T> a, Operand<T> b) { \
    return {hn::Function(a.raw, b.raw)};                  \
  }
RLGUARD_BINARY(Lanes, operator+, Lanes, Add)
RLGUARD_BINARY(Lanes, operator-, Lanes, Sub)
RLGUARD_BINARY(Lanes, operator*, Lanes, Mul)
RLGUARD_BINARY(Lanes, operator/, Lanes, Div)
RLGUARD_BINARY(Lanes, min, Lanes, Min)
RLGUARD_BINARY(Lanes, max, Lanes, Max)
RLGUARD_BINARY(LaneMask, operator<, Lanes, Lt)
RLGUARD_BINARY(LaneMask, operator<=, Lanes, Le)
RLGUARD_BINARY(LaneMask, operator>, Lanes, Gt)
RLGUARD_BINARY(LaneMask, operator>=, Lanes, Ge)
RLGUARD_BINARY(LaneMask, operator==, Lanes, Eq)
RLGUARD_BINARY(LaneMask, operator&&, LaneMask, And)
RLGUARD_BINARY(LaneMask, operator||, LaneMask, Or)
#undef RLGUARD_BINARY

template <class T>
HWY_INLINE Lanes<T> operator-(Lanes<T> x) {
  return hn::Neg(x.raw);
}

template <class T>
HWY_INLINE LaneMask<T> operator!(LaneMask<T> mask) {
  return {hn::Not(mask.raw)};
}

template <class T>
HWY_INLINE Lanes<T> select(LaneMask<T> mask, Lanes<T> yes, Lanes<T> no) {
  return hn::IfThenElse(mask.raw, yes.raw, no.raw);
}

template <class T>
HWY_INLINE Lanes<T> only(LaneMask<T> mask, Lanes<T> value) {
  return hn::IfThenElseZero(mask.raw, value.raw);
}

template <class T>
HWY_INLINE Lanes<T> unless(LaneMask<T> mask, Lanes<T> value) {
  return hn::IfThenZeroElse(mask.raw, value.raw);
}

template <class T>
HWY_INLINE bool any(LaneMask<T> mask) {
  return !hn::AllFalse(Tag<T>(), mask.raw);
}

template <class T>
HWY_INLINE Lanes<T> abs(Lanes<T> x) {
  return hn::Abs(x.raw);
}

template <class T>
HWY_INLINE Lanes<T> sqrt(Lanes<T> x) {
  return hn::Sqrt(x.raw);
}

template <class T>
HWY_INLINE Lanes<T> nearest_integer(Lanes<T> x) {
  return hn::Round(x.raw);
}

/// Highway's Exp is within 1 ulp until its result overflows, but gives 0 for a much larger x. So x
/// stops a little past the overflow, where the result is +inf.
template <class T>
HWY_INLINE Lanes<T> exp(Lanes<T> x) {
  return hn::Exp(Tag<T>(), min(x, Lanes<T>(math::kLargestExponent<T> + 1)).raw);
}

template <class T>
HWY_INLINE Lanes<T> log(Lanes<T> x) {
  return hn::Log(Tag<T>(), x.raw);
}

template <class T>
HWY_INLINE Lanes<T> unit_for(Lanes<T> x) {
  using Bits = math::ExponentBits<T>;
  const hn::RebindToSigned<Tag<T>> ints;
  const auto as_float = [&](auto bits) HWY_ATTR { return hn::BitCast(Tag<T>(), bits); };
  // Clamped as floats: older targets have no 64-bit integer minimum.
  const auto power = hn::And(x.raw, as_float(hn::Set(ints, Bits::kField)));
  const auto low = as_float(hn::Set(ints, Bits::kOne));
  const auto high = as_float(hn::Set(ints, Bits::kTwiceBias - Bits::kOne));
  const auto clamped = hn::BitCast(ints, hn::Min(hn::Max(power, low), high));
  return as_float(hn::Sub(hn::Set(ints, Bits::kTwiceBias), clamped));
}

template <class T>
HWY_INLINE Lanes<T> exponent_of(Lanes<T> x) {
  using Bits = math::ExponentBits<T>;
  const hn::RebindToUnsigned<Tag<T>> ints;
  // In the low bits of 2^kShift, an integer reads as a float.
  const auto biased = hn::ShiftRight<Bits::kShift>(hn::BitCast(ints, unit_for(x).raw));
  const Lanes<T> prescaled = hn::Or(hn::BitCast(Tag<T>(), biased), Lanes<T>(Bits::kOne).raw);
  return Lanes<T>(Bits::kOne + Bits::kBias) - prescaled;
}

template <class T>
HWY_INLINE Lanes<T> power_of_two(Lanes<T> exponent) {
  using Bits = math::ExponentBits<T>;
  const hn::RebindToUnsigned<Tag<T>> ints;
  const Lanes<T> prescaled = exponent + Lanes<T>(Bits::kOne + Bits::kBias);
  return hn::BitCast(Tag<T>(), hn::ShiftLeft<Bits::kShift>(hn::BitCast(ints, prescaled.raw)));
}

/// The larger of `peak` and |x|; NaN if either is.
HWY_INLINE Lanes<float> raised_magnitude(Lanes<float> peak, Lanes<float> x) {
  const hn::RebindToSigned<Tag<float>> ints;
  return hn::BitCast(Tag<float>(),
                     hn::Max(hn::BitCast(ints, peak.raw), hn::BitCast(ints, abs(x).raw)));
}

/// Loads or stores as many values of T as Wide has lanes.
template <class T>
HWY_INLINE Wide load_wide(const T* from) {
  if constexpr (std::is_same_v<T, double>) {
    return Wide::load(from);
  } else {
    return hn::PromoteTo(Tag<double>(), hn::LoadU(hn::Rebind<T, Tag<double>>(), from));
  }
}

template <class T>
HWY_INLINE void store_wide(Wide x, T* to) {
  if constexpr (std::is_same_v<T, double>) {
    x.store(to);
  } else {
#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128
    // These targets' DemoteTo saturates, which would clean an overflow.
    double values[kLanes<double>];
    x.store(values);
    std::copy_n(values, kLanes<double>, to);
#else
    const hn::Rebind<T, Tag<double>> narrow;
    hn::StoreU(hn::DemoteTo(narrow, x.raw), narrow, to);
#endif
  }
}

template <class T, class From>
HWY_INLINE Lanes<From> round_to(Lanes<From> x) {
  if constexpr (sizeof(T) >= sizeof(From)) {
    return x;
  } else {
    T values[kLanes<double>];
    store_wide(x, values);
    return load_wide(values);
  }
}

/// The lanes whose byte is nonzero.
template <class T>
HWY_INLINE LaneMask<T> load_keep(const uint8_t* keep) {
  const hn::Rebind<int32_t, Tag<T>> ints;
  const auto words = hn::PromoteTo(ints, hn::LoadU(hn::Rebind<uint8_t, Tag<T>>(), keep));
  if constexpr (std::is_same_v<T, double>) {
    return Wide(hn::PromoteTo(Tag<T>(), words)) > Wide(0);
  } else {
    return {hn::RebindMask(Tag<T>(), hn::Gt(words, hn::Zero(ints)))};
  }
}

/// A byte of 1 or 0 for each lane.
template <class T>
HWY_INLINE void store_keep(LaneMask<T> mask, uint8_t* keep) {
  const hn::RebindToUnsigned<Tag<T>> ints;
  const hn::Rebind<uint8_t, Tag<T>> bytes;
  const auto ones = hn::IfThenElseZero(hn::RebindMask(ints, mask.raw), hn::Set(ints, 1));
  hn::StoreU(hn::TruncateTo(bytes, ones), bytes, keep);
}

/// The even and the odd values of two vectors' worth.
HWY_INLINE void load_pairs(const double* from, Wide& even, Wide& odd) {
  hn::LoadInterleaved2(Tag<double>(), from, even.raw, odd.raw);
}

}  // namespace rlguard::cpu::RLGUARD_TARGET
