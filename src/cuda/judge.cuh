// What a thread does once for each row: prepare it, settle it, finish it or the pool.
//
// This is float64 work on large records. It is kept out of line, with its state in local memory, so
// that it takes no registers from the loop over positions.
#pragma once

#include "cuda/memory.cuh"
#include "cuda/reduce.cuh"
#include "cuda/task.cuh"

namespace rlguard::cuda {

template <class F, class T>
class Judge {
 public:
  using RowRecord = math::RowRecord<F, double>;
  using PoolRecord = math::PoolRecord<F, double>;

  __device__ __forceinline__ explicit Judge(const Task<F, T>& task) : task_(task) {}

  __device__ __forceinline__ kernels::Tally& tally() { return tally_; }
  __device__ __forceinline__ const PoolRecord& pool() const { return pool_; }

  __device__ __forceinline__ Orders<F, T> first_orders(const kernels::RowIndex& row) const {
    if constexpr (math::kPrepares<F, T>) return first_orders(row_inputs(row));
    return {{}, 0, false, true};
  }

  __device__ __forceinline__ Orders<F, T> first_orders(
      const math::Array<double, F::kRowInputs>& in) const {
    return {narrow(math::prepare_row<F, T>(task_.params, in)), 0, false, true};
  }

  /// Judges a whole row. Every member of its team gets the orders; the one that `leads` reports.
  __device__ __noinline__ void settle(int64_t number, const kernels::RowIndex& row,
                                      RowRecord& record, bool leads, Orders<F, T>& orders) {
    const kernels::Launch& launch = task_.launch;
    const double scanned = record.counts.used;
    record.counts = math::admit(launch.policy, record.counts, scanned < record.counts.kept);
    double used = record.counts.used;
    const bool dropped = used < scanned;
    orders.wanted = false;
    if (launch.pooled) {
      if (leads) merge_into(pool_, math::pool_row<F, T>(task_.params, record));
      if (leads && task_.dropped != nullptr) task_.dropped[number] = dropped;
      if constexpr (math::kPlansRows<F>) plan_row(row, record, leads, orders);
    } else if constexpr (!math::kHasTotal<F>) {
      used = finish(row, record, leads, orders);
    }
    orders.dropped = dropped;
    orders.wanted = orders.wanted || (dropped && task_.passes.remaps);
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
    Orders<F, T> orders{};
    store_row(task_.launch.pool_used, {}, finish({}, pool_, true, orders));
    if (task_.pool_orders != nullptr) *task_.pool_orders = orders;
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
                                        bool leads, Orders<F, T>& orders) const {
    const auto plan = math::plan_pooled_row<F, T>(task_.params, record);
    const auto poison =
        math::poison_of<double>(task_.launch.policy, record.counts.used < record.counts.kept);
    orders = {narrow(plan), static_cast<T>(poison), false, task_.passes.maps_late};
    if (!leads) return;
    math::for_fields(math::saved_plan<F>(plan, poison),
                     [&](int k, double x) { store_row(task_.launch.saved_plans[k], row, x); });
  }

  /// Gives the count that the health calls used.
  __device__ __noinline__ double finish(const kernels::RowIndex& row, const PoolRecord& record,
                                        bool leads, Orders<F, T>& orders) {
    const kernels::Launch& launch = task_.launch;
    const auto verdict =
        math::conclude<F, T>(task_.params, launch.policy, record,
                             record.counts.used < record.counts.kept, row_inputs(row));
    const math::Counts<double> counts = math::reported(record.counts, verdict.row);
    orders = {narrow(verdict.plan), static_cast<T>(verdict.poison), false,
              task_.passes.maps_late || (task_.passes.remaps && verdict.row.remap != 0)};
    if (leads) {
      tally_.add(counts);
      kernels::report_finding(verdict.row.fault, launch.geometry, row, tally_);
      math::repeat<F::kRowOutputs>(
          [&](int k) { store_row(launch.row_outputs[k], row, verdict.row.out[k]); });
    }
    return counts.used;
  }

  const Task<F, T>& task_;
  kernels::Tally tally_ = kernels::Tally::empty();
  PoolRecord pool_{};
};

}  // namespace rlguard::cuda
