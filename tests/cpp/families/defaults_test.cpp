// Calls with default options, by a user who never reads `health`.
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <atomic>
#include <thread>

#include "rlguard/rlguard.h"
#include "support/fixture.h"

namespace rlguard::test {
namespace {

using Defaults = SubjectTest;
RLGUARD_ON_EVERY_SUBJECT(Defaults);

TEST_P(Defaults, ADeadPolicyIsReportedAndThenStopped) {
  const at::Tensor logits = leaf(place(at::full({2, 3, 5}, kNan))),
                   healthy = place(at::zeros({2, 3, 5})),
                   tokens = place(at::zeros({2, 3}, at::kLong));
  std::vector<std::string> warnings;
  int steps = 0;
  const std::string message = message_of<FaultError>([&] {
    while (++steps <= 300) {
      const TokenLogProbs reference = token_log_probs(healthy, tokens);
      const TokenLogProbs out = token_log_probs(logits, tokens);
      policy_loss(out.value, reference.value, vec({1, -1}), out.valid).value.backward();
      std::ranges::move(take_warnings(), std::back_inserter(warnings));
    }
  });
  EXPECT_EQ(steps, 100);
  EXPECT_TRUE(contains(message, "token_log_probs: logits[0, 0, 0] is nan"));
  EXPECT_TRUE(contains(message, "go back to a checkpoint"));
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_TRUE(contains(warnings[0], "token_log_probs: logits[0, 0, 0] is nan"));
}

TEST_P(Defaults, AFewBadValuesAreReportedOnceAndNeverStopTheRun) {
  set_max_bad_calls(2);
  const at::Tensor zeros = vec({0, 0, 0});
  for (int i = 0; i < 5; ++i) value_loss(vec({1, kNan, 2}), zeros, zeros);
  const std::vector<std::string> warnings = take_warnings();
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_TRUE(contains(warnings[0], "value_loss: values[1] is nan"));
}

TEST_P(Defaults, AnExplicitSkipStaysSilent) {
  set_max_bad_calls(2);
  for (int i = 0; i < 5; ++i)
    EXPECT_TRUE(equals(masked_mean(vec({kNan}), {}, {.on_nonfinite = "skip"}).value, {0}));
  EXPECT_TRUE(take_warnings().empty());
}

TEST_P(Defaults, AMeanOfNothingButBadValuesIsNan) {
  const at::Tensor x = leaf(vec({kNan, kNan}));
  const at::Tensor mean = masked_mean(x).value;
  mean.backward();
  EXPECT_TRUE(equals(mean, {kNan}));
  EXPECT_TRUE(equals(x.grad(), {0, 0}));
  EXPECT_TRUE(equals(masked_mean(x, vec({0, 0})).value, {0}));
  EXPECT_TRUE(equals(aggregate(x, {}, {.denominator = 5.0}).value, {0}));
  const RolloutMetrics drift = rollout_metrics(mat({{-1, -2}}), mat({{kNan, kNan}}));
  EXPECT_TRUE(equals(drift.metrics.at("rollout_corr/kl"), {kNan}));
}

TEST_P(Defaults, ABadDenominatorCostsTheWholeCall) {
  set_max_bad_calls(2);
  const auto step = [&] {
    const at::Tensor x = leaf(vec({1, 2}));
    const at::Tensor loss = aggregate(x, {}, {.denominator = scalar(kNan)}).value;
    loss.backward();
    EXPECT_TRUE(equals(loss, {kNan}));
    EXPECT_TRUE(equals(x.grad(), {0, 0}));
    take_warnings();
  };
  step();
  EXPECT_TRUE(contains(message_of<FaultError>(step), "aggregate: denominator is nan"));
}

TEST_P(Defaults, AReferenceAndATemperatureGetTheirGradients) {
  const at::Tensor reference = leaf(vec({-2})), temperature = leaf(scalar(2));
  kl_estimate(vec({-1}), reference, {}, {.kind = "k2"}).value.backward();
  EXPECT_TRUE(equals(reference.grad(), {-1}));
  token_log_probs(vec({1, 3}), scalar(0, at::kLong), {}, {.temperature = temperature})
      .value.backward();
  EXPECT_TRUE(near(temperature.grad(), {0.3655293}));
}

TEST_P(Defaults, AServersStandInIsNoLogProb) {
  const RolloutCorrection out = rollout_correction(mat({{-1, -1}}), mat({{-1, -9999}}));
  EXPECT_TRUE(equals(out.value, {1, 0}));
  EXPECT_EQ(counts_of(out.health), (Counts{.kept = 2, .used = 1, .neg_inf = 1}));
}

using GuardedThreads = Guarding;

TEST_F(GuardedThreads, ShareOneStreakAndOneOfThemIsStopped) {
  const at::Tensor dead = from_values({kNan});
  masked_mean(dead);
  EXPECT_EQ(take_warnings().size(), 1);
  std::atomic<int> stops = 0;
  std::vector<std::jthread> threads;
  threads.reserve(3);
  for (int thread = 0; thread < 3; ++thread) {
    threads.emplace_back([&] {
      for (int i = 0; i < 33; ++i) {
        const std::string message = message_of<FaultError>([&] { masked_mean(dead); });
        stops += contains(message, "100 calls in a row") ? 1 : 0;
      }
    });
  }
  threads.clear();
  EXPECT_EQ(stops, 1);
}

}  // namespace
}  // namespace rlguard::test
