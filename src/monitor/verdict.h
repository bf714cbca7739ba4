// A verdict as one int64 tensor, which can be chosen on a device and sent between ranks.
#pragma once

#include "backends/common/health_record.h"
#include "rlguard/sentinel.h"

namespace rlguard::monitor {

/// In rising order of gravity. kNonfinite is a fault too.
enum Level : uint8_t { kFine, kWarning, kOverflow, kFault, kNonfinite };

enum Test : uint8_t {
  kFiniteTest,
  kGapTest,
  kCrestTest,
  kPeakTest,
  kAverageTest,
  kNormTest,
  kJumpTest,
  kScaleTest,  ///< Of the loss scale itself.
};

/// What a run of faults leads to.
enum Sequel : uint8_t { kNothing, kNewBaseline, kStop };

enum VerdictWord : uint8_t {
  kLevel,
  kStep,
  kRank,
  kRanks,
  kTest,
  kIndex,
  kSequel,
  kValue,  ///< This and the next two hold the bits of floating values.
  kLow,
  kHigh,
  kVerdictLabel,
};

inline constexpr int kVerdictWords = kVerdictLabel + kernels::kLabelWords;

/// The bits of float64 values. On a device without them, float32 bits stand where subnormals would.
at::Tensor words_of(const at::Tensor& values);

Verdict verdict_of(const at::Tensor& record, Health health);

/// With `in_full`, a plain "ok" also gives the value that came nearest to an alarm.
std::string describe_verdict(const at::Tensor& record, bool in_full = false);

}  // namespace rlguard::monitor
