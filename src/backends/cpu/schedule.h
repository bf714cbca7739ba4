// How the data is cut up for threads. It depends on shapes and strides alone, never on the number
// of threads, so that results do not either.
#pragma once

#include <algorithm>
#include <bit>
#include <numeric>

#include "backends/cpu/target.h"

namespace rlguard::cpu {

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

/// Consecutive rows, a fixed stride apart.
struct Rows {
  int64_t first;
  int count;
  kernels::RowIndex index;  ///< Of the first.
};

/// Rows are taken in panels. If there are too few panels to share out, each is split in chunks.
class Schedule {
 public:
  /// Short rows cost more to merge than to scan. Where only `empty_rows` tells them apart, and
  /// every operand runs on from one to the next or holds one value for each, they are bundled into
  /// one. Gives their length if so, and otherwise 0.
  static int bundle(Launch& launch) {
    kernels::Geometry& geometry = launch.geometry;
    const int64_t length = geometry.length;
    if (!launch.by_position || geometry.offsets != nullptr || geometry.rows < 2 ||
        geometry.rows != geometry.row_sizes[0] || length == 0 || length > kLongRow ||
        std::lcm(length, kGrain) > kTileCapacity) {
      return 0;
    }
    const auto runs_on = [&](const kernels::Operand& x) {
      return x.strides.rows[0] == x.strides.step * length;
    };
    const auto is_readable = [&](const kernels::Operand& x) {
      return runs_on(x) || (x.strides.step == 0 && length > 1);
    };
    if (!std::ranges::all_of(launch.inputs, is_readable) || !is_readable(launch.mask) ||
        !std::ranges::all_of(launch.outputs, runs_on) || !runs_on(launch.valid) ||
        geometry.index.step != 1) {
      return 0;
    }
    geometry.length *= geometry.rows;
    geometry.rows = geometry.row_sizes[0] = 1;
    return static_cast<int>(length);
  }

  Schedule(const Launch& launch, int lanes, bool recurs, int bundled_length)
      : geometry_(launch.geometry), bundled_length_(bundled_length) {
    if (bundled_length > 0) tile_length_ -= kTileCapacity % std::lcm(bundled_length, kGrain);
    if (geometry_.rows == 0) return;
    const kernels::Strides& strides = launch.inputs[0].strides;
    const bool ragged = geometry_.offsets != nullptr;
    const int64_t length =
        std::max<int64_t>(ragged ? geometry_.length / geometry_.rows : geometry_.length, 1);
    const int64_t neighbours = geometry_.row_sizes[0];
    const bool rows_are_adjacent = strides.rows[0] == 1 && strides.step > 1;
    across_ = !ragged &&
              (length <= kShortRow ? neighbours > 1 : rows_are_adjacent && neighbours >= lanes);

    // A scan writes as it goes, which is faster in fewer and longer lines.
    if (across_) tile_length_ = recurs && length > kRunSteps ? kRunSteps / 2 : kRunSteps;

    const int64_t panel_size = std::clamp(length * geometry_.rows / kEnoughTasks, kTaskSize,
                                          recurs ? kTaskSize : kLargestPanel);
    // Rows that share their cache lines go to one thread, if they can be cut into chunks.
    const int64_t fewest = rows_are_adjacent && !recurs && !ragged ? neighbours : 1;
    const int64_t width =
        across_ ? width_across(length)
                : std::min<int64_t>(std::max(panel_size / length, fewest), kSlots / lanes);
    width_ = std::min({width, int64_t{kSlots}, neighbours});
    panels_per_line_ = divide_up(neighbours, width_);
    panels_ = panels_per_line_ * (geometry_.rows / neighbours);

    const int64_t wanted = std::min(kEnoughTasks / panels_, length * width_ / kTaskSize);
    if (!recurs && !ragged && wanted > 1) {
      chunk_length_ = round_up(divide_up(length, wanted), tile_length_);
      chunks_ = divide_up(length, chunk_length_);
    }
    parallel_ = length * geometry_.rows >= 2 * kTaskSize;
  }

  int bundled_length() const { return bundled_length_; }
  /// In positions of a row; it holds whole bundled rows.
  int tile_length() const { return tile_length_; }
  bool across() const { return across_; }
  bool parallel() const { return parallel_; }
  int64_t panels() const { return panels_; }
  int64_t chunks() const { return chunks_; }

  Rows panel(int64_t number) const {
    const int64_t start = number % panels_per_line_ * width_;
    const int64_t first = number / panels_per_line_ * geometry_.row_sizes[0] + start;
    return {first, static_cast<int>(std::min(width_, geometry_.row_sizes[0] - start)),
            geometry_.locate(first)};
  }

  /// The positions of a row of `length` that a chunk covers.
  kernels::Span chunk(int64_t number, int64_t length) const {
    if (chunks_ == 1) return {0, length};
    const int64_t begin = number * chunk_length_;
    return {begin, std::min(chunk_length_, length - begin)};
  }

 private:
  /// An odd number of cache lines, or the steps of a row would compete for a few cache sets.
  int64_t width_across(int64_t length) const {
    const int64_t steps = std::min<int64_t>(round_up(length, 4), tile_length_);
    const int64_t lines = std::min<int64_t>(kTileCapacity / steps, kSlots) / kMaxLanes;
    return (lines > 4 ? (lines - 1) | 1 : lines) * kMaxLanes;
  }

  static constexpr int kGrain = 2 * kMaxLanes;
  /// Beyond this length, merging costs little beside scanning.
  static constexpr int64_t kLongRow = 1024;
  /// Up to this length, merging a row's lanes would cost more than transposing it.
  static constexpr int64_t kShortRow = kRunSteps;
  /// Small enough that a second pass finds a panel in the cache.
  static constexpr int64_t kLargestPanel = 65536;
  static constexpr int64_t kTaskSize = 16384;
  static constexpr int64_t kEnoughTasks = 64;

  const kernels::Geometry& geometry_;
  int bundled_length_;
  int tile_length_ = kTileCapacity;
  bool across_ = false;
  bool parallel_ = false;
  int64_t width_ = 1;
  int64_t panels_per_line_ = 1;
  int64_t panels_ = 0;
  int64_t chunks_ = 1;
  int64_t chunk_length_ = 0;
};

}  // namespace rlguard::cpu
