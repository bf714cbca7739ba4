#include "rlguard/losses.h"

#include <cmath>

#include "rlguard/log_ratio.h"
#include "support/fixture.h"

namespace rlguard::test {
namespace {

using LogRatio = SubjectTest;
RLGUARD_ON_EVERY_SUBJECT(LogRatio);

TEST_P(LogRatio, TheClampPassesTheGradientOnItsBound) {
  const at::Tensor log_p = leaf(vec({0, 0, -20, -21}));
  const at::Tensor log_q = leaf(vec({-20, -21, 0, 0}));
  const Guarded out = masked_log_ratio(log_p, log_q);
  out.value.sum().backward();
  EXPECT_TRUE(equals(out.value, {20, 20, -20, -20}));
  EXPECT_TRUE(equals(log_p.grad(), {1, 0, 1, 0}));
  EXPECT_TRUE(equals(log_q.grad(), {-1, 0, -1, 0}));
  EXPECT_EQ(counts_of(out.health), (Counts{.kept = 4, .used = 4, .clamped = 2}));
}

TEST_P(LogRatio, ADifferenceThatOverflowsIsClampedOrSaturates) {
  const at::Tensor log_p = vec({3e38, -3e38});
  const Guarded clamped = masked_log_ratio(log_p, log_p.neg(), {}, {.clamp = 5});
  EXPECT_TRUE(equals(clamped.value, {5, -5}));
  EXPECT_EQ(counts_of(clamped.health), (Counts{.kept = 2, .used = 2, .clamped = 2}));
  const Guarded free = masked_log_ratio(log_p, log_p.neg(), {}, {.clamp = std::nullopt});
  EXPECT_TRUE(equals(free.value, {kFloatMax, -kFloatMax}));
  EXPECT_EQ(counts_of(free.health), (Counts{.kept = 2, .used = 2, .saturated = 2}));
}

TEST_P(LogRatio, AClampBeyondFloat32StillGivesFiniteValues) {
  const Guarded out = masked_log_ratio(vec({3e38}), vec({-3e38}), {}, {.clamp = 1e300});
  EXPECT_TRUE(equals(out.value, {kFloatMax}));
  EXPECT_EQ(counts_of(out.health), (Counts{.kept = 1, .used = 1, .saturated = 1}));
}

struct LossAndGradient : Loss {
  at::Tensor gradient;
};

LossAndGradient ppo(const at::Tensor& log_probs, const at::Tensor& old_log_probs,
                    const at::Tensor& advantages, const Mask& mask = {},
                    const PolicyLossOptions& options = {}) {
  const at::Tensor input = leaf(log_probs);
  const Loss loss = policy_loss(input, old_log_probs, advantages, mask, options);
  loss.value.sum().backward();
  return {loss, input.grad()};
}

using PolicyLoss = SubjectTest;
RLGUARD_ON_EVERY_SUBJECT(PolicyLoss);

TEST_P(PolicyLoss, NonfinitePaddingIsNotMultipliedByZero) {
  for (const double padding : {-kInf, kNan}) {
    const auto out = ppo(vec({-1, padding}), vec({-1.25, padding}), vec({1, 1}), vec({1, 0}));
    EXPECT_TRUE(near(out.value, {-1.2}));
    EXPECT_TRUE(equals(out.gradient, {0, 0}));
  }
}

TEST_P(PolicyLoss, FinitePaddingDoesNotOverflow) {
  const auto out =
      ppo(vec({-1, -1}), vec({-1.25, -121}), vec({1, 1}), vec({1, 0}), {.clip_high = 0.5});
  EXPECT_TRUE(near(out.value, {-1.2840254}));
  EXPECT_TRUE(near(out.gradient, {-1.2840254, 0}));
}

TEST_P(PolicyLoss, AMaskedWeightStaysOutOfTheGradient) {
  const auto out =
      ppo(vec({-1, -1}), vec({-1, -1}), vec({1, 1}), vec({1, 0}), {.weights = vec({1, kNan})});
  EXPECT_TRUE(equals(out.value, {-1}));
  EXPECT_TRUE(equals(out.gradient, {-1, 0}));
}

TEST_P(PolicyLoss, ARatioBeyondFloat16IsJustClipped) {
  const auto out = ppo(vec({-1, -1}, at::kHalf), vec({-13, -1}, at::kHalf), vec({1, 1}, at::kHalf));
  EXPECT_TRUE(near(out.value, {-1.1}));
  EXPECT_TRUE(equals(out.gradient, {0, -0.5}));
}

TEST_P(PolicyLoss, EachBranchOfTheClipAndItsMetrics) {
  const at::Tensor log_ratios = vec({0.5, 1.25, 2, 0.5, 2, 4, 4}).log();
  const auto out = ppo(log_ratios, vec(Values(7, 0)), vec({1, 1, 1, -1, -1, -1, 0}), {},
                       {.clip_high = 0.3, .dual_clip = 3, .reduction = "none"});
  EXPECT_TRUE(near(out.value, {-0.5, -1.25, -1.3, 0.8, 2, 3, 0}));
  EXPECT_TRUE(near(out.gradient, {-0.5, -1.25, 0, 0, 2, 0, 0}));
  const std::map<std::string, double> metrics = to_numbers(out.metrics);
  EXPECT_EQ(metrics.size(), 3);
  EXPECT_NEAR(metrics.at("pg_clipfrac"), 2.0 / 7, kFloatBound);
  EXPECT_NEAR(metrics.at("pg_clipfrac_lower"), 1.0 / 7, kFloatBound);
  EXPECT_NEAR(metrics.at("ppo_kl"), -std::log(20) / 7, kFloatBound);
}

TEST_P(PolicyLoss, TheClipPassesTheGradientOnItsBound) {
  const auto out = ppo(vec({-1, -1}), vec({-1, -1}), vec({1, -1}), {},
                       {.clip_low = 0, .clip_high = 0, .reduction = "sum"});
  EXPECT_TRUE(equals(out.gradient, {-1, 1}));
  EXPECT_TRUE(equals(out.metrics.at("pg_clipfrac"), {0}));
}

TEST_P(PolicyLoss, TheClampPassesTheGradientOnItsBound) {
  const auto out = ppo(vec({0, 0}), vec({-20, -500}), scalar(-1), {}, {.reduction = "none"});
  EXPECT_TRUE(near(out.value, {std::exp(20), std::exp(20)}));
  EXPECT_TRUE(near(out.gradient, {std::exp(20), 0}));
  EXPECT_TRUE(near(out.metrics.at("ppo_kl"), {-20}));
  EXPECT_EQ(counts_of(out.health), (Counts{.kept = 2, .used = 2, .clamped = 1}));
}

TEST_P(PolicyLoss, WithoutTheClampARatioMayPassThroughOverflow) {
  const auto out = ppo(vec({0, 0, 0, 0}), vec({-100, -100, -1e30, -1e30}), vec({-1e-30, -1, 0, 1}),
                       {}, {.reduction = "none", .clamp = std::nullopt});
  const double bound = kFloatBound + 0x1p-18;  // With half an ulp of the log-ratio.
  EXPECT_TRUE(near(out.value, {1e-30 * std::exp(100), kFloatMax, 0, -1.2}, bound));
  EXPECT_TRUE(near(out.gradient, {1e-30 * std::exp(100), 0, 0, 0}, bound));
  EXPECT_EQ(counts_of(out.health), (Counts{.kept = 4, .used = 4, .saturated = 1}));
}

TEST_P(PolicyLoss, AMeanThatFitsIsReachedThoughASumDoesNot) {
  const at::Tensor zeros = vec({0, 0, 0, 0});
  const PolicyLossOptions doubled{.weights = scalar(2)};
  const auto mean = ppo(zeros, zeros, vec({3e38, 3e38, -3e38, 0}), {}, doubled);
  EXPECT_TRUE(near(mean.value, {-1.5e38}));
  EXPECT_TRUE(near(mean.gradient, {-1.5e38, -1.5e38, 1.5e38, 0}));
  const auto sum = ppo(zeros, zeros, scalar(3e38), {}, {.reduction = "sum"});
  EXPECT_TRUE(equals(sum.value, {-kFloatMax}));
  EXPECT_TRUE(equals(sum.gradient, {0, 0, 0, 0}));
  EXPECT_EQ(counts_of(sum.health), (Counts{.kept = 4, .used = 4, .saturated = 1}));
}

TEST_P(PolicyLoss, AVectorOfAdvantagesIsPerRowEvenOnSquareData) {
  const at::Tensor zeros = mat({{0, 0}, {0, 0}});
  const PolicyLossOptions none{.reduction = "none"};
  EXPECT_TRUE(equals(ppo(zeros, zeros, vec({1, 2}), {}, none).value, {-1, -1, -2, -2}));
  EXPECT_TRUE(equals(ppo(zeros, zeros, mat({{1, 2}}), {}, none).value, {-1, -2, -1, -2}));
  EXPECT_TRUE(equals(ppo(zeros, zeros, vec({3}), {}, none).value, {-3, -3, -3, -3}));
}

// On policy, with these advantages, the tokens' losses are the given numbers.
class Reduction : public SubjectTest {
 protected:
  static LossAndGradient reduce(const at::Tensor& losses, const Mask& mask,
                                const PolicyLossOptions& options) {
    const at::Tensor zeros = losses.new_zeros(losses.sizes());
    return ppo(zeros, zeros, losses.neg(), mask, options);
  }
};
RLGUARD_ON_EVERY_SUBJECT(Reduction);

TEST_P(Reduction, AnEmptyRowIsNoRow) {
  const at::Tensor losses = mat({{1, 3}, {5, 7}, {8, 9}});
  const at::Tensor mask = mat({{1, 1}, {0, 0}, {1, 0}});
  const std::pair<const char*, double> expected[] = {
      {"token_mean", 4}, {"seq_mean_token_mean", 5}, {"seq_mean_token_sum", 6}, {"sum", 12},
      {"token-mean", 4}, {"seq-mean-token-mean", 5}, {"seq-mean-token-sum", 6}};
  for (const auto& [reduction, value] : expected) {
    EXPECT_TRUE(near(reduce(losses, mask, {.reduction = reduction}).value, {value})) << reduction;
  }
}

TEST_P(Reduction, SmallTermsAreNotLostBehindALargeOne) {
  // Each small term is just under half an ulp of the first, so a running float32 sum drops it.
  constexpr double kSmall = 0x1.fp-25;
  Values terms(4096, kSmall);
  terms[0] = 1;
  const double mean = (1 + 4095 * kSmall) / 4096;
  EXPECT_TRUE(near(reduce(vec(terms), {}, {}).value, {mean}));
  const Loss out = policy_loss(vec(Values(4096)), vec(terms), scalar(1));
  EXPECT_TRUE(near(out.metrics.at("ppo_kl"), {mean}));
}

TEST_P(Reduction, MicroBatchesAddUpToTheWholeBatch) {
  const at::Tensor losses = mat({{6, 0, 0, 0}, {1, 1, 1, 1}, {9, 9, 9, 9}});
  const at::Tensor mask = mat({{1, 0, 0, 0}, {1, 1, 1, 1}, {0, 0, 0, 0}});
  const std::pair<const char*, double> counts[] = {
      {"token_mean", 5}, {"seq_mean_token_mean", 2}, {"seq_mean_token_sum", 2}};
  for (const auto& [reduction, count] : counts) {
    const auto whole = reduce(losses, mask, {.reduction = reduction});
    for (const NumberOrTensor& denominator : std::vector<NumberOrTensor>{
             count, scalar(count), vec({count}, at::kLong), mat({{count}}, at::kDouble)}) {
      at::Tensor total = scalar(0);
      for (int64_t row = 0; row < 3; ++row) {
        const auto part = reduce(losses.narrow(0, row, 1), mask.narrow(0, row, 1),
                                 {.reduction = reduction, .denominator = denominator});
        total = total.add(part.value);
        EXPECT_EQ(part.value.scalar_type(), at::kFloat);
        EXPECT_TRUE(near(part.gradient, values_of(whole.gradient[row]))) << reduction;
      }
      EXPECT_TRUE(near(total, values_of(whole.value))) << reduction;
    }
  }
}

TEST_P(Reduction, ADenominatorLeavesTheMetricsAlone) {
  const Loss out = policy_loss(vec({0, 0}), vec({-1, 0}), scalar(1), {}, {.denominator = 100.0});
  EXPECT_TRUE(near(out.metrics.at("pg_clipfrac"), {0.5}));
  EXPECT_TRUE(near(out.metrics.at("ppo_kl"), {-0.5}));
}

TEST_P(Reduction, ADenominatorOfZeroGivesZero) {
  for (const NumberOrTensor& zero : std::vector<NumberOrTensor>{0.0, scalar(0, at::kLong)}) {
    const auto out = reduce(vec({1, 3}), {}, {.denominator = zero});
    EXPECT_TRUE(equals(out.value, {0}));
    EXPECT_TRUE(equals(out.gradient, {0, 0}));
    EXPECT_EQ(counts_of(out.health), (Counts{.kept = 2, .used = 2}));
  }
}

TEST_P(Reduction, ATinyDenominatorSaturatesOnlyWhatDoesNotFit) {
  const auto fits = reduce(vec({1e-17}), {}, {.denominator = 1e-37});
  EXPECT_TRUE(near(fits.value, {1e20}));
  EXPECT_TRUE(near(fits.gradient, {1e20}));
  const auto too_large = reduce(vec({100}), {}, {.denominator = 1e-37});
  EXPECT_TRUE(equals(too_large.value, {kFloatMax}));
  EXPECT_TRUE(equals(too_large.gradient, {0}));
  EXPECT_EQ(counts_of(too_large.health).saturated, 1);
}

TEST_P(Reduction, ABadDenominatorInATensorIsOneBadValue) {
  const std::pair<double, int64_t Counts::*> faults[] = {{kNan, &Counts::nan},
                                                         {kInf, &Counts::pos_inf},
                                                         {-kInf, &Counts::neg_inf},
                                                         {-1, &Counts::out_of_domain},
                                                         {1e-40, &Counts::out_of_domain}};
  const at::Tensor losses = vec({1, 3, 5});
  const at::Tensor mask = vec({1, 1, 0});
  for (const auto& [value, counter] : faults) {
    SCOPED_TRACE(value);
    PolicyLossOptions options{.denominator = scalar(value), .on_nonfinite = "skip"};
    const auto skipped = reduce(losses, mask, options);
    EXPECT_TRUE(equals(skipped.value, {0}));
    EXPECT_TRUE(equals(skipped.gradient, {0, 0, 0}));
    EXPECT_EQ(counts_of(skipped.health).*counter, 1);
    EXPECT_EQ(counts_of(skipped.health).bad(), 1);
    EXPECT_TRUE(contains(skipped.health.str(), "policy_loss: denominator is "));

    options.on_nonfinite = "propagate";
    const auto propagated = reduce(losses, mask, options);
    EXPECT_TRUE(equals(propagated.value, {kNan}));
    EXPECT_TRUE(equals(propagated.gradient, {kNan, kNan, 0}));

    options.on_nonfinite = "raise";
    EXPECT_THROW(reduce(losses, mask, options), NonFiniteError);
  }
}

}  // namespace
}  // namespace rlguard::test
