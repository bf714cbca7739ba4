// Walks over rows a tile at a time: brings operands into the compute type, calls the formula's
// routine, writes its results back, and locates bad values.
#pragma once

#include <optional>

#include "backends/cpu/schedule.h"

namespace rlguard::cpu {

template <class T>
struct TileBuffers {
  /// The odd size keeps the buffers in different cache sets.
  static constexpr int kSize = kTileCapacity + 5 * kMaxLanes;

  alignas(64) T inputs[kernels::kMaxInputs][kSize];
  alignas(64) T temps[kernels::kMaxTemps][kSize];
  alignas(64) T carries[2][kernels::kMaxCarries][kSlotStride];
  alignas(64) T outputs[kernels::kMaxOutputs][kSize];
  alignas(64) T status[kSize];
  alignas(64) uint8_t keep[kSize];
  alignas(64) uint8_t used[kSize];
};

/// A launch, with what was chosen to run it.
template <class T>
struct Work {
  const Launch& launch;
  const Target& target;
  const Toolkit<T>& toolkit;
  const Routines<T>& formula;
  Schedule schedule;
  bool drops_in_tiles;  ///< "skip_row" on bundled rows; the launch then says "skip".
  kernels::Passes passes;
};

enum class Pass : uint8_t {
  kFirst,  ///< Scans, counts, and maps early.
  kLate,   ///< Maps every row.
  kRemap,  ///< Maps the rows that ask for it, and counts nothing.
};

/// The element of `operand` at `offset`, and those that follow it `step` apart.
inline Line line_at(const kernels::Operand& operand, int64_t offset, int64_t step) {
  return {static_cast<char*>(operand.data) + offset * kernels::size_of(operand.dtype),
          operand.dtype, step, nullptr};
}

/// The first element of each row.
inline Block block_of(const kernels::Operand& operand, const Rows& rows) {
  return {line_at(operand, rows.index.offset(operand.strides), operand.strides.rows[0]),
          rows.count};
}

template <class T>
class Sweeper {
 public:
  Sweeper(const Work<T>& work, TileBuffers<T>& buffers, kernels::Tally& tally)
      : work_(work), launch_(work.launch), buffers_(buffers), tally_(tally) {}

  void sweep(Pass pass, const Rows& rows, int64_t chunk, Columns records,
             const MapArgs<T>& map_args);

 private:
  /// The part of the data that a tile holds: `lines` lines of `count` elements.
  struct Window {
    kernels::RowIndex row;
    int64_t position;  ///< Along `Strides::step`.
    int lines;
    int count;
    int padded;  ///< `count` in whole vectors.
    /// If known: the mask keeps so many positions, and none after them.
    std::optional<int> solid = {};
  };

  /// Where the padding of a row begins, and whether all before that is known to be kept.
  struct Extent {
    int64_t end;
    bool is_solid = false;
  };

  /// The first `count` elements of an input's buffer are known to hold `value`.
  struct Filled {
    T value;
    int count;
  };

  void visit(Pass pass, const Window& window, Tile<T>& tile, Columns records,
             const MapArgs<T>& map_args);
  Window load(Pass pass, const Window& window, Tile<T>& tile, const MapArgs<T>& map_args);
  void store(const Window& window, const Window& kept, const Tile<T>& tile, const uint8_t* used);
  Extent extent_of(const kernels::RowIndex& row, int64_t begin, int64_t length) const;
  Window fit(const Window& window, Tile<T>& tile) const;
  const uint8_t* diagnose(Pass pass, const Window& window, const Window& kept, const Tile<T>& tile);
  void drop_flawed_rows(Pass pass, const Window& window, const Window& kept, Tile<T>& tile);
  Block block(const kernels::Operand& operand, const Window& window) const;
  uintptr_t upcoming(const Block& block, const T* buffer, int ahead) const;
  bool is_direct(const kernels::Operand& operand, const Window& window, DType dtype) const;
  const uint8_t* read_keep(const Window& window, Pass pass, int slot, const MapArgs<T>& map_args);
  void read_input(int k, const Window& window, Tile<T>& tile);
  void report_faults(const Window& window, const Tile<T>& tile, const int64_t* faults);

  /// In bundled rows: whether it holds one value for each.
  bool repeats(const kernels::Operand& operand) const {
    return work_.schedule.bundled_length() > 0 && operand.strides.step == 0 &&
           operand.strides.rows[0] != 0;
  }

  const Work<T>& work_;
  const Launch& launch_;
  TileBuffers<T>& buffers_;
  kernels::Tally& tally_;
  Filled filled_[kernels::kMaxInputs] = {};
  Tile<T> tile_{};
  /// The first of the rows that the first pass has left whole in the buffers, or -1.
  int64_t held_rows_ = -1;
  int64_t to_next_tile_ = 0;  ///< In positions, if rows lie end to end.
  int ahead_ = 0;             ///< How many values ahead this row's runs fetch.
  bool reuses_buffers_ = false;
};

}  // namespace rlguard::cpu
