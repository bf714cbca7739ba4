// How the blocks of any formula's kernel find their rows, and how they end.
#pragma once

#include "backends/cuda/epilogue.cuh"

namespace rlguard::cuda {

/// Calls `body(item, member)` with each of `count` items for a team of `size`. All threads of a
/// block make the same number of calls, the spare ones with an item past the end.
template <class Body>
__device__ __forceinline__ void share_out(int64_t count, int size, unsigned block, unsigned blocks,
                                          Body body) {
  const int64_t per_block = kBlock / size;
  const auto thread = static_cast<int>(threadIdx.x);
  for (int64_t first = block * per_block; first < count; first += blocks * per_block) {
    body(first + thread / size, thread % size);
  }
}

/// Every block reads all offsets, which costs less than a kernel to do it once. The whole block
/// calls this.
__device__ __noinline__ inline bool has_bad_offsets(const kernels::Geometry& geometry,
                                                    Progress* reports_to) {
  kernels::Tally tally = kernels::Tally::empty();
  for (int64_t i = threadIdx.x; i <= geometry.rows; i += kBlock) {
    if (kernels::is_good_offset(geometry.offsets, i, geometry.rows, geometry.length)) continue;
    tally.count_faults(math::kOutOfDomain, 1);
    tally.blame(i, kernels::Culprit::kOffsets, math::kOutOfDomain);
  }
  const bool found = __syncthreads_or(tally.words[kernels::kBad] > 0 ? 1 : 0) != 0;
  if (found && reports_to != nullptr) reports_to->tally.add(tally);
  return found;
}

/// The first thing that a block does. Says whether the call is wrong, so that nothing is kept.
template <class F, class T>
__device__ __forceinline__ bool begin_block(const Task<F, T>& task) {
  if (task.clears && threadIdx.x == 0) *task.progress = {};
  const kernels::Geometry& geometry = task.launch.geometry;
  const bool scans = task.stage == Stage::kReduce;
  const bool bad_offsets =
      geometry.unchecked_offsets && (scans || task.stage == Stage::kMap) &&
      has_bad_offsets(geometry, scans && blockIdx.x == 0 ? task.progress : nullptr);
  return bad_offsets || (task.launch.unchecked_count > 0 && task.progress->has_bad_flags != 0);
}

/// A spare item gets a slice with nothing to do. In a `blank` packed batch, row 0 has every
/// position.
__device__ __noinline__ inline void locate_slice(const kernels::Geometry& geometry,
                                                 const Teams& teams, int64_t item, int member,
                                                 bool blank, Slice& slice) {
  const bool real = item < geometry.rows * teams.chunks;
  const int64_t chunk = real && item >= geometry.rows ? item / geometry.rows : 0;
  const int64_t number = real ? item - chunk * geometry.rows : 0;
  const kernels::Span span = real && (!blank || geometry.offsets == nullptr)
                                 ? geometry.span(number)
                                 : kernels::Span{0, real && number == 0 ? geometry.length : 0};
  const int64_t length = teams.chunk_length(span.length);
  const int64_t begin = std::min(chunk * length, span.length);
  slice = {number,
           geometry.locate(number),
           span.begin,
           span.length,
           begin,
           std::min(begin + length, span.length),
           member,
           teams.size,
           real && member == 0,
           blank};
}

/// Block `block` of `blocks` does its share of kFinish or kPool.
template <class F, class T>
__device__ __noinline__ void finish_rows(const Task<F, T>& task, unsigned block, unsigned blocks,
                                         Epilogue<F, T>& epilogue) {
  const kernels::Geometry& geometry = task.launch.geometry;
  const int size = task.merge_team_size;
  const int64_t split_rows = task.chunks != nullptr ? geometry.rows : 0;
  share_out(split_rows, size, block, blocks, [&](int64_t item, int member) {
    Slice slice;
    locate_slice(geometry, {size, 1, 1}, item, member, false, slice);
    math::RowRecord<F, double> record{};
    for (int64_t chunk = member; chunk < task.teams.chunks; chunk += size) {
      merge_into(record, task.chunks[chunk * geometry.rows + slice.number]);
    }
    reduce<double>(record, size);
    if (!slice.leads) return;
    MapArgs<F, T> map_args{};
    epilogue.settle(slice.number, slice.row, record, true, map_args);
    if (task.row_map_args != nullptr) task.row_map_args[slice.number] = map_args;
  });
  if (task.launch.pooled) epilogue.finish_pool();
}

/// The last thing that a block does, once it has added its counts to the progress.
template <class F, class T>
__device__ __noinline__ void end_block(const Task<F, T>& task) {
  if (!(task.finishes || task.closes) || !task.progress->is_last_block()) return;
  if (task.finishes) {
    Epilogue<F, T> epilogue(task);
    finish_rows(task, 0, 1, epilogue);
    task.progress->tally.add(epilogue.tally());
    __syncthreads();
  }
  if (task.closes && threadIdx.x == 0) task.progress->close(task.launch);
}

}  // namespace rlguard::cuda
