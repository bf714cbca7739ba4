// Transposes floats in squares of four, as many at once as a vector holds.
#pragma once

#include "backends/cpu/lanes.h"

namespace rlguard::cpu::RLGUARD_TARGET {

#if HWY_TARGET == HWY_SCALAR

template <int kRows, int kColumns>
HWY_INLINE void transpose_squares(const float* from, int64_t from_pitch, float* to,
                                  int64_t to_pitch) {
  for (int i = 0; i < 16; ++i) to[i / 4 * to_pitch + i % 4] = from[i % 4 * from_pitch + i / 4];
}

#else

/// Four values from each of the places that lie `pitch` apart.
template <int kCount>
HWY_INLINE auto load_fours(const float* from, int64_t pitch) {
  const hn::FixedTag<float, kCount> tag;
  if constexpr (kCount == 4) {
    return hn::LoadU(tag, from);
  } else {
    return hn::Combine(tag, load_fours<kCount / 2>(from + kCount / 8 * pitch, pitch),
                       load_fours<kCount / 2>(from, pitch));
  }
}

/// Stores the rows of each square in turn, from the lowest address up.
template <int kCount, class... V>
HWY_INLINE void store_squares(float* to, int64_t pitch, V... rows) {
  if constexpr (kCount == 4) {
    ((hn::StoreU(rows, hn::Full128<float>(), to), to += pitch), ...);
  } else {
    const hn::FixedTag<float, kCount / 2> half;
    store_squares<kCount / 2>(to, pitch, hn::LowerHalf(half, rows)...);
    store_squares<kCount / 2>(to + kCount / 2 * pitch, pitch, hn::UpperHalf(half, rows)...);
  }
}

/// Squares that lie side by side or one above another.
template <int kRows, int kColumns>
HWY_INLINE void transpose_squares(const float* from, int64_t from_pitch, float* to,
                                  int64_t to_pitch) {
  const hn::FixedTag<float, kRows * kColumns / 4> tag;
  const hn::Repartition<double, decltype(tag)> pairs;
  const auto row = [&](int i) HWY_ATTR {
    if constexpr (kColumns == 4) {
      return load_fours<kRows>(from + i * from_pitch, 4 * from_pitch);
    } else {
      return hn::LoadU(tag, from + i * from_pitch);
    }
  };
  const auto left_01 = hn::BitCast(pairs, hn::InterleaveLower(tag, row(0), row(1)));
  const auto left_23 = hn::BitCast(pairs, hn::InterleaveLower(tag, row(2), row(3)));
  const auto right_01 = hn::BitCast(pairs, hn::InterleaveUpper(tag, row(0), row(1)));
  const auto right_23 = hn::BitCast(pairs, hn::InterleaveUpper(tag, row(2), row(3)));
  const auto store = [&](auto... rows) HWY_ATTR {
    if constexpr (kColumns == 4) {
      ((hn::StoreU(hn::BitCast(tag, rows), tag, to), to += to_pitch), ...);
    } else {
      store_squares<kColumns>(to, to_pitch, hn::BitCast(tag, rows)...);
    }
  };
  store(hn::InterleaveLower(pairs, left_01, left_23), hn::InterleaveUpper(pairs, left_01, left_23),
        hn::InterleaveLower(pairs, right_01, right_23),
        hn::InterleaveUpper(pairs, right_01, right_23));
}

#endif

template <int kRows, int kColumns>
HWY_INLINE void transpose_by(const float* from, int64_t from_pitch, int rows, int columns,
                             float* to, int64_t to_pitch) {
  const int last_row = std::max(rows - kRows, 0), last_column = std::max(columns - kColumns, 0);
  for (int first_row = 0; first_row < rows; first_row += kRows) {
    for (int first_column = 0; first_column < columns; first_column += kColumns) {
      const int r = std::min(first_row, last_row), c = std::min(first_column, last_column);
      transpose_squares<kRows, kColumns>(from + r * from_pitch + c, from_pitch,
                                         to + c * to_pitch + r, to_pitch);
    }
  }
}

/// to[c * to_pitch + r] = from[r * from_pitch + c]. The last squares overlap their neighbours. With
/// fewer than four rows or columns they overhang, and the right values are written later.
inline void transpose(const float* from, int64_t from_pitch, int rows, int columns, float* to,
                      int64_t to_pitch) {
  constexpr int kMost = std::max(kLanes<float>, 4);
  if (std::max(rows, columns) < kMost)
    return transpose_by<4, 4>(from, from_pitch, rows, columns, to, to_pitch);
  if (rows > columns) return transpose_by<kMost, 4>(from, from_pitch, rows, columns, to, to_pitch);
  transpose_by<4, kMost>(from, from_pitch, rows, columns, to, to_pitch);
}

}  // namespace rlguard::cpu::RLGUARD_TARGET
