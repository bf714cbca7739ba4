// Each main operation beside its naive LibTorch formula, called from C++.
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/stack.h>
#include <benchmark/benchmark.h>
#include <rlguard/rlguard.h>

#include <climits>
#include <cstdio>
#include <string>
#include <vector>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "naive_formulas.h"

namespace {

using naive::Tensor;
using naive::Tensors;

struct Shape {
  int64_t rows;
  int64_t width;
};

struct Batch {
  explicit Batch(Shape shape) {
    at::manual_seed(0);
    const std::vector sizes{shape.rows, shape.width};
    x = at::randn(sizes) + 0.5;
    log_probs = -0.5 - 4 * at::rand(sizes);
    // On a grid, so that no ratio is within rounding of a clip bound, where the gradient jumps.
    old_log_probs = log_probs + (32 * at::randn(sizes) + 8).round() / 256;
    const Tensor lengths = at::linspace(0.54, 1, shape.rows) * shape.width;  // 23% padding.
    mask = at::arange(shape.width) < lengths.unsqueeze(1);
  }

  Tensor x;
  Tensor log_probs;
  Tensor old_log_probs;
  Tensor mask;
};

using Side = Tensors (*)(const Batch&);

struct Workload {
  std::string name;
  Shape shape;
  Side guarded;
  Side naive;
};

Tensors guarded_ppo(const Batch& b) {
  const Tensor log_probs = b.log_probs.detach().requires_grad_();
  const auto loss = rlguard::policy_loss(log_probs, b.old_log_probs, b.x, b.mask);
  loss.value.backward();
  return {loss.value, loss.metrics.at("pg_clipfrac"), loss.metrics.at("ppo_kl"), log_probs.grad()};
}

Tensors naive_ppo(const Batch& b) {
  const Tensor log_probs = b.log_probs.detach().requires_grad_();
  Tensors results = naive::policy_loss(log_probs, b.old_log_probs, b.x, b.mask);
  results.front().backward();
  results.push_back(log_probs.grad());
  return results;
}

/// A loss of the log-probs, and its gradient.
template <Tensor (*kLoss)(const Tensor&, const Batch&)>
Tensors with_gradient(const Batch& b) {
  const Tensor x = b.log_probs.detach().requires_grad_();
  const Tensor loss = kLoss(x, b);
  loss.backward();
  return {loss, x.grad()};
}

#define LOSS(formula) \
  with_gradient<+[](const Tensor& x, [[maybe_unused]] const Batch& b) { return formula; }>

Tensor guarded_log_probs(const Tensor& logits) {
  const auto scored =
      rlguard::token_log_probs(logits, logits.new_zeros({logits.size(0)}, at::kLong));
  return (scored.value + scored.entropy).sum();
}

std::vector<Workload> workloads() {
  constexpr Shape kLogits{64, 151'936};
  constexpr Shape kTokens{512, 8192};
  return {
      {"ppo_forward_backward", kTokens, guarded_ppo, naive_ppo},
      {"ppo_forward_backward", {8, 1024}, guarded_ppo, naive_ppo},
      {"cispo_forward_backward", kTokens,
       LOSS(rlguard::policy_loss(x, b.old_log_probs, b.x, b.mask, {.kind = "cispo"}).value),
       LOSS(naive::cispo(x, b.old_log_probs, b.x, b.mask))},
      {"k3_forward_backward", kTokens, LOSS(rlguard::kl_estimate(x, b.old_log_probs, b.mask).value),
       LOSS(naive::k3(x, b.old_log_probs, b.mask))},
      {"value_loss_forward_backward", kTokens,
       LOSS(rlguard::value_loss(x, b.old_log_probs, b.x, b.mask, {.clip = 0.2}).value),
       LOSS(naive::value_loss(x, b.old_log_probs, b.x, b.mask))},
      {"aggregate_forward_backward", kTokens, LOSS(rlguard::aggregate(x, b.mask).value),
       LOSS(naive::masked_mean(x, b.mask, b.mask.count_nonzero()))},
      {"token_log_probs_forward_backward", kLogits, LOSS(guarded_log_probs(x)),
       LOSS(naive::token_log_probs(x))},
      {"categorical_kl_forward_backward", kLogits,
       LOSS(rlguard::categorical_kl(x, b.x).value.sum()), LOSS(naive::categorical_kl(x, b.x))},
      {"discounted_returns", kTokens,
       [](const Batch& b) {
         return Tensors{rlguard::discounted_returns(b.x, {}, {.gamma = 0.99}).value};
       },
       [](const Batch& b) { return Tensors{naive::discounted_returns(b.x, 0.99)}; }},
      {"scan_tensors", kTokens,
       [](const Batch& b) {
         return Tensors{rlguard::scan_tensors({b.x, b.log_probs}).norm.to(at::kFloat)};
       },
       [](const Batch& b) {
         return Tensors{at::stack({b.x.square().sum(), b.log_probs.square().sum()}).sqrt()};
       }},
      {"masked_stats", kTokens,
       [](const Batch& b) {
         const auto stats = rlguard::masked_stats(b.x, b.mask);
         return Tensors{stats.mean, stats.var, stats.min, stats.max};
       },
       [](const Batch& b) { return naive::masked_stats(b.x, b.mask); }},
      {"masked_mean", kTokens,
       [](const Batch& b) { return Tensors{rlguard::masked_mean(b.x, b.mask).value}; },
       [](const Batch& b) {
         return Tensors{naive::masked_mean(b.x, b.mask, b.mask.count_nonzero())};
       }},
      {"whiten", kTokens,
       [](const Batch& b) { return Tensors{rlguard::whiten(b.x, b.mask).value}; },
       [](const Batch& b) { return Tensors{naive::whiten(b.x, b.mask)}; }},
      {"masked_log_ratio", kTokens,
       [](const Batch& b) {
         return Tensors{rlguard::masked_log_ratio(b.log_probs, b.old_log_probs, b.mask).value};
       },
       [](const Batch& b) {
         return Tensors{naive::masked_log_ratio(b.log_probs, b.old_log_probs, b.mask)};
       }},
      {"l2_normalize", kTokens,
       [](const Batch& b) { return Tensors{rlguard::l2_normalize(b.x, b.mask).value}; },
       [](const Batch& b) { return Tensors{naive::l2_normalize(b.x, b.mask)}; }},
      {"pearson", kTokens,
       [](const Batch& b) {
         return Tensors{rlguard::pearson(b.log_probs, b.old_log_probs, b.mask).value};
       },
       [](const Batch& b) {
         return Tensors{naive::pearson(b.log_probs, b.old_log_probs, b.mask)};
       }},
      {"group_normalize",
       {512, 8},
       [](const Batch& b) {
         return Tensors{rlguard::group_normalize(b.x.flatten(), b.x.size(1)).value};
       },
       [](const Batch& b) { return Tensors{naive::group_normalize(b.x.flatten(), b.x.size(1))}; }},
      {"apply_temperature", kLogits,
       [](const Batch& b) { return Tensors{rlguard::apply_temperature(b.x, 0.7).value}; },
       [](const Batch& b) { return Tensors{b.x / 0.7}; }},
  };
}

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

void register_side(const Workload& workload, const std::string& side_name, Side side) {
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
