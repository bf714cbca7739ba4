// One call of a formula, as raw pointers and strides.
#pragma once

#include "backends/common/dtype.h"
#include "backends/common/fault_log.h"
#include "rlguard/math/guard.h"
#include "rlguard/math/kernel_table.h"

namespace rlguard::kernels {

inline constexpr int kMaxRowDims = 4;
inline constexpr int kMaxInputs = 8;
inline constexpr int kMaxTemps = 5;
inline constexpr int kMaxCarries = 34;
inline constexpr int kMaxOutputs = 3;
inline constexpr int kMaxRowInputs = 7;
inline constexpr int kMaxSavedPlanFields = 4;
inline constexpr int kMaxRowOutputs = 20;

/// In elements. A stride of 0 broadcasts.
struct Strides {
  int64_t rows[kMaxRowDims];  ///< Innermost first.
  int64_t step;               ///< Along a row.
};

/// An absent input reads as `fill`, and an absent output is not written.
struct Operand {
  void* data;
  Strides strides;
  double fill;
  DType dtype;

  RLGUARD_INLINE bool present() const { return dtype != DType::kAbsent; }
};

/// A row's index in each of the dimensions that number the rows.
struct RowIndex {
  int64_t at[kMaxRowDims];

  RLGUARD_INLINE int64_t offset(const Strides& strides) const {
    int64_t sum = 0;
    math::repeat<kMaxRowDims>([&](int d) { sum += at[d] * strides.rows[d]; });
    return sum;
  }
};

/// Offsets rise from 0 to the number of positions.
RLGUARD_INLINE bool is_good_offset(const int64_t* offsets, int64_t i, int64_t rows,
                                   int64_t positions) {
  const bool rises = i == 0 ? offsets[i] == 0 : offsets[i] >= offsets[i - 1];
  return rises && (i == rows ? offsets[i] == positions : offsets[i] <= positions);
}

/// Where a row's positions lie along `Strides::step`.
struct Span {
  int64_t begin;
  int64_t length;
};

struct Geometry {
  int64_t rows;
  int64_t length;  ///< Of each row; with `offsets`, of all rows together.
  int64_t row_sizes[kMaxRowDims];
  /// If set, row r holds the positions offsets[r] to offsets[r + 1] - 1, or those that `order`
  /// lists there. With an `order`, rows of no length are spare, and not counted as empty.
  const int64_t* offsets;
  const int64_t* order;
  Strides index;  ///< Of the row-major index by which culprits are named.
  /// No one has looked at the offsets. If any is bad, the back end counts it and masks out the
  /// batch.
  bool unchecked_offsets;

  RLGUARD_INLINE RowIndex locate(int64_t row) const {
    RowIndex index_of_row{};
    math::repeat<kMaxRowDims>([&](int d) {
      const bool last = row < row_sizes[d];
      index_of_row.at[d] = last ? row : row % row_sizes[d];
      row = last ? 0 : row / row_sizes[d];
    });
    return index_of_row;
  }

  RLGUARD_INLINE Span span(int64_t row) const {
    if (offsets == nullptr) return {0, length};
    return {offsets[row], offsets[row + 1] - offsets[row]};
  }

  RLGUARD_INLINE bool is_spare(int64_t row) const {
    return order != nullptr && span(row).length == 0;
  }

  /// The number of steps from a row's origin to position `span.begin + i`.
  RLGUARD_INLINE int64_t steps_to(int64_t position) const {
    return order == nullptr ? position : order[position];
  }
};

struct UncheckedFlags;

struct Launch {
  const KernelTable* formula;
  bool float64;
  bool pooled;       ///< All rows are reduced together; row operands are then single values.
  bool in_place;     ///< An output is an input, so nothing may be mapped twice.
  bool by_position;  ///< The results do not depend on where rows end.
  bool revisits;     ///< The inputs were last read by a pass from the first row to the last.
  /// On the host: if the mask holds what is no flag, the culprit is kWrongMask. The mask is
  /// contiguous, of the data's shape, and has 32 or 64 bits.
  bool checks_mask;
  math::Policy policy;
  /// If not 0, so many ranks merge their records of the pool, or else of each row, before these are
  /// finished. The health of a pool still counts this rank's positions alone.
  int ranks;
  Geometry geometry;

  Operand mask;
  Operand inputs[kMaxInputs];
  Operand outputs[kMaxOutputs];
  Operand valid;
  Operand row_inputs[kMaxRowInputs];
  Operand row_outputs[kMaxRowOutputs];
  Operand saved_plans[kMaxSavedPlanFields];  ///< For each row, though rows are pooled.
  Operand row_kept;                          ///< Receives each row's count of kept positions.
  Operand row_used;                          ///< And of used ones.
  Operand pool_used;                         ///< Receives their sum.

  double stand_in;  ///< math::kStandIn if the formula's kBehaviorInput may hold it, or NaN.

  /// These three are for a back end that is not on the host. The flags are described in host
  /// memory.
  const UncheckedFlags* unchecked;
  int unchecked_count;
  FaultLogEntry fault_log;

  int64_t* health;  ///< kHealthWords, or null.
  int64_t label[kLabelWords];
  const void* params;  ///< The formula's Params, in host memory.

  bool joins_rows() const { return ranks > 0 && !pooled; }
  bool writes() const {
    return outputs[0].present() || outputs[1].present() || outputs[2].present() || valid.present();
  }
};

RLGUARD_INLINE void report_bad_value(const math::BadValue<double>& bad, const Geometry& geometry,
                                     const RowIndex& row, Tally& tally) {
  const auto fault = static_cast<int>(bad.kind);
  if (fault == math::kNoFault) return;
  const auto position = static_cast<int64_t>(bad.place.block) * math::Place<double>::kBlock +
                        static_cast<int64_t>(bad.place.offset);
  tally.count_faults(fault, 1);
  tally.blame(row.offset(geometry.index) + position * geometry.index.step,
              static_cast<int>(bad.argument), fault);
}

RLGUARD_INLINE void write_health(const Launch& launch, const Tally& tally) {
  math::repeat<kLabel>([&](int w) { launch.health[w] = tally.words[w]; });
  for (int w = 0; w < kLabelWords; ++w) launch.health[kLabel + w] = launch.label[w];
}

/// Which passes a launch makes over its data.
struct Passes {
  bool single_pass;   ///< Outputs are written in the first pass.
  bool maps_late;     ///< Every row is visited again once it is finished.
  bool maps_on_pool;  ///< And that waits until the pool is.
  bool remaps;        ///< Some rows may be visited again.
  bool settles;       ///< Rows must be merged and judged: false for a bare map.

  template <class F>
  static Passes of(const Launch& launch) {
    const bool writes = launch.writes();
    const bool drops = launch.policy == math::Policy::kSkipRow;
    const bool early = writes && math::kSinglePass<F> && (!launch.in_place || math::IsMap<F>);
    const bool late = writes && !early;
    return {early, late, late && launch.pooled && !math::kPlansRows<F>,
            early && (drops || math::IsSpeculative<F>),
            !math::IsMap<F> || drops || !early || launch.health != nullptr};
  }
};

}  // namespace rlguard::kernels
