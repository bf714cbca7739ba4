// One pass over all logits sums up their tiles. A block for each row then plans its draw and makes
// it. The tiles' maxima bound a filter's floor from below, so that few tiles are read again.
#include "backends/cuda/tile_sampler.h"

#include "backends/common/draws.h"
#include "backends/cuda/enqueue.cuh"
#include "backends/cuda/floor_search.cuh"
#include "backends/cuda/rows.cuh"
#include "backends/cuda/tiles.cuh"

namespace rlguard::cuda {
namespace {

using DrawTask = Task<math::PlanDraws, float>;
constexpr int kLargestBlock = 1024;

__device__ __noinline__ uint64_t block_max(uint64_t value) {
  __shared__ uint64_t of_warps[kWarp];
  const auto larger = [](uint64_t a, uint64_t b) { return a > b ? a : b; };
  value = reduce_lanes(value, kWarp, larger);
  __syncthreads();  // The last call has read it.
  if (lane_number() == 0) of_warps[warp_number()] = value;
  __syncthreads();
  return reduce_lanes(of_warps[lane_number() % (blockDim.x / kWarp)], kWarp, larger);
}

/// Runs math::PlanDraws on a row, from its tiles. The whole block calls this.
template <class Stored>
__device__ __noinline__ void plan_draw(const DrawTask& task, const kernels::RowIndex& index,
                                       const Tile* tiles, int count) {
  const auto thread = static_cast<int>(threadIdx.x);
  const TiledRow<Stored> row(task.launch, index);
  constexpr unsigned kSign = 1U << 31;
  uint64_t best = 0;
  for (int tile = thread; tile < count; tile += static_cast<int>(blockDim.x)) {
    const uint64_t order = static_cast<unsigned>(Ranks<float>::of(tiles[tile].high)) ^ kSign;
    best = std::max(best, order << 32 | ~static_cast<unsigned>(tile));
  }
  best = block_max(best);
  const float high =
      Ranks<float>::value(static_cast<int>(static_cast<unsigned>(best >> 32) ^ kSign));
  const bool flawed = high == math::kInfinity;

  // The first NaN or +inf, or else the first maximum.
  unsigned first = 0;
  if (flawed || math::is_greedy<float>(load_row(task.launch.row_inputs[0], index))) {
    const int token = row.start_of(static_cast<int>(~static_cast<unsigned>(best))) + thread;
    const bool is_peak = thread < kTile && token >= 0 && !(row[token] < high);
    first = ~static_cast<unsigned>(block_max(is_peak ? ~static_cast<unsigned>(token) : 0));
  }
  if (thread == 0) {
    const auto length = static_cast<double>(task.launch.geometry.length);
    const math::Place<double> place{0, static_cast<double>(first)};
    math::RowRecord<math::PlanDraws, double> record{{length, length, 0, 0},
                                                    {high, high, place, math::no_flaw<double>()}};
    if (flawed) record.state.flaw = {math::fault_of(row[static_cast<int>(first)]), 0, place};
    Epilogue<math::PlanDraws, float> epilogue(task);
    MapArgs<math::PlanDraws, float> map_args{};
    epilogue.settle(blockIdx.x, index, record, true, map_args);
    task.progress->tally.add(epilogue.tally());
  }
  __syncthreads();
}

/// All threads of a block call each method together.
template <class Stored>
class TileSampler {
 public:
  __device__ __forceinline__ TileSampler(const DrawTask& task, const kernels::RowIndex& index,
                                         const math::Draw<float>& plan, Tile* tiles, int count)
      : row_(task.launch, index),
        plan_(plan),
        weight_of_(task.params, plan),
        tiles_(tiles),
        count_(count),
        floor_(static_cast<float>(-task.params.largest)) {}

