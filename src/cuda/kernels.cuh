// The kernel that runs any formula. Blocks never talk within a launch: what one leaves in scratch
// memory is read by a later kernel.
#pragma once

#include "cuda/judge.cuh"
#include "cuda/run.cuh"

namespace rlguard::cuda {

/// Calls `body(item, member)` with each of `count` items for a team of `size`. All threads of a
/// block make the same number of calls, the spare ones with an item past the end.
template <class Body>
__device__ __forceinline__ void share_out(int64_t count, int size, Body body) {
  const int64_t per_block = kBlock / size;
  const auto thread = static_cast<int>(threadIdx.x);
  for (int64_t first = blockIdx.x * per_block; first < count; first += gridDim.x * per_block) {
    body(first + thread / size, thread % size);
  }
}

/// Every block reads all offsets, which costs less than a kernel to do it once. The whole block
/// calls this.
__device__ __noinline__ inline bool has_bad_offsets(const kernels::Geometry& geometry, bool reports,
                                                    kernels::Tally& tally) {
  bool found = false;
  for (int64_t i = threadIdx.x; i <= geometry.rows; i += kBlock) {
    if (kernels::is_good_offset(geometry.offsets, i, geometry.rows, geometry.length)) continue;
    found = true;
    if (!reports) break;
    tally.count_faults(math::kOutOfDomain, 1);
    tally.blame(i, kernels::Culprit::kOffsets, math::kOutOfDomain);
  }
  return __syncthreads_or(found ? 1 : 0) != 0;
}

/// A spare item gets a seat with nothing to do. In a `blank` batch, row 0 has every position.
__device__ __noinline__ inline void take_seat(const kernels::Geometry& geometry, const Teams& teams,
                                              int64_t item, int member, bool blank, Seat& seat) {
  const bool real = item < geometry.rows * teams.chunks;
  const int64_t number = real ? item % geometry.rows : 0;
  const kernels::Span span = real && !blank
                                 ? geometry.span(number)
                                 : kernels::Span{0, real && item == 0 ? geometry.length : 0};
  const int64_t begin = real ? item / geometry.rows * teams.chunk_length : 0;
  const int64_t end =
      begin + teams.chunk_length < span.length ? begin + teams.chunk_length : span.length;
  seat = {number,     geometry.locate(number), span.begin, begin, end, member,
          teams.size, real && member == 0,     blank};
}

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
__device__ __forceinline__ Orders<F, T> stored_orders(const Task<F, T>& task, int64_t row) {
  if (task.pool_orders == nullptr) return task.row_orders[row];
  Orders<F, T> orders = *task.pool_orders;
  orders.dropped = task.dropped != nullptr && task.dropped[row];
  return orders;
}

template <class F, class T>
__device__ __forceinline__ void sweep(const Task<F, T>& task, Judge<F, T>& judge) {
  const Teams& teams = task.teams;
  const bool scans = task.stage == Stage::kScan;
  const bool blank = task.launch.geometry.doubts_offsets &&
                     has_bad_offsets(task.launch.geometry, scans && blockIdx.x == 0, judge.tally());
  share_out(task.launch.geometry.rows * teams.chunks, teams.size, [&](int64_t item, int member) {
    Seat seat;
    take_seat(task.launch.geometry, teams, item, member, blank, seat);
    Orders<F, T> orders = scans ? judge.first_orders(seat.row) : stored_orders(task, seat.number);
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
__device__ __forceinline__ void settle_split_rows(const Task<F, T>& task, Judge<F, T>& judge) {
  const kernels::Geometry& geometry = task.launch.geometry;
  const int size = task.merge_team_size;
  share_out(geometry.rows, size, [&](int64_t item, int member) {
    Seat seat;
    take_seat(geometry, {size, 1, 0}, item, member, false, seat);
    math::RowRecord<F, double> record{};
    for (int64_t chunk = member; chunk < task.teams.chunks; chunk += size) {
      merge_into(record, task.chunks[chunk * geometry.rows + seat.number]);
    }
    reduce<double>(record, size);
    Orders<F, T> orders{};
    judge.settle(seat.number, seat.row, record, seat.leads, orders);
    if (seat.leads && task.row_orders != nullptr) task.row_orders[seat.number] = orders;
  });
}

__device__ __noinline__ inline void leave_tally(const kernels::Launch& launch,
                                                const Tallies& tallies, kernels::Tally& tally) {
  if (tallies.slots == nullptr) return;
  for (int i = static_cast<int>(threadIdx.x); tallies.closes && i < tallies.first; i += kBlock) {
    tally.merge(tallies.slots[i]);
  }
  reduce_block(tally);
  if (threadIdx.x != 0) return;
  if (tallies.closes) {
    kernels::write_health(launch, tally);
  } else {
    tallies.slots[tallies.first + blockIdx.x] = tally;
  }
}

template <class F, class T>
__global__ void __launch_bounds__(kBlock, 1)
    formula_kernel(const __grid_constant__ Task<F, T> task) {
  Judge<F, T> judge(task);
  if (task.stage == Stage::kPool || task.stage == Stage::kFinish) {
    if (task.chunks != nullptr) settle_split_rows(task, judge);
    if (task.launch.pooled) judge.finish_pool();
  } else {
    sweep(task, judge);
    if (task.stage == Stage::kScan && task.pool_count > 0) judge.leave_pool();
  }
  leave_tally(task.launch, task.tallies, judge.tally());
}

/// Closes a launch whose last kernel had several blocks.
static __global__ void __launch_bounds__(kBlock)
    health_kernel(const __grid_constant__ kernels::Launch launch, const Tallies tallies) {
  kernels::Tally tally = kernels::Tally::empty();
  leave_tally(launch, tallies, tally);
}

}  // namespace rlguard::cuda
