// Tensors travel in a kernel's parameters, and each has a range of the grid's blocks.
#include "backends/cuda/lists.h"

#include "backends/common/summary.h"
#include "backends/common/tensor_list.h"
#include "backends/cuda/enqueue.cuh"
#include "backends/cuda/reduce.cuh"
#include "backends/cuda/vector.cuh"

namespace rlguard::cuda {
namespace {

using kernels::Flat;
using math::Magnitudes;

/// What a block loads at a time.
constexpr int64_t kSweepBytes = Strip<float, kBlock>::kSpan * sizeof(float);

/// As many tensors as fit in 4 KB.
struct Table {
  static constexpr int kCapacity = 160;

  void* data[kCapacity];
  int64_t counts[kCapacity];
  int first_block[kCapacity + 1];
  DType dtypes[kCapacity];
  int size;
  int sweeps;  ///< Of each block; few enough for float32 to add up.

  int blocks() const { return first_block[size]; }
};

/// Calls `use(table, index of its first tensor)` until all are covered.
template <class Use>
void each_table(std::span<const Flat> all, int64_t most_sweeps, Use use) {
  for (size_t first = 0; first < all.size(); first += Table::kCapacity) {
    const auto tensors = all.subspan(first, std::min<size_t>(Table::kCapacity, all.size() - first));
    int64_t bytes = 0;
    for (const Flat& tensor : tensors) bytes += tensor.count * kernels::size_of(tensor.dtype);
    Table table{.size = static_cast<int>(tensors.size()),
                .sweeps = static_cast<int>(
                    std::clamp<int64_t>(bytes / (2 * kMaxBlocks * kSweepBytes), 1, most_sweeps))};
    for (int k = 0; k < table.size; ++k) {
      const Flat& tensor = tensors[k];
      const int64_t size = kernels::size_of(tensor.dtype);
      table.data[k] = tensor.data;
      table.counts[k] = tensor.count;
      table.dtypes[k] = tensor.dtype;
      const int64_t blocks = divide_up((tensor.count + misalignment(tensor.data, size)) * size,
                                       table.sweeps * kSweepBytes);
      table.first_block[k + 1] =
          table.first_block[k] + static_cast<int>(std::max<int64_t>(blocks, 1));
    }
    use(table, first);
  }
}

/// Calls `work(strip, origin)` for this block's part of its tensor, whose position 0 is aligned and
/// has the index `origin`.
template <class Work>
__device__ __forceinline__ void on_own_part(const Table& table, Work work) {
  int k = 0;
  for (int end = table.size; end - k > 1;) {
    const int middle = (k + end) / 2;
    (table.first_block[middle] <= static_cast<int>(blockIdx.x) ? k : end) = middle;
  }
  const auto as = [&]<class Stored>(Stored) {
    const int64_t length = int64_t{table.sweeps} * Strip<Stored, kBlock>::kSpan;
    const int64_t origin = (static_cast<int>(blockIdx.x) - table.first_block[k]) * length -
                           misalignment(table.data[k], sizeof(Stored));
    work(Strip<Stored, kBlock>{static_cast<Stored*>(table.data[k]) + origin,
                               static_cast<int>(std::max<int64_t>(-origin, 0)),
                               static_cast<int>(std::min(table.counts[k] - origin, length)),
                               static_cast<int>(threadIdx.x)},
         origin);
  };
  switch (table.dtypes[k]) {
    case DType::kFloat16:
      return as(Float16Bits{});
    case DType::kBFloat16:
      return as(BFloat16Bits{});
    case DType::kFloat32:
      return as(float{});
    default:
      return as(double{});
  }
}

/// It is rare, so it reads this thread's values of a sweep again.
template <class Part>
__device__ __noinline__ void count_faults(const Part part, int64_t origin, int start,
                                          Magnitudes& found) {
#pragma unroll 1
  for (int i = 0; i < Part::kValues; ++i) {
    const int position = part.position(start, i);
    const double x = part.exists(position) ? convert<double>(part.data[position]) : 0;
    if (!math::is_finite(x)) found.count_fault(x, origin + position);
  }
}

template <class Part>
__device__ __forceinline__ void scan_part(const Part part, int64_t origin, Magnitudes& found) {
  using T = typename Part::Real;
  T first = 0, second = 0, nonzero = 0, squares = 0, unit = math::unit_for(T(0));
  int peak_start = 0;
#pragma unroll 1
  for (int start = 0; start < part.end; start += Part::kSpan) {
    T x[Part::kValues];
    part.load(start, 0, x);
    T probe = 0;
#pragma unroll
    for (const T value : x) probe += value * 0;
    if (!(probe == 0)) {
      count_faults(part, origin, start, found);
#pragma unroll
      for (T& value : x) value = math::only(math::is_finite(value), value);
    }
    const T before = first;
#pragma unroll
    for (const T value : x) {
      math::rank_magnitude(math::abs(value), first, second);
      nonzero += value != 0 ? 1 : 0;
    }
    if (first > before) peak_start = start;
    const T ratio = math::unit_for(first) * math::unit_for(unit);
    unit = math::unit_for(first);
    T sums[4] = {};
#pragma unroll
    for (int i = 0; i < Part::kValues; ++i) sums[i % 4] += (x[i] * unit) * (x[i] * unit);
    squares = squares * ratio * ratio + ((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  found.peak = first;
  // A smaller peak loses in the merge, whatever its sign and index.
  if (reduce_lanes(first, kWarp, [](T a, T b) { return math::max(a, b); }) == first && first > 0) {
    T x[Part::kValues];
    part.load(peak_start, 0, x);
    int slot = 0;
    T peak = 0;
#pragma unroll
    for (int i = Part::kValues - 1; i >= 0; --i) {
      slot = math::abs(x[i]) == first ? i : slot;
      peak = math::abs(x[i]) == first ? x[i] : peak;
    }
    found.peak = peak;
    found.peak_index = static_cast<double>(origin + part.position(peak_start, slot));
  }
  found.runner_up = second;
  found.nonzero = nonzero;
  found.set_energy(squares, unit);
}

__global__ void __launch_bounds__(kBlock, 4)
    norm_kernel(const __grid_constant__ Table table, Magnitudes* parts) {
  Magnitudes found{};
  on_own_part(table, [&](auto part, int64_t origin) { scan_part(part, origin, found); });
  reduce<double>(found, kBlock);
  if (threadIdx.x == 0) parts[blockIdx.x] = found;
}

/// A block for each tensor.
__global__ void __launch_bounds__(kBlock)
    merge_kernel(const __grid_constant__ Table table, const Magnitudes* parts,
                 Magnitudes* results) {
  Magnitudes found{};
  for (int i = table.first_block[blockIdx.x] + static_cast<int>(threadIdx.x);
       i < table.first_block[blockIdx.x + 1]; i += kBlock) {
    found = merge(found, parts[i]);
  }
  reduce<double>(found, kBlock);
  if (threadIdx.x == 0) results[blockIdx.x] = found;
}

__global__ void __launch_bounds__(kBlock)
    summary_kernel(const __grid_constant__ kernels::Summary summary) {
  Magnitudes all{};
  for (int64_t k = threadIdx.x; k < summary.count; k += kBlock) all = merge(all, summary.take(k));
  reduce<double>(all, kBlock);
  if (threadIdx.x == 0) summary.finish(all);
}

template <class Part>
__device__ __forceinline__ void rescale_part(const Part part, typename Part::Real root) {
#pragma unroll 1
  for (int start = 0; start < part.end; start += Part::kSpan) {
    typename Part::Real x[Part::kValues];
    part.load(start, 0, x);
#pragma unroll
    for (auto& value : x) value = math::rescaled(value, root);
    part.store(start, x);
  }
}

__global__ void __launch_bounds__(kBlock, 3)
    rescale_kernel(const __grid_constant__ Table table, const double* root) {
  if (*root != 1)
    on_own_part(table, [&](auto part, int64_t /*origin*/) { rescale_part(part, *root); });
}

}  // namespace

void scan_norms(const kernels::NormScan& list, kernels::Services& services) {
  each_table(list.tensors, /*most_sweeps=*/32, [&](const Table& table, size_t first) {
    Magnitudes* parts = nullptr;
    borrow(services, Room{parts, table.blocks()});
    enqueue(norm_kernel, {table.blocks()}, services.stream(), table, parts);
    enqueue(merge_kernel, {table.size}, services.stream(), table, parts, list.results + first);
  });
}

void summarize(const kernels::Summary& summary, kernels::Services& services) {
  enqueue(summary_kernel, {1}, services.stream(), summary);
}

void rescale(const kernels::Rescaling& list, kernels::Services& services) {
  each_table(list.tensors, /*most_sweeps=*/8, [&](const Table& table, size_t /*first*/) {
    enqueue(rescale_kernel, {table.blocks()}, services.stream(), table, list.root);
  });
}

}  // namespace rlguard::cuda
