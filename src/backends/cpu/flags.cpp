#include "backends/common/flags.h"

#include <algorithm>
#include <atomic>
#include <cstring>

namespace rlguard::kernels {
namespace {

/// Nearly every mask is, and integer comparisons vectorise with no more than SSE2.
template <class Stored>
bool are_zeros_and_ones(const Stored* values, int64_t count) {
  using Bits = std::conditional_t<sizeof(Stored) == 4, uint32_t, uint16_t>;
  constexpr Bits kOne = sizeof(Stored) == 4                   ? 0x3f800000
                        : std::is_same_v<Stored, Float16Bits> ? 0x3c00
                                                              : 0x3f80;
  Bits others = 0;
  for (int64_t i = 0; i < count; ++i) {
    Bits bits;
    std::memcpy(&bits, values + i, sizeof bits);
    others |= bits == kOne ? 0 : bits;
  }
  return others == 0;
}

/// Without a branch, so that the compiler vectorises it.
template <class Stored>
bool are_all_flags(const Stored* values, int64_t count) {
  if constexpr (std::is_integral_v<Stored>) {
    Stored bits = 0;  // Negative if any is.
    for (int64_t i = 0; i < count; ++i) bits |= values[i];
    return is_flag(bits);
  } else {
    if constexpr (sizeof(Stored) <= 4) {
      if (are_zeros_and_ones(values, count)) return true;
    }
    int all = 1;
    for (int64_t i = 0; i < count; ++i) all &= is_flag(values[i]) ? 1 : 0;
    return all != 0;
  }
}

}  // namespace

bool are_flags(const Flat& values, Services& services) {
  constexpr int64_t kPart = 1 << 16;
  std::atomic<bool> good = true;
  const auto check = [&](int64_t first, int64_t last) {
    const int64_t begin = first * kPart, end = std::min(last * kPart, values.count);
    visit_dtype(values.dtype, [&]<class Stored>(Stored) {
      if (!are_all_flags(static_cast<const Stored*>(values.data) + begin, end - begin))
        good = false;
    });
  };
  const int64_t parts = (values.count + kPart - 1) / kPart;
  parts > 1 ? services.parallel_for(parts, check) : check(0, parts);
  return good;
}

}  // namespace rlguard::kernels
