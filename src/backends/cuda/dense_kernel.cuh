// The kernel for long contiguous rows, which is bound by memory. A team is one to eight warps. All
// that is done once for a row is out of line, with its state in shared memory, so that the loop
// over positions has the registers to itself and holds no float64.
#pragma once

#include "backends/cuda/dense_run.cuh"
#include "backends/cuda/rows.cuh"
#include "backends/cuda/run.cuh"

namespace rlguard::cuda {

/// What a warp knows of its chunk. Lane 0 writes it.
template <class F>
struct WarpState {
  DenseLines<F> lines;
  Slice slice;
  int start, begin, end;  ///< Of the warp's first run, and of the chunk once it is aligned.
  MapArgs<F, float> map_args;
  math::RowRecord<F, double> record;
  math::PoolRecord<F, double> pool;
};

template <class F>
__device__ __forceinline__ DenseLine dense_line(const kernels::Launch& launch, const Slice& slice,
                                                int k, int width) {
  const Operand& operand = DenseLines<F>::operand(launch, k);
  const bool is_mask = k == DenseLines<F>::kMask;
  if (!operand.present() || operand.strides.step == 0) {
    const bool reads = k <= DenseLines<F>::kMask && slice.end > slice.begin;
    const double value = reads ? load_row(operand, slice.row) : 0;
    const bool kept = !operand.present() || value != 0;
    return {nullptr, is_mask ? (kept ? 1.0F : 0.0F) : static_cast<float>(value), DType::kAbsent};
  }
  const auto first_of = [&](const Operand& of) {
    return static_cast<char*>(of.data) +
           (slice.row.offset(of.strides) + slice.row_begin) * kernels::size_of(of.dtype);
  };
  const auto lag = [&](const Operand& of) {
    return misalignment(first_of(of), kernels::size_of(of.dtype));
  };
  return {first_of(operand), 0, operand.dtype, (lag(operand) - lag(launch.inputs[0])) % width == 0};
}

/// Each lane looks up one operand, so that their loads overlap.
template <class F>
__device__ __noinline__ void begin_chunk(const Task<F, float>& task, int64_t item, int member,
                                         bool blank, int width, WarpState<F>& state) {
  const kernels::Launch& launch = task.launch;
  const int lane = lane_number();
  Slice slice;
  locate_slice(launch.geometry, task.teams, item, member, blank, slice);
  MapArgs<F, float> map_args{{}, 0, false, true};
  if (task.stage == Stage::kMap) {
    map_args = task.stored_map_args(slice.number);
  } else if constexpr (math::kPrepares<F>) {
    const double own = lane < F::kRowInputs ? load_row(launch.row_inputs[lane], slice.row) : 0;
    map_args = Epilogue<F, float>(task).first_map_args(
        math::from_fields<math::Array<double, F::kRowInputs>>(
            [&](int k) { return __shfl_sync(kWholeWarp, own, k); }));
  }
  DenseLine line{};
  if (lane < state.lines.kCount && map_args.wanted)
    line = dense_line<F>(launch, slice, lane, width);
  if (lane == state.lines.kMask && (blank || map_args.dropped)) line = {};
  __syncwarp();  // The last chunk has been read.
  if (lane < state.lines.kCount) state.lines.of[lane] = line;
  if (lane == 0) {
    // Chunks move back with their row, so that only its two ends are ragged.
    const int lag = misalignment(line.data, kernels::size_of(line.dtype));
    const auto moved = [&](int64_t edge) {
      return static_cast<int>(edge) - (edge < slice.row_length ? lag : 0);
    };
    state.slice = slice;
    state.start = moved(slice.begin) + member * kDenseRun<F>;
    state.begin = ::max(moved(slice.begin), 0);
    state.end = moved(slice.end);
    state.map_args = map_args;
    state.record = {};
  }
  __syncwarp();
}

template <class F, class Own>
__device__ __noinline__ void report_faults(const kernels::Launch& launch, const Slice& slice,
                                           int first, unsigned bad, SharedTally& to) {
  kernels::Tally tally = kernels::Tally::empty();
  for (; bad != 0; bad &= bad - 1) {
    const int position = first + Own::offset(__ffs(static_cast<int>(bad)) - 1);
    report_fault<F>(launch, slice.row, slice.row_begin + position, tally);
  }
  to.add(tally);
}

template <class F, int kWidth, int kLength>
__device__ __forceinline__ void write_padding(const DenseLines<F>& lines,
                                              Slots<kWidth, kLength> slots) {
  const float zeros[kLength] = {};
  math::repeat<F::kOutputs>([&](int k) { slots.store(lines.of[lines.kOutputs + k], zeros); });
  slots.store_flags(lines.of[lines.kValid], 0);
}

/// The whole warp calls this.
template <class F>
__device__ __noinline__ void add_to_record(math::RowRecord<F, float> recent, WarpState<F>& state) {
  reduce<float>(recent, kWarp);
  if (lane_number() != 0) return;
  merge_into(state.record, math::map_fields<math::RowRecord<F, double>, float>(
                               recent, [](float x) { return double{x}; }));
}

/// With few bytes for each position, a mask costs too much for the runs that need none.
template <class F>
inline constexpr bool kHasWholeRuns = F::kInputs == 1 || std::is_base_of_v<math::ReadsLogits, F>;

template <class F, int kWidth>
__device__ __forceinline__ void dense_pass(const Task<F, float>& task, bool first,
                                           WarpState<F>& state, SharedTally& tally) {
  using Own = Slots<kWidth, kDenseRun<F>>;
  constexpr int kRunsInFloat = 32;
  const bool maps =
      F::kOutputs > 0 && (!first || (math::kSinglePass<F> && task.passes.single_pass));
  const DenseLines<F>& lines = state.lines;
  // With copies, the compiler works out their constants once, outside the loop.
  const typename F::Params params = task.params;
  const math::PlanOf<F, float> plan = state.map_args.plan;
  const auto stand_in = static_cast<float>(task.launch.stand_in);
  const auto sweep = static_cast<int>(task.teams.sweep);
  math::RowRecord<F, float> recent;

  const auto work_on = [&](auto run) {
    math::RowRecord<F, float> part{};
    if constexpr (math::kReduces<F>) {
      if (first && run.used() > 0) part.state = F::reduce(params, plan, run);
    }
    if constexpr (F::kOutputs > 0) {
      if (maps) {
        F::map(params, plan, run);
        run.write(lines, task.launch.policy);
      }
    }
    part.counts = run.counts();
    if (first) {
      recent = merge(recent, part);
    } else {
      recent.counts.saturated += part.counts.saturated;
    }
  };

  for (int start = state.start; start < state.end;) {
    recent = {};
#pragma unroll 1
    for (int n = 0; n < kRunsInFloat && start < state.end; ++n, start += sweep) {
      DenseInputs<F, kWidth> inputs;
      const Own slots = inputs.slots =
          Own::of(start + lane_number() * kWidth, state.begin, state.end);
      inputs.kept = slots.load_mask(lines.of[lines.kMask]);
      // Padding is not even read.
      if (inputs.kept == 0) {
        if (maps) write_padding<F>(lines, slots);
        continue;
      }
      inputs.load(lines, stand_in);
      if (kHasWholeRuns<F> && inputs.used == Own::kAll) {
        work_on(DenseRun<F, kWidth, kHasWholeRuns<F>>(inputs, start, state.map_args.poison));
      } else {
        if (kHasWholeRuns<F>) mark_rare();
        work_on(DenseRun<F, kWidth, false>(inputs, start, state.map_args.poison));
      }
      if (maps) slots.store_flags(lines.of[lines.kValid], inputs.used);
      if (inputs.used != inputs.kept && first && task.launch.health != nullptr) {
        report_faults<F, Own>(task.launch, state.slice, slots.first, inputs.kept & ~inputs.used,
                              tally);
      }
    }
    if (first && task.passes.settles) {
      add_to_record<F>(recent, state);
    } else if (task.passes.maps_late && recent.counts.saturated > 0) {
      atomicAdd(tally.words + kernels::kSaturated,
                static_cast<unsigned long long>(recent.counts.saturated));
    }
  }
}

/// Merges the records of each team, and then finishes its row or leaves its chunk's record. The
/// whole block calls this.
template <class F>
__device__ __noinline__ void end_chunk(const Task<F, float>& task, int64_t item,
                                       WarpState<F>& state, SharedTally& tally) {
  const int warps = task.teams.size / kWarp, lane = lane_number();
  const auto wait_for_team = [&] { warps > 1 ? __syncthreads() : __syncwarp(); };
  wait_for_team();
  if (warp_number() % warps == 0) {
    WarpState<F>* team = &state;
    math::RowRecord<F, double> record = team[lane % warps].record;
    reduce<double>(record, warps);
    if (lane == 0) {
      const Slice& slice = state.slice;
      MapArgs<F, float> map_args{};
      if (slice.leads && task.chunks != nullptr) {
        task.chunks[item] = record;
      } else if (slice.leads) {
        Epilogue<F, float> epilogue(task);
        epilogue.settle(slice.number, slice.row, record, true, map_args);
        if (task.launch.pooled) merge_into(state.pool, epilogue.pool());
        tally.add(epilogue.tally());
      }
      for (int w = 0; w < warps; ++w) {
        team[w].map_args = map_args;
        if (map_args.dropped) team[w].lines.of[state.lines.kMask] = {};
      }
    }
  }
  wait_for_team();
}

template <class F>
__device__ __noinline__ void end_dense_block(const Task<F, float>& task, const WarpState<F>* states,
                                             const SharedTally& tally) {
  if (task.progress == nullptr && task.pool_count == 0) return;
  __syncthreads();
  if (task.stage == Stage::kReduce && task.pool_count > 0 && warp_number() == 0) {
    math::PoolRecord<F, double> pool = states[lane_number() % kWarps].pool;
    reduce<double>(pool, kWarps);
    if (threadIdx.x == 0) task.pools[blockIdx.x] = pool;
  }
  if (task.launch.health != nullptr && threadIdx.x == 0) task.progress->tally.add(tally.read());
  end_block(task);
}

/// On each SM. Three leave a thread 80 registers, with which these two would spill in their loops.
template <class F>
inline constexpr int kResidentBlocks =
    std::is_same_v<F, math::Stats> || std::is_same_v<F, math::Temperature> ? 2 : 3;

/// kWidth is 4 if all operands are float32, and 8 if some are half precision.
template <class F, int kWidth>
__global__ void __launch_bounds__(kBlock, kResidentBlocks<F>)
    dense_kernel(const __grid_constant__ Task<F, float> task) {
  __shared__ WarpState<F> states[kWarps];
  __shared__ SharedTally tally;
  WarpState<F>& state = states[warp_number()];
  if (lane_number() == 0) state.pool = {};
  if (threadIdx.x == 0) tally = {};
  const bool blank = begin_block(task);
  __syncthreads();
  const int64_t items = task.launch.geometry.rows * task.teams.chunks;
  share_out(items, task.teams.size, blockIdx.x, gridDim.x, [&](int64_t item, int member) {
    begin_chunk(task, item, member, blank, kWidth, state);
#pragma unroll 1
    for (bool first = task.stage == Stage::kReduce; state.map_args.wanted; first = false) {
      dense_pass<F, kWidth>(task, first, state, tally);
      if (!first || !task.passes.settles) break;
      end_chunk(task, item, state, tally);
    }
  });
  end_dense_block(task, states, tally);
}

}  // namespace rlguard::cuda
