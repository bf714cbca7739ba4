// Tensors travel in a kernel's parameters, and each has a range of the grid's blocks.
#include "cuda/lists.h"

#include "cuda/enqueue.cuh"
#include "cuda/memory.cuh"
#include "cuda/reduce.cuh"
#include "kernels/tensor_list.h"

namespace rlguard::cuda {
namespace {

using kernels::Flat;
using math::Magnitudes;

/// The packs that a thread loads before it looks at any.
constexpr int kPacks = 4;
constexpr int64_t kSweep = int64_t{kBlock} * kPacks * kPack;

/// As many tensors as fit in 4 KB.
struct Table {
  static constexpr int kCapacity = 160;

  void* data[kCapacity];
  int64_t counts[kCapacity];
  int first_block[kCapacity + 1];
  DType dtypes[kCapacity];
  int size;

  int blocks() const { return first_block[size]; }
};

/// Calls `use(table, index of its first tensor)` until all are covered.
template <class Use>
void each_table(std::span<const Flat> tensors, Use use) {
  for (size_t first = 0; first < tensors.size(); first += Table::kCapacity) {
    Table table{};
    table.size = static_cast<int>(std::min<size_t>(Table::kCapacity, tensors.size() - first));
    for (int k = 0; k < table.size; ++k) {
      const Flat& tensor = tensors[first + k];
      table.data[k] = tensor.data;
      table.counts[k] = tensor.count;
      table.dtypes[k] = tensor.dtype;
      const int64_t blocks = std::clamp<int64_t>(tensor.count / (8 * kSweep), 1, kMaxBlocks);
      table.first_block[k + 1] = table.first_block[k] + static_cast<int>(blocks);
    }
    use(table, first);
  }
}

/// A thread's share of its block's tensor, in rising order.
template <class Stored>
class Share {
 public:
  using Real = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

  __device__ __forceinline__ Share(const Table& table, int k)
      : line_{table.data[k], 0, 1},
        count_(table.counts[k]),
        start_((static_cast<int>(blockIdx.x) - table.first_block[k]) * kSweep +
               int64_t{threadIdx.x} * kPack),
        stride_((table.first_block[k + 1] - table.first_block[k]) * kSweep) {}

  __device__ __forceinline__ bool done() const { return start_ >= count_; }
  __device__ __forceinline__ void advance() { start_ += stride_; }
  __device__ __forceinline__ int64_t position(int pack) const {
    return start_ + int64_t{pack} * kBlock * kPack;
  }

  /// Zeros stand for what lies past the end.
  __device__ __forceinline__ Pack<Real> load(int pack) const {
    return load_as<Stored, Real>(line_, stretch(pack));
  }
  __device__ __forceinline__ void store(int pack, const Pack<Real>& values) const {
    store_as<Stored>(line_, stretch(pack), values);
  }

 private:
  __device__ __forceinline__ Stretch stretch(int pack) const {
    const int64_t left = count_ - position(pack);
    return {position(pack), static_cast<int>(left < kPack ? left : kPack), nullptr};
  }

  Line line_;
  int64_t count_, start_, stride_;
};

/// Calls `work(share)` for the tensor of this block.
template <class Work>
__device__ __forceinline__ void on_own_tensor(const Table& table, Work work) {
  int k = 0;
  for (int end = table.size; end - k > 1;) {
    const int middle = (k + end) / 2;
    (table.first_block[middle] <= static_cast<int>(blockIdx.x) ? k : end) = middle;
  }
  switch (table.dtypes[k]) {
    case DType::kFloat16:
      return work(Share<Float16Bits>(table, k));
    case DType::kBFloat16:
      return work(Share<BFloat16Bits>(table, k));
    case DType::kFloat32:
      return work(Share<float>(table, k));
    default:
      return work(Share<double>(table, k));
  }
}

template <class Stored>
__device__ __forceinline__ Magnitudes survey_share(Share<Stored> share) {
  using T = typename Share<Stored>::Real;
  Magnitudes found{};
  T peak = 0, first = 0, second = 0, unit = math::unit_for(T(0));
  int64_t peak_index = 0, nonzero = 0;
  double squares = 0;
  for (; !share.done(); share.advance()) {
    Pack<T> packs[kPacks];
    math::repeat<kPacks>([&](int p) { packs[p] = share.load(p); });
    math::repeat<kPacks * kPack>([&](int i) {
      T& x = packs[i / kPack].at[i % kPack];
      const int64_t index = share.position(i / kPack) + i % kPack;
      if (!math::is_finite(x)) found.count_fault(std::exchange(x, T(0)), index);
      if (math::abs(x) > first) {
        peak = x;
        peak_index = index;
      }
      math::rank_magnitude(math::abs(x), first, second);
      nonzero += x != 0;
    });
    if (const T smaller = math::unit_for(first); smaller != unit) {
      const double ratio = double{smaller} / unit;
      squares *= ratio * ratio;
      unit = smaller;
    }
    T sum = 0;
    math::repeat<kPacks * kPack>([&](int i) {
      const T x = packs[i / kPack].at[i % kPack] * unit;
      sum += x * x;
    });
    squares += sum;
  }
  found.peak = peak;
  found.runner_up = second;
  found.peak_index = static_cast<double>(peak_index);
  found.nonzero = static_cast<double>(nonzero);
  found.set_energy(squares, unit);
  return found;
}

__global__ void __launch_bounds__(kBlock)
    survey_kernel(const __grid_constant__ Table table, Magnitudes* parts) {
  Magnitudes found{};
  on_own_tensor(table, [&](auto share) { found = survey_share(share); });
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

template <class Stored>
__device__ __forceinline__ void rescale_share(Share<Stored> share, double root) {
  using T = typename Share<Stored>::Real;
  for (; !share.done(); share.advance()) {
    Pack<T> packs[kPacks];
    math::repeat<kPacks>([&](int p) { packs[p] = share.load(p); });
    math::repeat<kPacks>([&](int p) {
      for (T& x : packs[p].at) x = math::rescaled(x, static_cast<T>(root));
      share.store(p, packs[p]);
    });
  }
}

__global__ void __launch_bounds__(kBlock)
    rescale_kernel(const __grid_constant__ Table table, const double* root) {
  if (*root != 1) on_own_tensor(table, [&](auto share) { rescale_share(share, *root); });
}

}  // namespace

void survey(const kernels::Survey& list, kernels::Services& services) {
  each_table(list.tensors, [&](const Table& table, size_t first) {
    auto* parts = scratch<Magnitudes>(services, true, table.blocks());
    enqueue(survey_kernel, table.blocks(), services.stream(), table, parts);
    enqueue(merge_kernel, table.size, services.stream(), table, parts, list.results + first);
  });
}

void rescale(const kernels::Rescaling& list, kernels::Services& services) {
  each_table(list.tensors, [&](const Table& table, size_t /*first*/) {
    enqueue(rescale_kernel, table.blocks(), services.stream(), table, list.root);
  });
}

}  // namespace rlguard::cuda
