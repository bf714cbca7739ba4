// The sequence of kernels for a launch.
#pragma once

#include "cuda/enqueue.cuh"
#include "cuda/kernels.cuh"
#include "kernels/catalog.h"

namespace rlguard::cuda {

/// The `count` records of each rank, one rank after another.
template <class Record>
Record* gather(kernels::Services& services, Record* records, int64_t count) {
  constexpr int64_t kFields = sizeof(Record) / sizeof(double);
  return reinterpret_cast<Record*>(
      services.gather(reinterpret_cast<double*>(records), count * kFields));
}

template <class F, class T>
void run_as(const kernels::Launch& launch, kernels::Services& services) {
  const int64_t rows = launch.geometry.rows;
  const auto passes = kernels::Passes::of<F>(launch);
  // Mapping the split rows of a pool one by one would cost a loss a third kernel.
  const bool maps_rows = passes.remaps || (passes.maps_late && !passes.maps_on_pool);
  const Teams teams = Teams::of(
      launch, rows > 0 && !(launch.pooled && maps_rows) && !launch.joins_rows(), F::kRecurs);
  const bool split = (teams.chunks > 1 || launch.joins_rows()) && passes.settles;
  const bool finishes = split || launch.pooled;
  const bool maps_after = passes.maps_on_pool || (split && maps_rows);

  Task<F, T> task{launch, *static_cast<const typename F::Params*>(launch.params), passes, teams,
                  Teams::size_for(teams.chunks * (launch.pooled && rows > kWarps ? 1 : kRun / 2))};
  const int64_t sweep_blocks = Teams::blocks_for(rows * teams.chunks, teams.size);
  const int64_t finish_blocks = launch.pooled ? 1 : Teams::blocks_for(rows, task.merge_team_size);
  const bool drops = launch.policy == math::Policy::kSkipRow;
  task.pool_count = launch.pooled && !split ? static_cast<int>(sweep_blocks) : 0;
  task.chunks = scratch<math::RowRecord<F, double>>(services, split, rows * teams.chunks);
  task.pools = scratch<math::PoolRecord<F, double>>(services, launch.pooled, task.pool_count + 1);
  task.row_orders = scratch<Orders<F, T>>(services, maps_after && !launch.pooled, rows);
  task.pool_orders = scratch<Orders<F, T>>(services, maps_after && launch.pooled, 1);
  task.dropped = scratch<bool>(services, maps_after && launch.pooled && drops, rows);
  task.tallies.slots = scratch<kernels::Tally>(services, launch.health != nullptr,
                                               2 * (sweep_blocks + finish_blocks));

  void* const stream = services.stream();
  const auto next = [&](Stage stage, int64_t blocks, bool last) {
    task.stage = stage;
    task.tallies.closes = last && blocks == 1;
    enqueue(formula_kernel<F, T>, blocks, stream, task);
    task.tallies.first += static_cast<int>(blocks);
  };
  next(Stage::kScan, sweep_blocks, !finishes);
  if (launch.joins_rows()) {
    task.chunks = gather(services, task.chunks, rows);
    task.teams.chunks = launch.ranks;
  } else if (launch.ranks > 0) {
    next(Stage::kPool, 1, false);
    task.pools = gather(services, task.pools + task.pool_count, 1);
    task.pool_count = launch.ranks;
    task.chunks = nullptr;
  }
  if (finishes) next(Stage::kFinish, finish_blocks, !maps_after);
  if (maps_after) next(Stage::kMap, sweep_blocks, true);
  if (launch.health != nullptr && !task.tallies.closes) {
    enqueue(health_kernel, 1, stream, launch,
            Tallies{task.tallies.slots, task.tallies.first, true});
  }
}

/// The kernels are in two files, by the precision of the data that they serve.
void run_float64(const kernels::Launch& launch, kernels::Services& services);

}  // namespace rlguard::cuda
