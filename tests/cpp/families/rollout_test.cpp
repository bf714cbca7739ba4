#include "rlguard/rollout.h"

#include <cmath>

#include "support/fixture.h"

namespace rlguard::test {
namespace {

at::Tensor metric(const RolloutCorrection& out, const std::string& key) {
  return out.metrics.at("rollout_corr/rollout_" + key);
}

RolloutCorrection correct(const at::Tensor& log_ratios, const RolloutCorrectionOptions& options) {
  return rollout_correction(log_ratios, log_ratios.new_zeros(log_ratios.sizes()), {}, options);
}

using Correction = SubjectTest;
RLGUARD_ON_EVERY_SUBJECT(Correction);

TEST_P(Correction, CapFloorAndBand) {
  const at::Tensor y = vec({0.125, 0.75, 1.5, 4}).log();
  EXPECT_TRUE(near(correct(y, {}).value, {0.125, 0.75, 1.5, 2}));
  EXPECT_TRUE(near(correct(y, {.cap = std::nullopt, .floor = 0.5}).value, {0.5, 0.75, 1.5, 4}));
  const RolloutCorrection banded = correct(y, {.band = {{0.5, 5}}});
  EXPECT_TRUE(near(banded.value, {0, 0.75, 1.5, 4}));
  EXPECT_TRUE(equals(banded.valid, {1, 1, 1, 1}));
  EXPECT_TRUE(near(metric(banded, "is_oob_ratio"), {0.25}));
}

TEST_P(Correction, ABoundItselfIsInside) {
  const at::Tensor y = vec({0, 1});
  EXPECT_TRUE(equals(correct(y, {.band = {{1, 2}}}).value, {1, 0}));
  EXPECT_TRUE(equals(correct(y, {.band = {{0.5, 1}}}).value, {1, 0}));
  EXPECT_TRUE(equals(correct(y, {.reject = {{"token_k2", 0.5}}}).valid, {1, 1}));
}

TEST_P(Correction, NormalizesOverTokensOrOverRows) {
  const at::Tensor y = mat({{0.5, 1}, {1.5, 1}}).log();
  const at::Tensor zeros = mat({{0, 0}, {0, 0}});
  const at::Tensor mask = mat({{1, 0}, {1, 1}});
  const RolloutCorrection rows = rollout_correction(mat({{1.5, 1}, {2, 0.5}}).log(), zeros, mask,
                                                    {.level = "sequence", .normalize = true});
  EXPECT_TRUE(near(rows.value, {1.2, 0, 0.8, 0.8}));
  EXPECT_TRUE(near(metric(rows, "is_batch_norm_factor"), {1.25}));
  const RolloutCorrection tokens =
      rollout_correction(y, zeros, mask, {.cap = 1, .normalize = true});
  EXPECT_TRUE(near(tokens.value, {0.6, 0, 1.2, 1.2}));
}

TEST_P(Correction, AVanishingMeanWeightIsNoDivisor) {
  const RolloutCorrection out = correct(vec({-19, -19}), {.normalize = true});
  EXPECT_TRUE(near(out.value, {std::exp(-19), std::exp(-19)}));
  EXPECT_TRUE(near(metric(out, "is_eff_sample_size"), {1}));
}

TEST_P(Correction, EachRejectionRule) {
  // By row, k2 is {0, 0}, {0.5, 0.5}, {0.125, 0.125}, {0, 2} and {0.5, 0.5};
  // k3 is {0, 0}, {0.72, 0.37}, {0.15, 0.15}, {0, 1.14} and {0.72, 0.72}.
  const at::Tensor y = mat({{0, 0}, {1, -1}, {0.5, 0.5}, {0, -2}, {1, 1}});
  const std::pair<RejectionRule, Values> cases[] = {
      {{"token_k1", 2}, {1, 1, 0, 0, 1, 1, 1, 0, 0, 0}},
      {{"token_k1", 3, 0.5}, {1, 1, 0, 1, 1, 1, 1, 0, 0, 0}},
      {{"token_k2", 0.4}, {1, 1, 0, 0, 1, 1, 1, 0, 0, 0}},
      {{"token_k3", 0.4}, {1, 1, 0, 1, 1, 1, 1, 0, 0, 0}},
      {{"seq_sum_k1", 2}, {1, 1, 1, 1, 0, 0, 0, 0, 0, 0}},
      {{"seq_sum_k1", 8, 0.3}, {1, 1, 1, 1, 1, 1, 1, 1, 0, 0}},
      {{"seq_sum_k2", 0.9}, {1, 1, 0, 0, 1, 1, 0, 0, 0, 0}},
      {{"seq_sum_k3", 1.2}, {1, 1, 1, 1, 1, 1, 1, 1, 0, 0}},
      {{"seq_mean_k1", 2}, {1, 1, 1, 1, 1, 1, 0, 0, 0, 0}},
      {{"seq_mean_k2", 0.9}, {1, 1, 1, 1, 1, 1, 0, 0, 1, 1}},
      {{"seq_mean_k3", 0.55}, {1, 1, 1, 1, 1, 1, 0, 0, 0, 0}},
      {{"seq_max_k2", 1.5}, {1, 1, 1, 1, 1, 1, 0, 0, 1, 1}},
      {{"seq_max_k3", 0.6}, {1, 1, 0, 0, 1, 1, 0, 0, 0, 0}}};
  const RolloutCorrection plain = correct(y, {});
  for (const auto& [rule, valid] : cases) {
    SCOPED_TRACE(rule.name);
    const RolloutCorrection out = correct(y, {.reject = {rule}});
    EXPECT_TRUE(equals(out.valid, valid));
    const at::Tensor dropped = from_values(valid).view({5, 2}).eq(0);
    EXPECT_TRUE(near(metric(out, "rs_masked_fraction"), {dropped.sum().item<double>() / 10}));
    EXPECT_TRUE(
        near(metric(out, "rs_seq_masked_fraction"), {dropped.any(1).sum().item<double>() / 5}));
    EXPECT_TRUE(near(out.value, values_of(plain.value)));
    EXPECT_EQ(counts_of(out.health), counts_of(plain.health));
  }
}

TEST_P(Correction, TheVetoSeesPastTheClamp) {
  const RolloutCorrection out = correct(mat({{0, -30}, {0, -22}}), {.veto = std::exp(-25)});
  EXPECT_TRUE(equals(out.valid, {0, 0, 1, 1}));
  EXPECT_TRUE(near(out.value, {1, std::exp(-20), 1, std::exp(-20)}));
  EXPECT_TRUE(equals(metric(out, "is_veto_fraction"), {0.5}));
  EXPECT_TRUE(equals(metric(out, "is_catastrophic_token_fraction"), {0.25}));
  EXPECT_EQ(counts_of(out.health), (Counts{.kept = 4, .used = 4, .clamped = 2}));
}

using Drift = SubjectTest;
RLGUARD_ON_EVERY_SUBJECT(Drift);

TEST_P(Drift, AResponseOfNanLeavesTheMetricsOfTheOthers) {
  const at::Tensor log_probs = mat({{-1, -2}, {-0.5, -3}, {-1, -1}});
  const at::Tensor rollout = mat({{-1.25, -1.5}, {-0.75, -2}, {kNan, kNan}});
  const RolloutMetrics out = rollout_metrics(log_probs, rollout);
  const RolloutMetrics good = rollout_metrics(log_probs.slice(0, 0, 2), rollout.slice(0, 0, 2));
  for (const auto& [key, value] : to_numbers(good.metrics)) {
    const bool counts_faults = key.starts_with("rollout_corr/nonfinite");
    EXPECT_TRUE(near(out.metrics.at(key), {counts_faults ? 1.0 / 3 : value})) << key;
  }
  EXPECT_EQ(counts_of(out.health), (Counts{.kept = 6, .used = 4, .nan = 2, .empty_rows = 1}));
  EXPECT_TRUE(contains(out.health.str(), "rollout_metrics: rollout_log_probs[2, 0] is nan"));
}

TEST_P(Drift, AnEmptyRowIsNoResponse) {
  const at::Tensor log_probs = mat({{-1, -3}, {0, 0}});
  const RolloutMetrics out = rollout_metrics(log_probs, log_probs, mat({{1, 1}, {0, 0}}));
  EXPECT_TRUE(near(out.metrics.at("rollout_corr/training_ppl"), {7.389056}));
}

TEST_P(Drift, EqualLogProbsShowNone) {
  const at::Tensor log_probs = place(normal({3, 100}, 1).abs().neg().to(at::kFloat));
  const Metrics metrics = rollout_metrics(log_probs, log_probs).metrics;
  for (const char* key : {"kl", "k3_kl", "chi2_token", "chi2_seq", "log_ppl_abs_diff"}) {
    EXPECT_TRUE(equals(metrics.at(std::string("rollout_corr/") + key), {0})) << key;
  }
  EXPECT_TRUE(equals(metrics.at("training/rollout_probs_diff_max"), {0}));
  EXPECT_TRUE(near(metrics.at("training/rollout_actor_probs_pearson_corr"), {1}));
}

}  // namespace
}  // namespace rlguard::test
