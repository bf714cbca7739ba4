// The kernel that runs any formula on any layout.
#pragma once

#include "cuda/rows.cuh"
#include "cuda/run.cuh"

namespace rlguard::cuda {

/// One pass over this thread's share of a chunk. The first fills in `record`: a few runs are merged
/// in T before each merge in float64, which many devices do slowly.
template <class F, class T>
__device__ __forceinline__ void pass(const Task<F, T>& task, const Seat& seat,
                                     const Orders<F, T> orders, bool first,
                                     math::RowRecord<F, double>& record, kernels::Tally& tally) {
  constexpr int kRunsInT = 8;
  const bool maps = !first || task.passes.maps_early;
  const int64_t sweep = int64_t{seat.team_size} * Run<F, T>::kLength;
  const int64_t last_start = F::kRecurs ? (seat.end - 1) / sweep * sweep : 0;
  auto carries =
      math::from_fields<math::Array<T, F::kStashes>>([](int) { return T(math::kInfinity); });
  for (int64_t start = seat.begin; start < seat.end;) {
    math::RowRecord<F, T> recent{};
#pragma unroll 1
    for (int n = 0; n < kRunsInT && start < seat.end; ++n, start += sweep) {
      Run<F, T> run(task.launch, seat, F::kRecurs ? last_start - start : start,
                    orders.dropped || seat.blank, orders.poison, carries.items);
      math::RowRecord<F, T> part{};
      if constexpr (math::kScans<F>) {
        if (first && run.used() > 0) part.state = F::scan(task.params, orders.plan, run);
      }
      if (maps) {
        if constexpr (F::kOutputs > 0) F::map(task.params, orders.plan, run);
        run.write();
      }
      part.counts = run.counts();
      if (first) {
        recent = merge(recent, part);
        run.report_faults(tally);
      } else {
        recent.counts.saturated += part.counts.saturated;
      }
    }
    if (first && task.passes.settles) {
      merge_into(record, math::map_fields<math::RowRecord<F, double>, T>(
                             recent, [](T x) { return double{x}; }));
    } else if (task.passes.maps_late) {
      tally.words[kernels::kSaturated] += static_cast<int>(recent.counts.saturated);
    }
  }
}

template <class F, class T>
__device__ __forceinline__ void sweep(const Task<F, T>& task, bool blank, Judge<F, T>& judge) {
  const Teams& teams = task.teams;
  const bool scans = task.stage == Stage::kScan;
  const int64_t items = task.launch.geometry.rows * teams.chunks;
  share_out(items, teams.size, blockIdx.x, gridDim.x, [&](int64_t item, int member) {
    Seat seat;
    take_seat(task.launch.geometry, teams, item, member, blank, seat);
    Orders<F, T> orders = scans ? judge.first_orders(seat.row) : task.stored_orders(seat.number);
    // One loop for both passes, so that the code of a pass exists once.
#pragma unroll 1
    for (bool first = scans; orders.wanted; first = false) {
      math::RowRecord<F, double> record{};
      pass(task, seat, orders, first, record, judge.tally());
      if (!first || !task.passes.settles) break;
      reduce<double>(record, teams.size);
      if (task.chunks != nullptr) {
        if (seat.leads) task.chunks[item] = record;
        break;
      }
      judge.settle(seat.number, seat.row, record, seat.leads, orders);
    }
  });
}

template <class F, class T>
__global__ void __launch_bounds__(kBlock, 1)
    formula_kernel(const __grid_constant__ Task<F, T> task) {
  const bool blank = begin_block(task);
  Judge<F, T> judge(task);
  if (task.stage == Stage::kPool || task.stage == Stage::kFinish) {
    finish_rows(task, blockIdx.x, gridDim.x, judge);
  } else {
    sweep(task, blank, judge);
    if (task.stage == Stage::kScan && task.pool_count > 0) judge.leave_pool();
  }
  if (task.launch.health != nullptr) {
    reduce_block(judge.tally());
    if (threadIdx.x == 0) task.progress->tally.add(judge.tally());
  }
  end_block(task);
}

}  // namespace rlguard::cuda
