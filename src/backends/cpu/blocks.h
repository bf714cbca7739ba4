// Moves a tile's lines between a tensor and a buffer.
#pragma once

#include "backends/cpu/convert.h"

namespace rlguard::cpu::RLGUARD_TARGET {

/// to[c * to_pitch + r] = from[r * from_pitch + c], in squares of four, of which the last overlap
/// their neighbours. With fewer than four rows or columns they overhang, and the right values are
/// written later.
HWY_INLINE void transpose(const float* from, int64_t from_pitch, int rows, int columns, float* to,
                          int64_t to_pitch) {
  const int last_row = std::max(rows - 4, 0), last_column = std::max(columns - 4, 0);
  for (int first_row = 0; first_row < rows; first_row += 4) {
    for (int first_column = 0; first_column < columns; first_column += 4) {
      const int r = std::min(first_row, last_row), c = std::min(first_column, last_column);
      const float* in = from + r * from_pitch + c;
      float* out = to + c * to_pitch + r;
#if HWY_TARGET == HWY_SCALAR
      for (int i = 0; i < 16; ++i) out[i / 4 * to_pitch + i % 4] = in[i % 4 * from_pitch + i / 4];
#else
      const hn::Full128<float> four;
      const auto row = [&](int i) HWY_ATTR { return hn::LoadU(four, in + i * from_pitch); };
      const auto left_01 = hn::InterleaveLower(four, row(0), row(1));
      const auto left_23 = hn::InterleaveLower(four, row(2), row(3));
      const auto right_01 = hn::InterleaveUpper(four, row(0), row(1));
      const auto right_23 = hn::InterleaveUpper(four, row(2), row(3));
      hn::StoreU(hn::ConcatLowerLower(four, left_23, left_01), four, out);
      hn::StoreU(hn::ConcatUpperUpper(four, left_23, left_01), four, out + to_pitch);
      hn::StoreU(hn::ConcatLowerLower(four, right_23, right_01), four, out + 2 * to_pitch);
      hn::StoreU(hn::ConcatUpperUpper(four, right_23, right_01), four, out + 3 * to_pitch);
#endif
    }
  }
}

/// Whole short rows that lie end to end. They are converted in that order, and transposed as
/// floats.
class ShortRows {
 public:
  HWY_INLINE static bool fill(const Block& block) {
    return block.holds_whole_rows() && block.pitch % 4 == 0;
  }

  HWY_INLINE explicit ShortRows(const Block& block)
      : block_(block),
        all_{block.first.data, block.first.dtype, 1, nullptr},
        size_(block.lines * block.count) {}

  HWY_INLINE void read_into(float* buffer) {
    if (is_direct()) {
      return transpose(static_cast<const float*>(all_.data), block_.lines, block_.count,
                       block_.lines, buffer, block_.pitch);
    }
    read(all_, size_, values_);
    spread(buffer);
  }

  HWY_INLINE void write_from(const float* buffer) {
    if (is_direct()) {
      return transpose(buffer, block_.pitch, block_.lines, block_.count,
                       static_cast<float*>(all_.data), block_.lines);
    }
    collect(buffer);
    write(all_, size_, values_);
  }

  HWY_INLINE void read_into(uint8_t* HWY_RESTRICT keep) {
    read(all_, size_, keep);
    std::copy_n(keep, size_, values_);
    float lines[kSize];
    spread(lines);
    for (int i = 0, size = block_.lines * block_.pitch; i < size; ++i) keep[i] = lines[i] > 0;
  }

  HWY_INLINE void write_from(const uint8_t* used) {
    float lines[kSize];
    std::copy_n(used, ((block_.lines + 3) & -4) * block_.pitch, lines);
    write_from(lines);
  }

 private:
  static constexpr int kSize = kTileCapacity + 4;

  /// No square then overhangs the tensor.
  HWY_INLINE bool is_direct() const {
    return all_.dtype == DType::kFloat32 && std::min(block_.lines, block_.count) >= 4;
  }

  HWY_INLINE void spread(float* lines) {
    std::fill(values_ + size_, values_ + int64_t{block_.lines} * block_.pitch + 4, 0.0F);
    transpose(values_, block_.lines, block_.pitch, block_.lines, lines, block_.pitch);
  }

  HWY_INLINE void collect(const float* lines) {
    transpose(lines, block_.pitch, block_.lines, (block_.count + 3) & -4, values_, block_.lines);
  }

  const Block& block_;
  Line all_;
  int size_;
  float values_[kSize];
};

/// Calls `move(line, offset in the buffer)` for each line.
template <class Move>
HWY_INLINE void each_line(const Block& block, Move move) {
  if (block.lines == 1) return move(block.first, 0);
  const int64_t size = kernels::size_of(block.first.dtype);
  // Lines that lie far apart would each wait for memory.
  constexpr int kLinesAhead = 12;
  const int64_t fetched = block.first.step == 1 ? block.count * size : 0;
  Line line = block.first;
  const int64_t ahead = (block.falls ? -kLinesAhead : kLinesAhead) * block.gap * size;
  for (int done = 0; done < block.lines; ++done) {
    const int number = block.falls ? block.lines - 1 - done : done;
    line.data = static_cast<char*>(block.first.data) + number * block.gap * size;
    // They may all share one set of the first-level cache.
    for (int64_t byte = 0; byte < fetched; byte += kCacheLine)
      fetch_far(address_of(line.data) + ahead + byte);
    move(line, number * block.pitch);
  }
}

template <class T>
void clear(T* values, int count) {
  for (int i = 0; i < count; i += kLanes<T>) Lanes<T>(0).stream(values + i);
}

/// To a buffer of the compute type, or of mask bytes.
template <class T>
void read_block(const Block& block, T* buffer) {
  if constexpr (sizeof(T) <= sizeof(float)) {
    if (ShortRows::fill(block)) return ShortRows(block).read_into(buffer);
  }
  each_line(block,
            [&](const Line& line, int at) HWY_ATTR { read(line, block.count, buffer + at); });
}

template <class T>
void write_block(const Block& block, const T* buffer) {
  if constexpr (sizeof(T) <= sizeof(float)) {
    if (ShortRows::fill(block)) return ShortRows(block).write_from(buffer);
  }
  each_line(block,
            [&](const Line& line, int at) HWY_ATTR { write(line, block.count, buffer + at); });
}

}  // namespace rlguard::cpu::RLGUARD_TARGET
