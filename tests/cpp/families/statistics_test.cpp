#include "rlguard/statistics.h"

#include <cmath>

#include "rlguard/running_stats.h"
#include "support/fixture.h"

namespace rlguard::test {
namespace {

using Statistics = SubjectTest;
RLGUARD_ON_EVERY_SUBJECT(Statistics);

TEST_P(Statistics, AHalfPrecisionSumDoesNotOverflow) {
  EXPECT_TRUE(equals(masked_mean(vec(Values(7000, 10), at::kHalf)).value, {10}));
}

TEST_P(Statistics, ABroadcastMaskCountsEveryPositionItKeeps) {
  EXPECT_TRUE(equals(masked_mean(mat({{1, 1, 1, 1}}), mat({{1}})).value, {1}));
}

TEST_P(Statistics, MaskedNanStaysOutOfTheGradient) {
  const at::Tensor x = leaf(vec({1, 2, kNan}));
  const Stats stats = masked_stats(x, vec({1, 1, 0}));
  stats.var.backward();
  EXPECT_TRUE(near(stats.var, {0.5}));
  EXPECT_TRUE(near(x.grad(), {-1, 1, 0}));
}

TEST_P(Statistics, TooFewValuesHaveNoVariance) {
  const at::Tensor x = leaf(vec({1, 5}));
  const Stats stats = masked_stats(x, {}, {.correction = 2});
  stats.var.add(stats.std).backward();
  EXPECT_TRUE(equals(stats.var, {0}));
  EXPECT_TRUE(equals(stats.std, {0}));
  EXPECT_TRUE(equals(x.grad(), {0, 0}));
}

TEST_P(Statistics, EachResultSaturatesOnItsOwn) {
  const at::Tensor x = leaf(vec({3e38, 1e38}));
  const Stats stats = masked_stats(x);
  stats.sum.backward({}, /*retain_graph=*/true);
  stats.var.backward({}, /*retain_graph=*/true);
  EXPECT_TRUE(equals(x.grad(), {0, 0}));
  stats.std.backward();
  EXPECT_TRUE(near(x.grad(), {M_SQRT1_2, -M_SQRT1_2}));
  EXPECT_TRUE(equals(stats.sum, {kFloatMax}));
  EXPECT_TRUE(equals(stats.var, {kFloatMax}));
  EXPECT_TRUE(near(stats.mean, {2e38}));
  EXPECT_TRUE(near(stats.std, {M_SQRT2 * 1e38}));
  EXPECT_EQ(counts_of(stats.health), (Counts{.kept = 2, .used = 2, .saturated = 2}));
}

TEST_P(Statistics, AMeanOfTheLargestValueDoesNotSaturate) {
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble}) {
    const double largest = limits_of(dtype).largest;
    const Reduced out = masked_mean(vec(Values(7, largest), dtype));
    EXPECT_TRUE(near(out.value, {largest})) << dtype;
    EXPECT_EQ(counts_of(out.health), (Counts{.kept = 7, .used = 7})) << dtype;
  }
}

TEST_P(Statistics, ASumMayPassThroughOverflow) {
  const Stats stats = masked_stats(vec({kDoubleMax, kDoubleMax, -kDoubleMax, -1e308}, at::kDouble));
  EXPECT_TRUE(near(stats.sum, {kDoubleMax - 1e308}, kDoubleBound));
}

TEST_P(Statistics, OneOutlierAnywhereInALongRowCostsNoAccuracy) {
  for (const int64_t index : {0, 1, 600, 4100, 8999}) {
    const at::Tensor x = normal({9000}, 1).mul(0.01).add(1000).to(at::kFloat);
    x[index].fill_(-1e5);
    const Stats stats = masked_stats(place(x));
    EXPECT_TRUE(near(stats.mean, values_of(x.to(at::kDouble).mean()))) << index;
    EXPECT_TRUE(near(stats.var, values_of(x.to(at::kDouble).var()))) << index;
  }
}

