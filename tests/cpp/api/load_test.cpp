// Callers on many threads at once, and batches that are too large for the caches.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <thread>

#include "laws/harness.h"
#include "rlguard/rlguard.h"

namespace rlguard::test {
namespace {

constexpr int kCallers = 6;

template <class Body>
void on_threads(Body body) {
  std::vector<std::jthread> threads;
  threads.reserve(kCallers);
  for (int caller = 0; caller < kCallers; ++caller) threads.emplace_back(body, caller);
}

TEST(Load, ConcurrentCallersGetTheBitsOfALoneOne) {
  const std::vector<Operation>& all = operations();
  std::vector<Call> calls;
  std::vector<Outcome> alone;
  for (const Operation& operation : all) {
    Call& call = calls.emplace_back(ordinary_call(operation, {40, 1001}));
    plant(operation, call, 0, 2, 1, kNan);
    alone.push_back(evaluate(operation, placed(call, at::kCPU)));
  }
  on_threads([&](int caller) {
    for (size_t turn = 0; turn < all.size(); ++turn) {
      const size_t k = (turn + caller / 2 * size_t{7}) % all.size();
      EXPECT_TRUE(identical(evaluate(all[k], placed(calls[k], at::kCPU)), alone[k]))
          << all[k].label();
    }
  });
}

TEST(Load, ASentinelAndAMonitorLoseNothingThatThreadsGiveThem) {
  const at::Tensor x = from_values({1, 2, 3, 4, kNan});
  Sentinel sentinel({x}, {.reporter = [](const std::string& /*message*/) {}});
  Monitor monitor({.reporter = [](const std::string& /*message*/) {}});
  on_threads([&](int caller) {
    for (int turn = 0; turn < 50; ++turn) {
      sentinel.observe({{"layer" + std::to_string(caller + turn), x}});
      monitor.record("mean", masked_mean(x).health);
    }
  });
  EXPECT_EQ(counts_of(sentinel.check().health).nan, 50 * kCallers);
  EXPECT_EQ(monitor.step().at("rlguard/mean/nan"), 50 * kCallers);
}

/// Large results are written past the caches, by code that small ones never reach.
TEST(Load, ALargeBatchEqualsItsRowsTakenAFewAtATime) {
  const at::Tensor x = normal({264, 8192}, 1).to(at::kFloat), y = x.roll(1, 1).mul(0.1).add(x);
  x[3][17].fill_(kNan);
  x[200][5000].fill_(3e38);
  const at::Tensor mask =
      at::arange(8192).lt(at::arange(264).unsqueeze(1).mul(977).remainder(9000));
  for (const char* policy : {"skip", "skip_row", "propagate"}) {
    const auto results = [&](int64_t first, int64_t count) {
      const at::Tensor a = leaf(x.narrow(0, first, count)), b = y.narrow(0, first, count),
                       m = mask.narrow(0, first, count);
      const at::Tensor loss =
          policy_loss(a, b, b, m, {.reduction = "none", .on_nonfinite = policy}).value;
      loss.backward(b);
      return at::cat({loss, a.grad(), masked_log_ratio(a, b, m, {.on_nonfinite = policy}).value,
                      whiten(a, m, {.dim = 1, .on_nonfinite = policy}).value,
                      apply_temperature(a, 0.5, {policy}).value},
                     1)
          .detach();
    };
    const at::Tensor whole = results(0, 264);
    for (int64_t first = 0; first < 264; first += 88)
      EXPECT_TRUE(same_bits(whole.narrow(0, first, 88), results(first, 88))) << policy;
  }
}

}  // namespace
}  // namespace rlguard::test
