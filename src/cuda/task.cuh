// The arguments of a kernel.
#pragma once

#include "cuda/progress.cuh"
#include "cuda/teams.h"

namespace rlguard::cuda {

/// What `map` needs for a row.
template <class F, class T>
struct Orders {
  math::PlanOf<F, T> plan;
  T poison;
  bool dropped;
  bool wanted;
};

enum class Stage : uint8_t {
  kScan,    ///< The first pass; a row that a team holds whole is also settled, and mapped.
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
      pools;  ///< If whole rows are pooled: one for each block of kScan, and then that of kPool.
  int pool_count;
  Orders<F, T>* row_orders;   ///< If kMap maps rows on their own plans.
  Orders<F, T>* pool_orders;  ///< If it maps them on the pool's...
  bool* dropped;              ///< ... and rows can be dropped.

  __device__ __forceinline__ Orders<F, T> stored_orders(int64_t row) const {
    if (pool_orders == nullptr) return row_orders[row];
    Orders<F, T> orders = *pool_orders;
    orders.dropped = dropped != nullptr && dropped[row];
    return orders;
  }
};

}  // namespace rlguard::cuda
