// The layout of a health tensor, and the counts that kernels gather for it.
#pragma once

#include "rlguard/math/guard.h"

namespace rlguard::kernels {

/// The words of a health tensor. The Python package reads the counts by these numbers.
enum HealthWord : uint8_t {
  kKept,
  kUsed,
  kBad,
  kNanCount,
  kPosInfCount,
  kNegInfCount,
  kOutOfDomainCount,
  kClamped,
  kSaturated,
  kEmptyRows,
  kCulprit,  ///< A Culprit's key.
  kLabel,    ///< And the rest: a Label.
};

/// A bad value. Keys order by index and then by argument, so the first is the minimum.
struct Culprit {
  static constexpr int64_t kNone = INT64_MAX;
  static constexpr int64_t kWrongMask = -1;  ///< See Launch::checks_mask.
  static constexpr int64_t kPerArgument = 8;
  static constexpr int64_t kPerIndex = 16 * kPerArgument;
  /// The arguments of a wrong call, which masks out the batch; those below them are in the Label.
  static constexpr int kOffsets = 8, kMask = 9, kDone = 10, kTerminated = 11, kTimeLimit = 12;
  static constexpr int kArguments = 13;

  RLGUARD_INLINE static int64_t argument_of(int64_t key) { return key % kPerIndex / kPerArgument; }

  /// `index` counts through the data in row-major order.
  RLGUARD_INLINE static int64_t key(int64_t index, int64_t argument, int64_t fault) {
    return index * kPerIndex + argument * kPerArgument + fault;
  }
};

/// All that is needed to print a culprit. It travels inside the health tensor, so that healths can
/// be added, compiled and sent between ranks as plain tensors.
struct Label {
  static constexpr int kMaxRank = 8;
  static constexpr int kMaxArguments = 8;

  /// What the health counts.
  enum Unit : uint8_t { kPositions, kRows, kElements };

  char names[128];  ///< The operation, then each argument, with spaces between.
  int64_t sizes[kMaxRank];
  uint8_t argument_ranks[kMaxArguments];  ///< Above kMaxRank, indices are printed flat.
  uint8_t broadcast_dims[kMaxArguments];  ///< A bit for each dimension of size 1.
  uint8_t inserted_dims[kMaxArguments];   ///< And for each that is not printed.
  uint8_t rank;
  uint8_t policy;
  Unit unit;
  uint8_t unused;
  uint32_t origin;  ///< One more than the rank that it came from, or 0 if it was never merged.
};

inline constexpr int kLabelWords = sizeof(Label) / sizeof(int64_t);
inline constexpr int kHealthWords = kLabel + kLabelWords;

/// The counts and the culprit of part of the data. Merging them is exact in any order.
struct Tally {
  int64_t words[kLabel];

  RLGUARD_INLINE static Tally empty() {
    Tally tally{};
    tally.words[kCulprit] = Culprit::kNone;
    return tally;
  }

  RLGUARD_INLINE static int64_t merge_word(int word, int64_t a, int64_t b) {
    if (word == kCulprit) return a < b ? a : b;
    return a + b;
  }

  RLGUARD_INLINE void merge(const Tally& other) {
    math::repeat<kLabel>([&](int w) { words[w] = merge_word(w, words[w], other.words[w]); });
  }

  RLGUARD_INLINE void add(const math::Counts<double>& counts, int64_t times = 1) {
    words[kKept] += times * static_cast<int64_t>(counts.kept);
    words[kUsed] += times * static_cast<int64_t>(counts.used);
    words[kClamped] += times * static_cast<int64_t>(counts.clamped);
    words[kSaturated] += times * static_cast<int64_t>(counts.saturated);
  }

  RLGUARD_INLINE void count_faults(int fault, int64_t count) {
    words[kBad] += count;
    math::repeat<math::kFaultKinds>(
        [&](int k) { words[kNanCount + k] += fault == k + 1 ? count : 0; });
  }

  RLGUARD_INLINE void blame(int64_t index, int argument, int fault) {
    words[kCulprit] = merge_word(kCulprit, words[kCulprit], Culprit::key(index, argument, fault));
  }
};

}  // namespace rlguard::kernels
