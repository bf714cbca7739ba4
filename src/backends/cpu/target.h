// What the CPU driver needs from an instruction set. The driver is compiled once and only
// schedules; everything that touches many values is behind these pointers.
#pragma once

#include <cstring>

#include "backends/common/launch.h"

namespace rlguard::math {
struct SampleParams;
template <class V>
struct Draw;
}  // namespace rlguard::math

namespace rlguard::cpu {

using kernels::DType;
using kernels::Launch;

/// The most values that a lane adds up, in pairs, before a merge in float64: in float32 the error
/// is then at most 33 * 2^-24 < 2e-6 of their magnitudes.
inline constexpr int kRunSteps = 64;
inline constexpr int kTileCapacity = 4096;

/// How far ahead a mask is fetched: its tile is searched before any run begins.
inline constexpr int kMaskAhead = 2 * kTileCapacity;
inline constexpr int kCacheLine = 64;
inline constexpr int kMaxLanes = 16;
/// The rows, or lanes of rows, that are worked on together.
inline constexpr int kSlots = 256;
/// Room for vectors that overhang; it also keeps columns in different cache sets.
inline constexpr int kSlotStride = kSlots + kMaxLanes;
inline constexpr int kMaxRecordFields = 60;
inline constexpr int kMaxPlanFields = 12;

/// Evenly spaced elements of a tensor, or those that `order` picks.
struct Line {
  void* data;
  DType dtype;
  int64_t step;
  const int64_t* order;
  int repeat = 1;  ///< How many times each is read.
};

/// `lines` lines of `count` elements, `gap` apart in the tensor and `pitch` apart in a buffer.
struct Block {
  Line first;
  int count;
  int lines = 1;
  int64_t gap = 0;
  int pitch = 0;
  bool falls = false;  ///< The next block lies before this one.

  /// Whether it is short rows that lie end to end.
  bool holds_whole_rows() const { return lines > 1 && gap == 1 && first.step == lines; }
};

/// An integer, since pointer arithmetic may not leave the tensor.
inline uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

inline constexpr int kFirstLevel = 3, kSecondLevel = 2;

template <int kLocality = kFirstLevel>
inline __attribute__((always_inline)) void fetch(uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLocality);
  // GCC otherwise drops a call of any lambda that does nothing but prefetch.
  asm volatile("");
}

/// Into the second-level cache, which can wait for more lines at once.
inline __attribute__((always_inline)) void fetch_far(uintptr_t address) {
  fetch<kSecondLevel>(address);
}

/// The index of the first byte that is 0, or `count`.
inline int first_hole(const uint8_t* keep, int count) {
  const void* hole = std::memchr(keep, 0, count);
  return hole == nullptr ? count : static_cast<int>(static_cast<const uint8_t*>(hole) - keep);
}

/// Records stored field by field, so that a vector holds one field of several records.
struct Columns {
  double* data;
  int64_t stride;

  double* operator[](int field) const { return data + field * stride; }
};

/// What `map` needs for each slot.
template <class T>
struct MapArgs {
  T plan[kMaxPlanFields][kSlotStride];
  T poison[kSlotStride];
  T dropped[kSlotStride];
  T remap[kSlotStride];
};

/// A column of slots for each of N fields.
template <int N>
struct Table {
  double values[N * kSlotStride];

  operator Columns() { return {values, kSlotStride}; }
  double* operator[](int field) { return Columns(*this)[field]; }
};

/// The per-row values of the rows in hand.
template <class T>
struct Panel {
  Table<kMaxRecordFields> records;
  Table<kernels::kMaxRowInputs> inputs;
  Table<kernels::kMaxRowOutputs> outputs;
  Table<4> faults;  ///< The fields of a math::BadValue.
  double kept[kSlotStride];
  double used[kSlotStride];
  MapArgs<T> map_args;
};

/// The sums over the rows that were settled.
struct Settled {
  math::Counts<double> counts;
  double live_rows;
  bool faulty;
  bool remaps;
};

/// A cache-sized piece of the data, in the compute type.
///
/// Along a row, lanes hold consecutive positions of the row in `slot`, and keep a record each.
/// Across rows, each lane holds one row, and its positions are `pitch` apart.
template <class T>
struct Tile {
  const T* input(int k, int i) const { return inputs[k] + (i & index_masks[k]); }