  __device__ __forceinline__ void run(const kernels::RowDraw<float>& draw) {
    bool filtered = plan_.min_p > 0;
#pragma unroll 1
    for (int goal = kTopK; goal <= kToken; ++goal) {
      if (goal == kTopK ? plan_.top_k == 0 : goal == kTopP && plan_.top_p >= 1) continue;
      Crossing<double> tile{};
      if (goal != kTopK) {
        weigh_tiles(filtered);
        tile = find_crossing<double>(
            count_, [&](int t) { return tiles_[t].weight; },
            [&](double total) { return draw.uniform() * total; });
      }
      if (goal == kToken) return pick(draw, tile);
      raise_floor(goal == kTopK, tile.total);
      filtered = true;
    }
  }

 private:
  using Rank = Ranks<Stored>;
  enum Goal : uint8_t { kTopK, kTopP, kToken };

  __device__ __forceinline__ float kept_weight(float logit) const {
    return math::only(logit >= floor_, weight_of_(logit));
  }

  __device__ __forceinline__ void raise_floor(bool counts, double total) {
    __shared__ Histogram histogram;
    // All weights together stay below 2^63.
    const auto one = static_cast<float>(uint64_t{1} << (63 - (32 - __clz(count_ * kTile))));
    const auto amount =
        static_cast<uint64_t>(counts ? plan_.top_k : math::max(plan_.top_p * total * one, 1.0));
    const auto share = [&](float logit) -> uint64_t {
      return counts ? 1 : __float2ull_rn(weight_of_(logit) * one);
    };
    // Further below the best, a logit weighs nothing, or all of them less than what top-p leaves.
    const float reach = counts
                            ? math::kNormalExponent<float> + 1
                            : math::log(static_cast<float>(count_ * kTile) / (1 - plan_.top_p)) + 1;
    const float edge = 2 * (plan_.high * 0.5F - plan_.temperature * (reach * 0.5F));
    const int top = Rank::of(plan_.high);
    int low = ::min(Rank::from(math::max(edge, floor_)), top);

    low = find_floor<Stored>(low, top, amount, 2, histogram,
                             [&](float lowest, float highest, auto add) {
                               for (int t = static_cast<int>(threadIdx.x); t < count_;
                                    t += static_cast<int>(blockDim.x)) {
                                 const float logit = tiles_[t].high;
                                 if (logit >= lowest && logit <= highest) add(logit, share(logit));
                               }
                             });
    low = find_floor<Stored>(
        low, top, amount, INT32_MAX, histogram, [&](float lowest, float highest, auto add) {
          each_tile_from(lowest, [&](int /*tile*/, const float (&x)[kTileValues]) {
#pragma unroll
            for (const float logit : x) {
              if (logit >= lowest && logit <= highest) add(logit, share(logit));
            }
          });
        });
    floor_ = math::max(floor_, Rank::value(low));
  }

  /// Leaves in each tile the weight that is kept.
  __device__ __forceinline__ void weigh_tiles(bool filtered) {
    __syncthreads();
    for (int t = static_cast<int>(threadIdx.x); t < count_; t += static_cast<int>(blockDim.x)) {
      tiles_[t].weight = filtered ? 0 : tiles_[t].weight * weight_of_(tiles_[t].high);
    }
    __syncthreads();
    if (!filtered) return;
    each_tile_from(floor_, [&](int tile, const float (&x)[kTileValues]) {
      const float weight = tile_sum(x, [&](float logit) { return kept_weight(logit); });
      if (tile >= 0 && lane_number() % kTileLanes == 0) tiles_[tile].weight = weight;
    });
    __syncthreads();
  }

  /// Calls `use(tile, this lane's logits)` for the tiles that hold some weight at or above
  /// `lowest`. A warp takes four at a time; lanes that are left without one get -1 and bans.
  template <class Use>
  __device__ __forceinline__ void each_tile_from(float lowest, Use use) const {
    const auto threads = static_cast<int>(blockDim.x), warps = threads / kWarp;
    for (int first = warp_number(); first < count_; first += threads) {
      const int own = first + lane_number() * warps;
      const float high = own < count_ ? tiles_[own].high : -math::kInfinity;
      unsigned wanted = __ballot_sync(kWholeWarp, high >= lowest && weight_of_(high) > 0);
#pragma unroll 1
      while (wanted != 0) {
        int tile = -1;
#pragma unroll
        for (int group = 0; group < kWarp / kTileLanes; ++group, wanted &= wanted - 1) {
          if (group == lane_number() / kTileLanes && wanted != 0) {
            tile = first + (__ffs(static_cast<int>(wanted)) - 1) * warps;
          }
        }
        float x[kTileValues];
        if (tile >= 0) {
          row_.load(tile, x);
        } else {
#pragma unroll
          for (float& logit : x) logit = -math::kInfinity;
        }
        use(tile, x);
      }
    }
  }

