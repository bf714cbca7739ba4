#pragma once

namespace rlguard::ops {

/// In `reject_bounds`, the low bound of a rule that gives none. The Python package passes it too.
inline constexpr double kNoLowBound = -1;

}  // namespace rlguard::ops
