// From the Magnitudes of a list of tensors to all that its scan or clip returns, in one kernel.
// ops/gradients.cpp does the same in ATen, for any devices and ranks.
#pragma once

#include "backends/common/health_record.h"
#include "rlguard/math/magnitudes.h"

namespace rlguard::kernels {

/// All pointers lead to the device.
struct Summary {
  const math::Magnitudes* records;
  int64_t count;
  int64_t elements;       ///< Of all tensors together.
  const int64_t* labels;  ///< One for each tensor.
  double largest;         ///< Of the norm's dtype.
  void* norm;             ///< A double if `largest` needs one, and otherwise a float.
  int64_t* health;

  /// For a scan: a column for each tensor, of its peak, runner-up and norm, and of its counts.
  double* sizes;
  int64_t* counts;
  bool guards;  ///< Sizes of 0 beside a bad value become NaN.

  /// For a clip: `max_norm`, and the root for math::rescaled.
  double limit;
  double* root;
  double bad_root;  ///< After a bad value.

  /// Writes the columns of tensor `k`. In what it gives, a fault's index is that of the tensor.
  RLGUARD_INLINE math::Magnitudes take(int64_t k) const {
    math::Magnitudes own = records[k];
    if (sizes != nullptr) {
      const bool lost = is_lost(own);
      math::for_fields(own, [&](int field, double x) {
        if (field < 2) sizes[field * count + k] = lost ? math::kNan : x;
        if (field > 2) counts[(field - 3) * count + k] = static_cast<int64_t>(x);
      });
      sizes[2 * count + k] = lost ? math::kNan : math::min(norm_of(own), largest);
    }
    own.first_fault_index = static_cast<double>(k);
    return own;
  }

  /// `all` is the merge of what `take` gave.
  RLGUARD_INLINE void finish(const math::Magnitudes& all) const {
    Tally tally = Tally::empty();
    math::repeat<3>([&](int k) { tally.count_faults(k + 1, static_cast<int64_t>(all.faults[k])); });
    const bool good = tally.words[kBad] == 0;
    const auto speaker = good ? 0 : static_cast<int64_t>(all.first_fault_index);
    if (!good) {
      tally.blame(static_cast<int64_t>(records[speaker].first_fault_index), 0,
                  static_cast<int>(all.first_fault));
    }
    const bool has_norm = root == nullptr ? !is_lost(all) : good;
    const double total = norm_of(all);
    tally.words[kKept] = elements;
    tally.words[kUsed] = elements - tally.words[kBad];
    tally.words[kSaturated] = has_norm && total > largest ? 1 : 0;
    math::repeat<kLabel>([&](int w) { health[w] = tally.words[w]; });
    math::repeat<kLabelWords>(
        [&](int w) { health[kLabel + w] = labels[speaker * kLabelWords + w]; });

    const double value = has_norm ? math::min(total, largest) : math::kNan;
    if (largest > math::kLargest<float>) {
      *static_cast<double*>(norm) = value;
    } else {
      *static_cast<float*>(norm) = static_cast<float>(value);
    }
    if (root == nullptr) return;
    const double shrunk =
        math::sqrt(limit / math::sqrt(all.energy)) / math::sqrt(math::abs(all.peak));
    *root = !good ? bad_root : total > limit ? math::min(shrunk, 1.0) : 1;
  }

 private:
  RLGUARD_INLINE bool is_lost(const math::Magnitudes& of) const {
    return guards && of.peak == 0 && of.faults[0] + of.faults[1] + of.faults[2] > 0;
  }

  RLGUARD_INLINE static double norm_of(const math::Magnitudes& of) {
    return math::abs(of.peak) * math::sqrt(of.energy);
  }
};

}  // namespace rlguard::kernels