TEST_P(Statistics, EveryHalfPrecisionPatternIsReadExactly) {
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16}) {
    Values patterns(65'536);
    for (size_t i = 0; i < patterns.size(); ++i) patterns[i] = static_cast<double>(i) - 32'768;
    const at::Tensor x = vec(patterns, at::kShort).view(dtype);
    Counts counts{.kept = 65'536};
    Values finite = values_of(x);
    for (double& value : finite) {
      counts.nan += std::isnan(value) ? 1 : 0;
      counts.used += std::isfinite(value) ? 1 : 0;
      value = std::isfinite(value) ? value : 0;
    }
    counts.pos_inf = counts.neg_inf = 1;
    // Having seen nothing, a RunningStats returns its input.
    const Guarded out = RunningStats({}, {.device = subject().device}).normalize(x);
    EXPECT_TRUE(equals(out.value, finite)) << dtype;
    EXPECT_EQ(counts_of(out.health), counts) << dtype;
  }
}

TEST_P(Statistics, PearsonOfALineIsOneAndNoMore) {
  const at::Tensor x = place(normal({1000}, 1).to(at::kFloat));
  for (const double slope : {0x1p-100, 3.0, -7.0, -0x1p100}) {
    const at::Tensor r = pearson(x, x.mul(slope)).value;
    EXPECT_TRUE(near(r, {slope > 0 ? 1.0 : -1.0})) << slope;
    EXPECT_LE(std::abs(r.item<double>()), 1) << slope;
  }
}

TEST_P(Statistics, PearsonOfAConstantIsZeroWithZeroGradient) {
  const at::Tensor constant = leaf(vec({0.1, 0.1, 0.1, 9}));
  const at::Tensor varying = leaf(vec({1, 2, 4, kNan}));
  for (const Reduced& out : {pearson(constant, varying), pearson(varying, constant)}) {
    out.value.backward();
    EXPECT_TRUE(equals(out.value, {0}));
    EXPECT_TRUE(equals(constant.grad(), {0, 0, 0, 0}));
    EXPECT_TRUE(equals(varying.grad(), {0, 0, 0, 0}));
  }
}

class Running : public SubjectTest {
 protected:
  RunningStats fresh(at::IntArrayRef shape = {}, at::ScalarType dtype = at::kDouble) const {
    return RunningStats(shape, {.device = subject().device, .dtype = dtype});
  }

  static void expect_moments_of(const RunningStats& stats, const at::Tensor& rows, double bound) {
    const at::Tensor x = rows.cpu().to(at::kDouble);
    EXPECT_TRUE(equals(stats.count(), Values(x[0].numel(), static_cast<double>(x.size(0)))));
    EXPECT_TRUE(near(stats.mean(), values_of(x.mean(0)), bound));
    EXPECT_TRUE(near(stats.var(), values_of(x.sub(x[0]).var({0}, /*unbiased=*/false)), bound));
  }
};
RLGUARD_ON_EVERY_SUBJECT(Running);

TEST_P(Running, StartsAtZeroAndIsUpdatedInPlace) {
  RunningStats stats = fresh({2});
  const at::Tensor mean = stats.mean();
  for (const at::Tensor& state : {stats.count(), mean, stats.var()}) {
    EXPECT_TRUE(equals(state, {0, 0}));
  }
  stats.update(leaf(vec({3, 4})));
  EXPECT_TRUE(equals(mean, {3, 4}));
  EXPECT_FALSE(stats.mean().requires_grad());
}

TEST_P(Running, UnevenBatchesAddUpToTheWhole) {
  const at::Tensor x = place(normal({60, 2, 3}, 1).add_(5));
  for (const at::ScalarType dtype : {at::kDouble, at::kFloat}) {
    RunningStats stats = fresh({2, 3}, dtype);
    stats.update(x[0]);
    stats.update(x.slice(0, 1, 1));
    stats.update(x.slice(0, 1, 12));
    stats.update(x.slice(0, 12).view({6, 8, 2, 3}));
    EXPECT_EQ(stats.mean().scalar_type(), dtype);
    expect_moments_of(stats, x, dtype == at::kDouble ? kDoubleBound : kFloatBound);
  }
}

TEST_P(Running, KeepsATinySpreadOnALargeOffset) {
  const at::Tensor x = place(normal({400}, 2).mul_(0.01).add_(1e4).to(at::kFloat));
  RunningStats stats = fresh();
  for (const at::Tensor& batch : x.split(40)) stats.update(batch);
  expect_moments_of(stats, x, kFloatBound);
}

TEST_P(Running, EqualValuesNeverGainAVariance) {
  RunningStats stats = fresh();
  for (const int size : {3, 7, 1, 49}) stats.update(vec(Values(size, 0.1), at::kDouble));
  EXPECT_TRUE(equals(stats.mean(), {0.1}));
  EXPECT_TRUE(equals(stats.var(), {0}));
}

TEST_P(Running, MergingEqualsSeeingBothStreams) {
  const at::Tensor x = place(normal({30, 4}, 3).add_(5));
  RunningStats left = fresh({4});
  RunningStats right = fresh({4});
  RunningStats all = fresh({4});
  left.update(x.slice(0, 0, 7));
  right.update(x.slice(0, 7));
  for (const RunningStats& part : {fresh({4}), left, fresh({4}), right}) all.merge(part);
  expect_moments_of(all, x, kDoubleBound);
  expect_moments_of(right, x.slice(0, 7), kDoubleBound);
  all.merge(all);
  expect_moments_of(all, x.repeat({2, 1}), kDoubleBound);
}

TEST_P(Running, HugeValuesDoNotPoisonIt) {
  RunningStats high = fresh();
  RunningStats low = fresh();
  high.update(scalar(kDoubleMax, at::kDouble));
  low.update(scalar(-kDoubleMax, at::kDouble));
  high.merge(low);
  EXPECT_TRUE(equals(high.mean(), {0}));
  EXPECT_TRUE(equals(high.var(), {kDoubleMax}));
  EXPECT_TRUE(near(high.normalize(scalar(1e154, at::kDouble)).value,
                   {1e154 / std::sqrt(kDoubleMax)}, kDoubleBound));
}

TEST_P(Running, ABadValueIsSkippedForItsOwnElement) {
  const at::Tensor x = mat({{1, 10}, {kNan, 20}, {3, 60}});
  RunningStats by_element = fresh({2});
  by_element.update(x);
  EXPECT_TRUE(equals(by_element.count(), {2, 3}));
  EXPECT_TRUE(near(by_element.mean(), {2, 30}));
  RunningStats by_row = fresh({2});
  by_row.update(x, {}, {"skip_row"});
  EXPECT_TRUE(equals(by_row.count(), {2, 2}));
  EXPECT_TRUE(near(by_row.mean(), {2, 35}));
}

TEST_P(Running, ARefusedUpdateChangesNothing) {
  RunningStats stats = fresh();
  stats.update(vec({1, 3}));
  EXPECT_THROW(stats.update(vec({5, kNan}), {}, {"raise"}), NonFiniteError);
  EXPECT_THROW(stats.update(vec({5, 7}), {}, {"propagate"}), c10::ValueError);
  expect_moments_of(stats, vec({1, 3}), 0);
}

TEST_P(Running, ACopyHasAStateOfItsOwn) {
  RunningStats stats = fresh();
  stats.update(vec({1, 3}));
  const RunningStats constructed = stats;
  RunningStats assigned = fresh({5});
  assigned = stats;
  stats.update(vec({100}));
  expect_moments_of(constructed, vec({1, 3}), 0);
  expect_moments_of(assigned, vec({1, 3}), 0);
}

TEST_P(Running, BackwardUsesTheStateThatForwardSaw) {
  RunningStats stats = fresh();
  stats.update(vec({-2, 2}));
  const at::Tensor x = leaf(vec({1, 6, 7}));
  const at::Tensor value = stats.normalize(x, {}, {.eps = 0, .clip = 3}).value;
  stats.update(vec({-100, 100}));
  value.sum().backward();
  EXPECT_TRUE(near(value, {0.5, 3, 3}));
  EXPECT_TRUE(near(x.grad(), {0.5, 0.5, 0}));
}

}  // namespace
}  // namespace rlguard::test
