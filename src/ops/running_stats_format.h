#pragma once

#include <cstdint>

namespace rlguard::ops {

/// The "version" in a saved RunningStats. The Python class writes the same number.
inline constexpr int64_t kRunningStatsVersion = 1;

}  // namespace rlguard::ops
