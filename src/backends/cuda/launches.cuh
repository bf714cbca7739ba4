// The sequence of kernels for a launch.
#pragma once

#include "backends/cuda/dense_kernel.cuh"
#include "backends/cuda/enqueue.cuh"
#include "backends/cuda/flags.cuh"
#include "backends/cuda/kernels.cuh"

namespace rlguard::cuda {

/// The `count` records of each rank, one rank after another.
template <class Record>
Record* gather(kernels::Services& services, Record* records, int64_t count) {
  constexpr int64_t kFields = sizeof(Record) / sizeof(double);
  return reinterpret_cast<Record*>(
      services.gather(reinterpret_cast<double*>(records), count * kFields));
}

/// The threads that merge the chunks of a row. Few rows are left to one block.
inline int merge_team_size(const kernels::Launch& launch, int64_t chunks) {
  const int64_t rows = std::max<int64_t>(launch.geometry.rows, 1);
  const int size = Teams::size_for(chunks * kRun / 2);
  if (rows == 1 || (!launch.pooled && rows * chunks > 2 * int64_t{kBlock})) return size;
  const auto share =
      static_cast<int>(std::bit_floor<uint64_t>(std::max<int64_t>(kBlock / rows, 1)));
  return std::min({size, share, kWarp});
}

template <class F, class T>
void run_as(const kernels::Launch& launch, kernels::Services& services) {
  using Kernel = void (*)(Task<F, T>);
  const int64_t rows = launch.geometry.rows;
  const auto passes = kernels::Passes::of<F>(launch);
  // Mapping the split rows of a pool one by one would cost a loss a second kernel.
  const bool maps_rows = passes.remaps || (passes.maps_late && !passes.maps_on_pool);
  const bool may_split = rows > 0 && !(launch.pooled && maps_rows) && !launch.joins_rows();

  Kernel sweep = formula_kernel<F, T>;
  Teams teams = Teams::of(launch, may_split, math::IsScan<F>);
  int64_t most_blocks = kMaxBlocks;
  if constexpr (kHasDenseKernel<F> && std::is_same_v<T, float>) {
    if (const int width = dense_width<F>(launch); width > 0) {
      sweep = width == 4 ? dense_kernel<F, 4> : dense_kernel<F, 8>;
      teams = Teams::dense(launch, may_split, kDenseRun<F>);
      // Otherwise each block leaves a record, or reads all offsets.
      if (!launch.pooled && !launch.geometry.unchecked_offsets) most_blocks = INT32_MAX;
    }
  }
  const bool split = (teams.chunks > 1 || launch.joins_rows()) && passes.settles;
  const bool finishes = split || launch.pooled;
  const bool maps_after = passes.maps_on_pool || (split && maps_rows);

  Task<F, T> task{launch, *static_cast<const typename F::Params*>(launch.params), passes, teams,
                  merge_team_size(launch, teams.chunks)};
  const int64_t sweep_blocks = Teams::blocks_for(rows * teams.chunks, teams.size, most_blocks);
  const int64_t finish_blocks = launch.pooled ? 1 : Teams::blocks_for(rows, task.merge_team_size);
  const bool scan_finishes = finishes && finish_blocks == 1 && launch.ranks == 0;
  const bool drops = launch.policy == math::Policy::kSkipRow;
  const bool checks = launch.unchecked_count > 0;
  task.pool_count = launch.pooled && !split ? static_cast<int>(sweep_blocks) : 0;
  borrow(services, Room{task.progress, launch.health != nullptr || scan_finishes || checks ? 1 : 0},
         Room{task.chunks, split ? std::max<int64_t>(rows, 1) * teams.chunks : 0},
         Room{task.pools, launch.pooled ? task.pool_count + 1 : 0},
         Room{task.row_map_args, maps_after && !launch.pooled ? std::max<int64_t>(rows, 1) : 0},
         Room{task.pool_map_args, maps_after && launch.pooled ? 1 : 0},
         Room{task.dropped, maps_after && launch.pooled && drops ? rows : 0});

  void* const stream = services.stream();
  const bool scan_clears = task.progress != nullptr && sweep_blocks == 1 && !checks;
  if (task.progress != nullptr && !scan_clears) enqueue_zeroing(task.progress, stream);
  check_flags(launch, task.progress, stream);
  const auto next = [&](Kernel kernel, Stage stage, int64_t blocks, bool last) {
    task.stage = stage;
    task.clears = stage == Stage::kReduce && scan_clears;
    task.finishes = stage == Stage::kReduce && scan_finishes;
    task.closes = last && launch.health != nullptr;
    enqueue(kernel, {blocks}, stream, task);
  };
  next(sweep, Stage::kReduce, sweep_blocks, !maps_after && finishes == scan_finishes);
  if (launch.joins_rows()) {
    task.chunks = gather(services, task.chunks, rows);
    task.teams.chunks = launch.ranks;
  } else if (launch.ranks > 0) {
    next(formula_kernel<F, T>, Stage::kPool, 1, false);
    task.pools = gather(services, task.pools + task.pool_count, 1);
    task.pool_count = launch.ranks;
    task.chunks = nullptr;
  }
  if (finishes != scan_finishes)
    next(formula_kernel<F, T>, Stage::kFinish, finish_blocks, !maps_after);
  if (maps_after) next(sweep, Stage::kMap, sweep_blocks, true);
}

}  // namespace rlguard::cuda
