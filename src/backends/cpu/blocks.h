// Moves a tile's lines between a tensor and a buffer.
#pragma once

#include "backends/cpu/convert.h"
#include "backends/cpu/transpose.h"

namespace rlguard::cpu::RLGUARD_TARGET {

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

  HWY_INLINE bool read_into(uint8_t* HWY_RESTRICT keep) {
    const bool good = read(all_, size_, keep);
    std::copy_n(keep, size_, values_);
    float lines[kSize];
    spread(lines);
    for (int i = 0, size = block_.lines * block_.pitch; i < size; ++i) keep[i] = lines[i] > 0;
    return good;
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
  constexpr int kLinesAhead = 32;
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

template <class T>
void read_block(const Block& block, T* buffer) {
  if constexpr (sizeof(T) <= sizeof(float)) {
    if (ShortRows::fill(block)) return ShortRows(block).read_into(buffer);
  }
  each_line(block,
            [&](const Line& line, int at) HWY_ATTR { read(line, block.count, buffer + at); });
}

inline bool read_mask(const Block& block, uint8_t* keep) {
  if (ShortRows::fill(block)) return ShortRows(block).read_into(keep);
  bool good = true;
  each_line(block, [&](const Line& line, int at)
                       HWY_ATTR { good = read(line, block.count, keep + at) && good; });
  return good;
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
