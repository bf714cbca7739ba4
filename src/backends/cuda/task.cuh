// The arguments of a kernel.
#pragma once

#include "backends/cuda/progress.cuh"
#include "backends/cuda/teams.h"

namespace rlguard::cuda {

/// What `map` needs for a row.
template <class F, class T>
struct MapArgs {
  math::PlanOf<F, T> plan;
  T poison;
  bool dropped;
  bool wanted;
};

enum class Stage : uint8_t {
  kReduce,  ///< The first pass; a row that a team holds whole is also settled, and mapped.
  kPool,    ///< Before ranks join their pools: kFinish, but it leaves this rank's pool unfinished.
  kFinish,  ///< Settles the rows if they were split, and finishes the pool if there is one.
  kMap,     ///< Maps the rows that kFinish decided on.
};

template <class F, class T>
struct Task {
  kernels::Launch launch;
  typename F::Params params;
  kernels::Passes passes;
  Teams teams;
  int merge_team_size;  ///< For a row's chunks.

  Stage stage;
  bool clears;                         ///< The kernel is one block, and zeroes `progress` itself.
  bool finishes;                       ///< Its last block does the work of kFinish.
  bool closes;                         ///< Its last block writes the health.
  Progress* progress;                  ///< Null if no kernel of the launch finishes or closes.
  math::RowRecord<F, double>* chunks;  ///< If rows are split: chunk-major, so that loads coalesce.
  math::PoolRecord<F, double>*
      pools;  ///< If whole rows are pooled: one for each block of kReduce, and then that of kPool.
  int pool_count;
  MapArgs<F, T>* row_map_args;   ///< If kMap maps rows on their own plans.
  MapArgs<F, T>* pool_map_args;  ///< If it maps them on the pool's...
  bool* dropped;                 ///< ... and rows can be dropped.

  __device__ __forceinline__ MapArgs<F, T> stored_map_args(int64_t row) const {
    if (pool_map_args == nullptr) return row_map_args[row];
    MapArgs<F, T> map_args = *pool_map_args;
    map_args.dropped = dropped != nullptr && dropped[row];
    return map_args;
  }
};

}  // namespace rlguard::cuda
