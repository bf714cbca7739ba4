// What a mask or an episode flag may hold: 0, or a positive whole number such as a segment id.
#pragma once

#include "backends/common/backend.h"
#include "backends/common/tensor_list.h"

namespace rlguard::kernels {

template <class Stored>
RLGUARD_INLINE bool is_flag(Stored x) {
  if constexpr (std::is_integral_v<Stored>) {
    return !std::is_signed_v<Stored> || static_cast<std::make_signed_t<Stored>>(x) >= 0;
  } else if constexpr (std::is_floating_point_v<Stored>) {
    // From here on every value is whole, so the sum rounds a smaller one.
    constexpr auto kWhole = static_cast<Stored>(math::ExponentBits<Stored>::kOne);
    const Stored small = x < kWhole ? x : 0;
    return (x >= 0) & math::is_finite(x) & (small + kWhole - kWhole == small);
  } else {
    constexpr int kDigits = std::is_same_v<Stored, Float16Bits> ? 10 : 7;
    constexpr int kBias = 0x3fff >> kDigits;
    const auto bits = static_cast<uint16_t>(x);
    const int exponent = (bits >> kDigits) - kBias;  // A sign makes it too large.
    if (exponent < 0 || exponent > kBias) return !is_nonzero(x);
    return exponent >= kDigits || (bits & ((1 << (kDigits - exponent)) - 1)) == 0;
  }
}

/// Flags that no one has looked at. If any is bad, the back end counts it and masks out the batch.
struct UncheckedFlags {
  Flat values;
  int argument;  ///< One of a Culprit's.
};

/// For flags in host memory.
bool are_flags(const Flat& values, Services& services);

}  // namespace rlguard::kernels
