// Checks that the two sides of each workload agree, and times them.
#include <ATen/Parallel.h>
#include <benchmark/benchmark.h>

#include <climits>
#include <cstdio>
#include <string>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "naive_workloads.h"

namespace {

using namespace bench;

bool sides_agree(const Workload& workload) {
  const Batch batch(workload.shape);
  const Tensors actual = workload.guarded(batch);
  const Tensors expected = workload.naive(batch);
  for (size_t i = 0; i < expected.size(); ++i) {
    const double tolerance = 1e-4 * expected[i].abs().max().item<double>();
    if (!actual.at(i).allclose(expected[i], /*rtol=*/0, tolerance)) return false;
  }
  return true;
}

void register_side(const Workload& workload, const std::string& side_name, const Side& side) {
  const Shape shape = workload.shape;
  const std::string name = workload.name + "/" + std::to_string(shape.rows) + "x" +
                           std::to_string(shape.width) + "/" + side_name;
  const auto measure = [shape, side](benchmark::State& state) {
    const Batch batch(shape);
    side(batch);  // Grows the heap before the clock starts.
    for ([[maybe_unused]] auto iteration : state) side(batch);
    state.SetItemsProcessed(state.iterations() * batch.x.numel());
  };
  benchmark::RegisterBenchmark(name.c_str(), measure)->UseRealTime()->Unit(benchmark::kMicrosecond);
}

/// Page faults on fresh outputs can cost several times a kernel, and would flatter the side that
/// allocates less.
void keep_freed_memory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT_MAX);
#endif
}

}  // namespace

int main(int argc, char** argv) {
  keep_freed_memory();
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  benchmark::AddCustomContext("torch threads", std::to_string(at::get_num_threads()));

  for (const Workload& workload : workloads()) {
    if (!sides_agree(workload)) {
      std::fprintf(stderr, "%s: rlguard and the naive formula disagree\n", workload.name.c_str());
      return 1;
    }
    register_side(workload, "rlguard", workload.guarded);
    register_side(workload, "naive", workload.naive);
  }
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
  return 0;
}
