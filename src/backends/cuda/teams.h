// How threads share rows. It depends on shapes, strides and alignment alone, so results repeat.
#pragma once

#include <algorithm>
#include <bit>

#include "backends/common/launch.h"

namespace rlguard::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kBlock = 256;
inline constexpr int kWarps = kBlock / kWarp;
/// The values that a thread of the general kernel holds in registers at a time.
inline constexpr int kRun = 8;
/// Several waves on the largest devices, and few enough records for one block to merge.
inline constexpr int64_t kMaxBlocks = 1024;
/// About as many as an H100 has.
inline constexpr int64_t kMultiprocessors = 132;

RLGUARD_INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// A team of threads works on one chunk of one row.
struct Teams {
  int size;  ///< A power of two; in the general kernel, up to a warp or else a block.
  int64_t chunks;
  int64_t sweep;  ///< The positions that a team takes at a time.

  RLGUARD_INLINE int64_t chunk_length(int64_t row_length) const {
    return chunks == 1 ? row_length : divide_up(row_length, chunks * sweep) * sweep;
  }

  static int64_t mean_length(const kernels::Geometry& geometry) {
    const int64_t rows = geometry.offsets != nullptr ? std::max<int64_t>(geometry.rows, 1) : 1;
    return std::max<int64_t>(geometry.length / rows, 1);
  }

  /// For the general kernel. A row that `recurs` goes whole to a thread, a warp or a block.
  static Teams of(const kernels::Launch& launch, bool may_split, bool recurs) {
    const kernels::Geometry& geometry = launch.geometry;
    const kernels::Strides& strides = launch.inputs[0].strides;
    const int64_t rows = std::max<int64_t>(geometry.rows, 1);
    const int64_t length = mean_length(geometry);
    // Where neighbouring rows are neighbours in memory, a thread for each is what coalesces. But a
    // row that recurs cannot be split, so that takes enough rows to fill the device.
    const bool rows_are_adjacent = strides.rows[0] == 1 && strides.step > 1 &&
                                   geometry.row_sizes[0] >= (recurs ? 8 * kMaxBlocks : kWarp / 4);
    const int size = geometry.offsets != nullptr ? std::max(size_for(length), kWarp)
                     : rows_are_adjacent         ? 1
                                                 : size_for(length);
    if (recurs) {
      const bool few_long_rows = size > 2 && length >= 2 * int64_t{kBlock} && rows < kMaxBlocks;
      return {few_long_rows ? kBlock : size > 2 ? kWarp : 1, 1, 1};
    }
    // A chunk gives each thread at least two runs.
    const int64_t sweep = int64_t{size} * kRun;
    const int64_t wanted =
        std::min({kMaxBlocks * kBlock / (rows * size), length / (2 * sweep), kMaxBlocks});
    return split(size, sweep, length, may_split ? wanted : 1);
  }

  /// For the dense kernel, whose threads hold `run` values at a time. Small teams and long chunks
  /// spend the least on each row; they give way only to fill the device several times over.
  static Teams dense(const kernels::Launch& launch, bool may_split, int run) {
    const int64_t rows = launch.geometry.rows, length = mean_length(launch.geometry);
    const int64_t warp_runs = divide_up(length, int64_t{kWarp} * run);
    const int64_t blocks = launch.pooled ? kMaxBlocks : 4 * kMaxBlocks;
    // Short chunks are worth their cost only while the device is far from full.
    const int64_t least_runs = std::clamp<int64_t>(rows * warp_runs / (2 * kMaxBlocks), 1, 8);
    const int64_t warps =
        std::max<int64_t>(std::min(blocks * kWarps / rows, warp_runs / least_runs), 1);
    const int size =
        kWarp * static_cast<int>(std::bit_floor<uint64_t>(std::min<int64_t>(warps, kWarps)));
    return split(size, int64_t{size} * run, length, may_split ? warps / kWarps : 1);
  }

  /// The team that takes `count` values in about one run each.
  static int size_for(int64_t count) {
    if (count >= int64_t{kBlock} * kRun) return kBlock;
    const auto threads = std::bit_ceil(static_cast<uint64_t>(divide_up(count, kRun)));
    return static_cast<int>(std::min<uint64_t>(threads, kWarp));
  }

  static int64_t blocks_for(int64_t teams, int size, int64_t most = kMaxBlocks) {
    return std::clamp<int64_t>(divide_up(teams, kBlock / size), 1, most);
  }

 private:
  /// Into `wanted` chunks at most, none of them empty.
  static Teams split(int size, int64_t sweep, int64_t length, int64_t wanted) {
    const Teams teams{size, std::max<int64_t>(wanted, 1), sweep};
    return {size, divide_up(length, teams.chunk_length(length)), sweep};
  }
};

/// A thread's place in the data.
struct Slice {
  int64_t number;  ///< Of the row.
  kernels::RowIndex row;
  int64_t row_begin, row_length;  ///< Along `Strides::step`.
  int64_t begin, end;             ///< Of its team's chunk, in the row.
  int member, team_size;
  bool leads;  ///< It reports for the team.
  bool blank;  ///< The call is wrong, so nothing is kept.
};

}  // namespace rlguard::cuda
