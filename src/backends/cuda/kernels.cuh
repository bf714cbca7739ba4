// The kernel that runs any formula on any layout.
#pragma once

#include "backends/cuda/rows.cuh"
#include "backends/cuda/run.cuh"

namespace rlguard::cuda {

/// One pass over this thread's share of a chunk. The first fills in `record`: a few runs are merged
/// in T before each merge in float64, which many devices do slowly.
template <class F, class T>
__device__ __forceinline__ void pass(const Task<F, T>& task, const Slice& slice,
                                     const MapArgs<F, T> map_args, bool first,
                                     math::RowRecord<F, double>& record, kernels::Tally& tally) {
  constexpr int kRunsInT = 8;
  const bool maps = !first || task.passes.single_pass;
  const int64_t sweep = int64_t{slice.team_size} * Run<F, T>::kLength;
  const int64_t last_start = math::IsScan<F> ? (slice.end - 1) / sweep * sweep : 0;
  auto carries =
      math::from_fields<math::Array<T, F::kCarries>>([](int) { return T(math::kInfinity); });
  for (int64_t start = slice.begin; start < slice.end;) {
    math::RowRecord<F, T> recent{};
#pragma unroll 1
    for (int n = 0; n < kRunsInT && start < slice.end; ++n, start += sweep) {
      Run<F, T> run(task.launch, slice, math::IsScan<F> ? last_start - start : start,
                    map_args.dropped || slice.blank, map_args.poison, carries.items);
      math::RowRecord<F, T> part{};
      if constexpr (math::kReduces<F>) {
        if (first && run.used() > 0) part.state = F::reduce(task.params, map_args.plan, run);
      }
      if (maps) {
        if constexpr (F::kOutputs > 0) F::map(task.params, map_args.plan, run);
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
__device__ __forceinline__ void sweep(const Task<F, T>& task, bool blank,
                                      Epilogue<F, T>& epilogue) {
  const Teams& teams = task.teams;
  const bool scans = task.stage == Stage::kReduce;
  const int64_t items = task.launch.geometry.rows * teams.chunks;
  share_out(items, teams.size, blockIdx.x, gridDim.x, [&](int64_t item, int member) {
    Slice slice;
    locate_slice(task.launch.geometry, teams, item, member, blank, slice);
    MapArgs<F, T> map_args =
        scans ? epilogue.first_map_args(slice.row) : task.stored_map_args(slice.number);
    // One loop for both passes, so that the code of a pass exists once.
#pragma unroll 1
    for (bool first = scans; map_args.wanted; first = false) {
      math::RowRecord<F, double> record{};
      pass(task, slice, map_args, first, record, epilogue.tally());
      if (!first || !task.passes.settles) break;
      reduce<double>(record, teams.size);
      if (task.chunks != nullptr) {
        if (slice.leads) task.chunks[item] = record;
        break;
      }
      epilogue.settle(slice.number, slice.row, record, slice.leads, map_args);
    }
  });
}

template <class F, class T>
__global__ void __launch_bounds__(kBlock, 1)
    formula_kernel(const __grid_constant__ Task<F, T> task) {
  const bool blank = begin_block(task);
  Epilogue<F, T> epilogue(task);
  if (task.stage == Stage::kPool || task.stage == Stage::kFinish) {
    finish_rows(task, blockIdx.x, gridDim.x, epilogue);
  } else {
    sweep(task, blank, epilogue);
    if (task.stage == Stage::kReduce && task.pool_count > 0) epilogue.leave_pool();
  }
  if (task.launch.health != nullptr) {
    reduce_block(epilogue.tally());
    if (threadIdx.x == 0) task.progress->tally.add(epilogue.tally());
  }
  end_block(task);
}

}  // namespace rlguard::cuda
