// A long row of logits as tiles, each summed up by its maximum and its weight. A draw then reads
// only the tiles that can matter to it.
#pragma once

#include "backends/cuda/reduce.cuh"
#include "backends/cuda/vector.cuh"
#include "rlguard/math/formulas/vocabulary/sample.h"

namespace rlguard::cuda {

inline constexpr int kTile = 256;
/// So many lanes read a tile together.
inline constexpr int kTileLanes = 8;
inline constexpr int kTileValues = kTile / kTileLanes;

struct alignas(8) Tile {
  float high;    ///< +inf if it holds a NaN.
  float weight;  ///< In units of that of `high`, until the draw replaces it with what is kept.
};

/// Enough for any alignment.
RLGUARD_INLINE int tiles_for(int64_t length) {
  return static_cast<int>(divide_up(length + kAlignment - 1, kTile));
}

template <class Stored>
class TiledRow {
 public:
  __device__ __forceinline__ TiledRow(const kernels::Launch& launch, const kernels::RowIndex& row) {
    const Operand& logits = launch.inputs[0];
    Stored* data = static_cast<Stored*>(logits.data) + row.offset(logits.strides);
    strip_ = {data, 0, static_cast<int>(launch.geometry.length), lane_number() % kTileLanes};
    lag_ = misalignment(data, sizeof(Stored));
  }

  __device__ __forceinline__ int start_of(int tile) const { return tile * kTile - lag_; }

  /// This lane's share. Bans stand for what lies beyond the row.
  __device__ __forceinline__ void load(int tile, float (&x)[kTileValues]) const {
    strip_.load(start_of(tile), -math::kInfinity, x);
  }

  __device__ __forceinline__ float operator[](int token) const {
    return strip_.exists(token) ? convert<float>(strip_.data[token]) : -math::kInfinity;
  }

 private:
  Strip<Stored, kTileLanes, kTileValues / kPerVector<Stored>> strip_;
  int lag_;
};

/// Of `weight_of(x)` over a tile. The whole warp calls this.
template <class Weigh>
__device__ __forceinline__ float tile_sum(const float (&x)[kTileValues], Weigh weight_of) {
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < kTileValues; ++i) sums[i % 4] += weight_of(x[i]);
  return reduce_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]), kTileLanes,
                      [](float a, float b) { return a + b; });
}

/// The one pass over all logits. Each row has `blocks_per_row`, which take `span` tiles each.
template <class Stored>
__global__ void __launch_bounds__(kBlock, 4)
    tile_kernel(const __grid_constant__ kernels::Launch launch, float largest,
                unsigned blocks_per_row, int span, Tile* tiles) {
  const unsigned number = blockIdx.x / blocks_per_row;
  const kernels::RowIndex index = launch.geometry.locate(number);
  const TiledRow<Stored> row(launch, index);
  const auto temperature =
      static_cast<float>(math::divisor_for<float>(load_row(launch.row_inputs[0], index)));
  const int count = tiles_for(launch.geometry.length);
  tiles += int64_t{number} * count;
  const int begin = static_cast<int>(blockIdx.x % blocks_per_row) * span;
  const int end = ::min(begin + span, count);
#pragma unroll 1
  for (int first = begin + warp_number() * (kWarp / kTileLanes); first < end;
       first += kBlock / kTileLanes) {
    const int tile = first + lane_number() / kTileLanes;
    float x[kTileValues];
    row.load(tile, x);
    float high = -math::kInfinity;
#pragma unroll
    for (const float logit : x) high = math::max(logit, high);
    high = reduce_lanes(high, kTileLanes, [](float a, float b) { return math::max(a, b); });
    const auto weigher = math::Weigher<float>::of<float>(high, temperature, -largest);
    const float weight = tile_sum(x, [&](float logit) { return weigher.weight(logit); });
    // +inf has been subtracted from itself.
    if (tile < end && lane_number() % kTileLanes == 0) {
      tiles[tile] = {math::is_nan(weight) ? static_cast<float>(math::kInfinity) : high, weight};
    }
  }
}

}  // namespace rlguard::cuda
