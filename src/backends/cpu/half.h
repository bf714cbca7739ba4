// float16 and bfloat16 to and from float32 lanes: exact one way, rounded to nearest even the other.
// NaN and the infinities survive, which Highway's own conversions only promise with F16C.
#pragma once

#include "backends/cpu/lanes.h"

namespace rlguard::cpu::RLGUARD_TARGET {

using IntTag = hn::RebindToSigned<Tag<float>>;
using HalfTag = hn::Rebind<uint16_t, Tag<float>>;
using Ints = hn::Vec<IntTag>;

HWY_INLINE Ints ints(int32_t value) { return hn::Set(IntTag(), value); }
HWY_INLINE Ints bits_of(Lanes<float> x) { return hn::BitCast(IntTag(), x.raw); }
HWY_INLINE Lanes<float> from_bits(Ints bits) { return hn::BitCast(Tag<float>(), bits); }

HWY_INLINE Ints load_half_bits(const uint16_t* from) {
  return hn::PromoteTo(IntTag(), hn::LoadU(HalfTag(), from));
}

HWY_INLINE void store_half_bits(Ints bits, uint16_t* to) {
  hn::StoreU(hn::DemoteTo(HalfTag(), bits), HalfTag(), to);
}

/// Rounds to nearest even the bits above the lowest kBits, which are left as they fall.
template <int kBits>
HWY_INLINE Ints rounded_above(Ints bits) {
  const Ints odd = hn::And(hn::ShiftRight<kBits>(bits), ints(1));
  return hn::Add(hn::Add(bits, ints((1 << (kBits - 1)) - 1)), odd);
}

HWY_INLINE Ints half_sign(Lanes<float> x) {
  return hn::And(hn::ShiftRight<16>(bits_of(x)), ints(0x8000));
}

struct BFloat16 {
  HWY_INLINE static Lanes<float> load(const uint16_t* from) {
    return from_bits(hn::ShiftLeft<16>(load_half_bits(from)));
  }

  HWY_INLINE static void store(Lanes<float> first, Lanes<float> second, uint16_t* to) {
#if HWY_TARGET == HWY_SCALAR
    to[0] = static_cast<uint16_t>(hn::GetLane(rounded(first)) >> 16);
    to[1] = static_cast<uint16_t>(hn::GetLane(rounded(second)) >> 16);
#else
    const hn::Repartition<uint16_t, Tag<float>> halves;
    hn::StoreU(hn::ConcatOdd(halves, hn::BitCast(halves, rounded(second)),
                             hn::BitCast(halves, rounded(first))),
               halves, to);
#endif
  }

 private:
  /// In the upper 16 bits.
  HWY_INLINE static Ints rounded(Lanes<float> x) {
    return rounded_above<16>(
        bits_of(select(x == x, x, Lanes<float>(math::kNan))));  // NOLINT(misc-redundant-expression)
  }
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2

struct Float16 {
  using NativeTag = hn::Rebind<hwy::float16_t, Tag<float>>;

  HWY_INLINE static Lanes<float> load(const uint16_t* from) {
    return hn::PromoteTo(Tag<float>(), hn::BitCast(NativeTag(), hn::LoadU(HalfTag(), from)));
  }

  HWY_INLINE static void store(Lanes<float> first, Lanes<float> second, uint16_t* to) {
    store(first, to);
    store(second, to + kLanes<float>);
  }

  HWY_INLINE static void store(Lanes<float> x, uint16_t* to) {
    hn::StoreU(hn::BitCast(HalfTag(), hn::DemoteTo(NativeTag(), x.raw)), HalfTag(), to);
  }
};

#else

struct Float16 {
  static constexpr int32_t kRebias = (127 - 15) << 23;
  static constexpr double kSmallestNormal = 0x1p-14;

  HWY_INLINE static Lanes<float> load(const uint16_t* from) {
    const Ints half = load_half_bits(from);
    const Ints magnitude = hn::And(half, ints(0x7fff));
    Ints bits = hn::Add(hn::ShiftLeft<13>(magnitude), ints(kRebias));
    bits = hn::Add(bits, hn::IfThenElseZero(hn::Gt(magnitude, ints(0x7bff)), ints(kRebias)));
    const Lanes<float> subnormal =
        Lanes<float>(hn::ConvertTo(Tag<float>(), magnitude)) * Lanes<float>(0x1p-24);
    bits = hn::IfThenElse(hn::Lt(magnitude, ints(0x400)), bits_of(subnormal), bits);
    return from_bits(hn::Or(bits, hn::ShiftLeft<16>(hn::And(half, ints(0x8000)))));
  }

  HWY_INLINE static void store(Lanes<float> first, Lanes<float> second, uint16_t* to) {
    store(first, to);
    store(second, to + kLanes<float>);
  }

  HWY_INLINE static void store(Lanes<float> x, uint16_t* to) {
    const Ints magnitude = bits_of(abs(x));
    const Ints smallest_normal = bits_of(Lanes<float>(kSmallestNormal));
    const Ints capped = hn::Min(hn::Max(magnitude, smallest_normal), bits_of(Lanes<float>(65536)));
    // The ulp of 0.5 is that of a subnormal float16, so the addition does the rounding.
    const Lanes<float> half(0.5);
    const Ints subnormal = hn::Sub(bits_of(abs(x) + half), bits_of(half));
    Ints bits =
        hn::IfThenElse(hn::Lt(magnitude, smallest_normal), subnormal,
                       hn::ShiftRight<13>(rounded_above<13>(hn::Sub(capped, ints(kRebias)))));
    bits = hn::IfThenElse(hn::Gt(magnitude, ints(0x7f800000)), ints(0x7e00), bits);
    store_half_bits(hn::Or(bits, half_sign(x)), to);
  }
};

#endif

}  // namespace rlguard::cpu::RLGUARD_TARGET
