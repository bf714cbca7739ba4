// What a thread does once for each row: prepare it, settle it, finish it or the pool.
//
// This is float64 work on large records. It is kept out of line, with its state in local memory, so
// that it takes no registers from the loop over positions.
#pragma once

#include "backends/cuda/memory.cuh"
#include "backends/cuda/reduce.cuh"
#include "backends/cuda/task.cuh"

namespace rlguard::cuda {

template <class F, class T>
class Epilogue {
 public:
  using RowRecord = math::RowRecord<F, double>;
  using PoolRecord = math::PoolRecord<F, double>;

  __device__ __forceinline__ explicit Epilogue(const Task<F, T>& task) : task_(task) {}

  __device__ __forceinline__ kernels::Tally& tally() { return tally_; }
  __device__ __forceinline__ const PoolRecord& pool() const { return pool_; }

  __device__ __forceinline__ MapArgs<F, T> first_map_args(const kernels::RowIndex& row) const {
    if constexpr (math::kPrepares<F>) return first_map_args(row_inputs(row));
    return {{}, 0, false, true};
  }

  __device__ __forceinline__ MapArgs<F, T> first_map_args(
      const math::Array<double, F::kRowInputs>& in) const {
    return {narrow(math::prepare_row<F, T>(task_.params, in)), 0, false, true};
  }

  /// Finishes a whole row. Every member of its team gets `map_args`; the one that `leads` reports.
  __device__ __noinline__ void settle(int64_t number, const kernels::RowIndex& row,
                                      RowRecord& record, bool leads, MapArgs<F, T>& map_args) {
    const kernels::Launch& launch = task_.launch;
    const double scanned = record.counts.used;
    record.counts = math::admit(launch.policy, record.counts, scanned < record.counts.kept);
    double used = record.counts.used;
    const bool dropped = used < scanned;
    map_args.wanted = false;
    if (launch.pooled) {
      if (leads) merge_into(pool_, math::pool_row<F, T>(task_.params, record));
      if (leads && task_.dropped != nullptr) task_.dropped[number] = dropped;
      if constexpr (math::kPlansRows<F>) plan_row(row, record, leads, map_args);
    } else if constexpr (!math::IsTotalReduction<F>) {
      used = finish(row, record, leads, map_args);
    }
    map_args.dropped = dropped;
    map_args.wanted = map_args.wanted || (dropped && task_.passes.remaps);
    if (!leads) return;
    store_row(launch.row_kept, row, record.counts.kept);
    store_row(launch.row_used, row, used);
    tally_.words[kernels::kEmptyRows] += used == 0 && !launch.geometry.is_spare(number);
  }

  /// The whole block calls this.
  __device__ __forceinline__ void leave_pool() {
    reduce<double>(pool_, kBlock);
    if (threadIdx.x == 0) task_.pools[blockIdx.x] = pool_;
  }

  /// One whole block calls this.
  __device__ __forceinline__ void finish_pool() {
    for (int block = static_cast<int>(threadIdx.x); block < task_.pool_count; block += kBlock) {
      merge_into(pool_, task_.pools[block]);
    }
    reduce<double>(pool_, kBlock);
    if (threadIdx.x != 0) return;
    if (task_.stage == Stage::kPool) {
      tally_.add(pool_.counts);
      task_.pools[task_.pool_count] = pool_;
      return;
    }
    if (task_.launch.ranks > 0) tally_.add(pool_.counts, -1);  // Finishing adds them.
    MapArgs<F, T> map_args{};
    store_row(task_.launch.pool_used, {}, finish({}, pool_, true, map_args));
    if (task_.pool_map_args != nullptr) *task_.pool_map_args = map_args;
  }

 private:
  __device__ __forceinline__ auto row_inputs(const kernels::RowIndex& row) const {
    return math::from_fields<math::Array<double, F::kRowInputs>>(
        [&](int k) { return load_row(task_.launch.row_inputs[k], row); });
  }

  __device__ __forceinline__ static math::PlanOf<F, T> narrow(const math::PlanOf<F, double>& plan) {
    return math::map_fields<math::PlanOf<F, T>, double>(plan,
                                                        [](double x) { return static_cast<T>(x); });
  }

  __device__ __noinline__ void plan_row(const kernels::RowIndex& row, const RowRecord& record,
                                        bool leads, MapArgs<F, T>& map_args) const {
    const auto plan = math::plan_pooled_row<F, T>(task_.params, record);
    const auto poison =
        math::poison_of<double>(task_.launch.policy, record.counts.used < record.counts.kept);
    map_args = {narrow(plan), static_cast<T>(poison), false, task_.passes.maps_late};
    if (!leads) return;
    math::for_fields(math::saved_plan<F>(plan, poison),
                     [&](int k, double x) { store_row(task_.launch.saved_plans[k], row, x); });
  }

  /// Gives the count that the health calls used.
  __device__ __noinline__ double finish(const kernels::RowIndex& row, const PoolRecord& record,
                                        bool leads, MapArgs<F, T>& map_args) {
    const kernels::Launch& launch = task_.launch;
    const auto result =
        math::conclude<F, T>(task_.params, launch.policy, record,
                             record.counts.used < record.counts.kept, row_inputs(row));
    const math::Counts<double> counts = math::reported(record.counts, result.row);
    map_args = {narrow(result.plan), static_cast<T>(result.poison), false,
                task_.passes.maps_late || (task_.passes.remaps && result.row.remap != 0)};
    if (leads) {
      tally_.add(counts);
      kernels::report_bad_value(result.row.fault, launch.geometry, row, tally_);
      math::repeat<F::kRowOutputs>(
          [&](int k) { store_row(launch.row_outputs[k], row, result.row.out[k]); });
    }
    return counts.used;
  }

  const Task<F, T>& task_;
  kernels::Tally tally_ = kernels::Tally::empty();
  PoolRecord pool_{};
};

}  // namespace rlguard::cuda
