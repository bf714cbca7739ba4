// How rows are shared out among threads. It depends on shapes and strides alone, so results repeat.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/launch.h"

namespace rlguard::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kBlock = 256;
/// The values that a thread holds in registers at a time.
inline constexpr int kRun = 8;
/// Several waves on the largest devices, and few enough records for one block to merge.
inline constexpr int64_t kMaxBlocks = 1024;

RLGUARD_INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// A team of threads works on one chunk of one row.
struct Teams {
  int size;  ///< A power of two up to a warp, or a block.
  int64_t chunks;
  int64_t chunk_length;

  /// A row that `recurs` goes whole to one thread or one warp.
  static Teams of(const kernels::Launch& launch, bool may_split, bool recurs) {
    const kernels::Geometry& geometry = launch.geometry;
    const kernels::Strides& strides = launch.inputs[0].strides;
    const bool ragged = geometry.offsets != nullptr;
    const int64_t rows = std::max<int64_t>(geometry.rows, 1);
    const int64_t length = std::max<int64_t>(ragged ? geometry.length / rows : geometry.length, 1);
    // Where neighbouring rows are neighbours in memory, a thread for each is what coalesces.
    const bool rows_are_adjacent =
        strides.rows[0] == 1 && strides.step > 1 && geometry.row_sizes[0] >= kWarp / 4;
    const int size = ragged              ? std::max(size_for(length), kWarp)
                     : rows_are_adjacent ? 1
                                         : size_for(length);

    if (recurs) return {size > 2 ? kWarp : 1, 1, geometry.length};

    // A chunk gives each thread at least two runs.
    const int64_t sweep = int64_t{size} * kRun;
    const int64_t wanted =
        std::min({kMaxBlocks * kBlock / (rows * size), length / (2 * sweep), kMaxBlocks});
    if (ragged || !may_split || wanted < 2) return {size, 1, geometry.length};
    const int64_t chunk_length = divide_up(divide_up(length, wanted), sweep) * sweep;
    return {size, divide_up(length, chunk_length), chunk_length};
  }

  /// The team that takes `count` values in about one run each.
  static int size_for(int64_t count) {
    if (count >= int64_t{kBlock} * kRun) return kBlock;
    const auto threads = std::bit_ceil(static_cast<uint64_t>(divide_up(count, kRun)));
    return static_cast<int>(std::min<uint64_t>(threads, kWarp));
  }

  static int64_t blocks_for(int64_t teams, int size) {
    return std::clamp<int64_t>(divide_up(teams, kBlock / size), 1, kMaxBlocks);
  }
};

}  // namespace rlguard::cuda