  const T* inputs[kernels::kMaxInputs];
  /// All ones, unless the input is constant: then all runs share one run's worth of it.
  int index_masks[kernels::kMaxInputs];
  T* temps[kernels::kMaxTemps];
  /// What a scan's last run handed on, and room for what the next will.
  T (*carries)[kSlotStride], (*new_carries)[kSlotStride];
  T* outputs[kernels::kMaxOutputs];  ///< Null for one of several that is not wanted.
  T stand_in;
  const uint8_t* keep;
  int first_hole;  ///< In `keep`.
  /// Where the memory of each input and output goes on, to be fetched while a run computes.
  uintptr_t sources[kernels::kMaxInputs], sinks[kernels::kMaxOutputs];
  int source_size, sink_size;  ///< The most bytes that a value takes there.
  /// The same for a mask of `mask_size` bytes a position that has to be converted; else that is 0.
  uintptr_t mask_source;
  int mask_size;
  /// From position `turn` on, that would be padding, so `leap` positions are passed over.
  int64_t turn, leap;
  bool streams[kernels::kMaxOutputs];  ///< The output is too large to be worth caching.
  T* status;                           ///< Scratch.

  bool across;
  int slot;
  int strips;           ///< Vectors side by side; 1 along a row.
  int steps;            ///< Even, since a run takes two at a time.
  bool odd;             ///< Across rows: the last step is only there to make them even.
  int untrimmed_steps;  ///< With the padding at the end of a row.
  int pitch;
  int64_t first_position;

  bool begun;    ///< This pass has made a run in these rows.
  bool records;  ///< Scan and count into the panel's records.
  bool maps;

  bool flawed;       ///< Result: a kept position is bad.
  bool saw_bad;      ///< The last run had one, so the next looks before it takes the fast path.
  double saturated;  ///< Result, unless `records`.
};

/// One formula in one compute type.
template <class T>
struct Routines {
  int lanes;
  int inputs, outputs, row_inputs, row_outputs, row_fields, pool_fields, plan_fields;
  bool recurs;
  int run_steps;
  int ahead;  ///< How many values ahead a run fetches; 0 if it fetches the next tile.
  math::Domain domains[kernels::kMaxInputs];
  int behavior_input;
  kernels::Passes (*passes)(const Launch&);

  void (*prepare)(const Launch&, Panel<T>&, int rows);
  void (*visit)(const Launch&, Tile<T>&, Columns records, const MapArgs<T>&);
  /// Merges records 2i and 2i + 1 into record i, for i < pairs.
  void (*halve_rows)(Columns, int64_t pairs);
  void (*halve_pool)(Columns, int64_t pairs);
  /// Applies the policy to whole rows. If rows are pooled, turns their records into pool records.
  Settled (*admit)(const Launch&, Panel<T>&, int rows);
  /// Finishes admitted rows, or the pool as one row.
  Settled (*finish)(const Launch&, Panel<T>&, int rows);
};

/// Tokens that may be drawn. Both arrays have room for two more vectors.
template <class T>
struct Candidates {
  T* logits;
  T* weights;
  int count;
};

struct Drawn {
  int token;
  double total;  ///< The weight of all that the filters kept.
  double floor;
};

/// Short rows to draw from, with a column for each.
template <class T>
struct ShortDraws {
  static constexpr int kRows = 4 * kMaxLanes, kTokens = 32;

  T logits[kTokens][kRows];
  T plan[6][kRows];  ///< The fields of a math::Draw.
  double randoms[kRows];
  T weights[kTokens][kRows];                        ///< Scratch.
  T drawn[kRows], log_probs[kRows], floors[kRows];  ///< Results.
  int rows, tokens;
};

template <class T>
struct Toolkit {
  int lanes;
  void (*read)(const Block&, T* values);
  void (*write)(const Block&, const T* values);
  /// Streams zeros to whole, aligned vectors.
  void (*clear)(T* values, int count);
  /// For a flawed tile: fills in `used`, and adds to the count of each fault.
  void (*diagnose)(const Tile<T>&, const Routines<T>&, uint8_t* used, int64_t* faults);
  /// `row` has room for a copy of `logits`, unless they are there already.
  Drawn (*draw)(const math::SampleParams&, const math::Draw<T>&, double uniform, const T* logits,
                const Candidates<T>& row, const Candidates<T>& scratch);
  void (*draw_short)(const math::SampleParams&, ShortDraws<T>&);
  kernels::InstructionSet set;
};

struct Target {
  Toolkit<float> float32;
  Toolkit<double> float64;
  /// False if the mask has 32 or 64 bits, and a value that is no flag.
  bool (*read_mask)(const Block&, uint8_t* keep);
  void (*write_mask)(const Block&, const uint8_t* used);
};

}  // namespace rlguard::cpu
