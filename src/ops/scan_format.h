#pragma once

#include <cstdint>

namespace rlguard::ops {

/// The rows of the `sizes` that `scan_tensors` gives. Its `counts` are those of ops::Magnitudes.
enum ScanSize : uint8_t { kPeakValue, kRunnerUp, kNorm, kScanSizes };

}  // namespace rlguard::ops