  __device__ __forceinline__ void pick(const kernels::RowDraw<float>& draw,
                                       const Crossing<double>& tile) const {
    if (warp_number() != 0) return;
    const int start = row_.start_of(tile.index);
    const auto found = find_crossing<double>(
        kTile, [&](int i) { return kept_weight(row_[start + i]); },
        [&](double /*total*/) { return draw.uniform() * tile.total - tile.before; });
    const int token = start + found.index;
    if (lane_number() == 0) draw.write_drawn(token, row_[token], tile.total, floor_);
  }

  TiledRow<Stored> row_;
  const math::Draw<float>& plan_;
  math::DrawWeights<float, float> weight_of_;
  Tile* tiles_;
  int count_;
  float floor_;
};

template <class Stored>
__global__ void __launch_bounds__(kLargestBlock)
    tile_draw_kernel(const __grid_constant__ DrawTask task, Tile* tiles) {
  const kernels::RowIndex index = task.launch.geometry.locate(blockIdx.x);
  const int count = tiles_for(task.launch.geometry.length);
  tiles += int64_t{blockIdx.x} * count;
  plan_draw<Stored>(task, index, tiles, count);
  const kernels::RowDraw<float> draw(task.launch, index);
  if (draw.plan().is_random()) {
    TileSampler<Stored>(task, index, draw.plan(), tiles, count).run(draw);
  } else if (threadIdx.x == 0) {
    draw.write_planned();
  }
  if (task.progress->is_last_block() && threadIdx.x == 0) task.progress->close(task.launch);
}

template <class Stored>
void draw_as(const kernels::Launch& launch, kernels::Services& services) {
  const int64_t rows = launch.geometry.rows;
  const int count = tiles_for(launch.geometry.length);
  DrawTask task{launch, *static_cast<const math::SampleParams*>(launch.params)};
  Tile* tiles = nullptr;
  borrow(services, Room{task.progress, 1}, Room{tiles, rows * count});

  constexpr int kAtOnce = kBlock / kTileLanes;
  const int64_t wanted = std::clamp<int64_t>(4 * kMaxBlocks / rows, 1, count);
  const auto span = static_cast<int>(divide_up(count, wanted * kAtOnce) * kAtOnce);
  const int64_t blocks_per_row = divide_up(count, span);
  void* const stream = services.stream();
  enqueue_zeroing(task.progress, stream);
  enqueue(tile_kernel<Stored>, {rows * blocks_per_row}, stream, launch,
          static_cast<float>(task.params.largest), static_cast<unsigned>(blocks_per_row), span,
          tiles);
  // With few rows, each gets a multiprocessor to itself.
  const bool large = rows <= kMultiprocessors && count >= kBlock / 2;
  enqueue(tile_draw_kernel<Stored>, {rows, large ? kLargestBlock : kBlock}, stream, task, tiles);
}

}  // namespace

bool draw_by_tiles(const kernels::Launch& launch, kernels::Services& services) {
  const Operand& logits = launch.inputs[0];
  const kernels::Geometry& geometry = launch.geometry;
  if (launch.float64 || logits.strides.step != 1 || geometry.length < 4 * int64_t{kTile} ||
      geometry.rows == 0 || geometry.rows > INT32_MAX) {
    return false;
  }
  (logits.dtype == DType::kFloat32   ? draw_as<float>
   : logits.dtype == DType::kFloat16 ? draw_as<Float16Bits>
                                     : draw_as<BFloat16Bits>)(launch, services);
  return true;
}

}  // namespace rlguard::cuda
