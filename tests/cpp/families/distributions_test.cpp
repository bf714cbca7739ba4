// Quantiles, histograms, and the targets of distributional critics.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bucketize.h>

#include "rlguard/advantages.h"
#include "rlguard/densities.h"
#include "rlguard/statistics.h"
#include "support/fixture.h"

namespace rlguard::test {
namespace {

using Distributions = SubjectTest;
RLGUARD_ON_EVERY_SUBJECT(Distributions);

TEST_P(Distributions, AQuantileTakesNeitherPaddingNorAnInfinityForData) {
  const at::Tensor x = vec({1, 2, 3, kInf, 0}), mask = vec({1, 1, 1, 1, 0}, at::kBool);
  const Reduced median = masked_quantile(x, 0.5, mask);
  EXPECT_TRUE(equals(median.value, {2}));
  EXPECT_EQ(counts_of(median.health), (Counts{.kept = 4, .used = 3, .pos_inf = 1}));
  EXPECT_TRUE(near(masked_quantile(x, from_values({1, 0.125, 0}), mask).value, {3, 1.25, 1}));
  for (const double q : {-0.1, 1.5, kNan})
    EXPECT_TRUE(
        contains(message_of<c10::ValueError>([&] { masked_quantile(x, q); }), "q must be from 0"));
}

TEST_P(Distributions, AGaussiansScaleMayUnderflow) {
  EXPECT_TRUE(near(normal_log_prob(vec({3}), 3.0, -110.0).value, {109.081061}));
}

TEST_P(Distributions, AMaskOfSamplesServesASum) {
  const Guarded out = normal_entropy(mat({{0, 1}, {kNan, 0}, {kNan, 0}}), vec({1, 1, 0}, at::kBool),
                                     {.sum_last_dim = true});
  EXPECT_TRUE(near(out.value, {3.8378770664, kNan, 0}));
  EXPECT_TRUE(equals(out.valid, {1, 0, 0}));
}

TEST_P(Distributions, AHistogramCountsTheUsedValuesAndMergesByAddition) {
  const at::Tensor edges = at::arange(-20, 21, at::kDouble).div(8);
  for (const at::ScalarType dtype : kFloatingTypes) {
    const at::Tensor x = normal({6, 700}, 1).mul(16).round().div(16).to(dtype);
    x[1][5].fill_(kNan);
    x[4][0].fill_(-kInf);
    const at::Tensor mask = normal({6, 700}, 2).lt(1);
    const at::Tensor used = x.masked_select(mask.logical_and(x.isfinite())).to(at::kDouble);
    const at::Tensor expected = at::bucketize(used, edges, false, true).bincount({}, 42);
    const auto part = [&](int64_t first, int64_t end) {
      return masked_histogram(place(x.slice(0, first, end)), edges,
                              place(mask.slice(0, first, end)))
          .value;
    };
    EXPECT_TRUE(same_bits(part(0, 6).cpu(), expected));
    EXPECT_TRUE(same_bits((part(0, 2) + part(2, 6) + part(6, 6)).cpu(), expected));
  }
  for (const Values& wrong : {Values{}, {1, 1}, {0, kNan}}) {
    EXPECT_TRUE(contains(
        message_of<c10::ValueError>([&] { masked_histogram(vec({1}), from_values(wrong)); }),
        "masked_histogram: edges must"));
  }
}

TEST_P(Distributions, TwoHotKeepsTheMeanAndStopsAtTheEnds) {
  const Guarded out = two_hot(vec({0.25, -1, 1, kFloatMax, -7, kNan, 0}), -1, 1, 3,
                              vec({1, 1, 1, 1, 1, 1, 0}, at::kBool));
  EXPECT_TRUE(
      equals(out.value, {0, 0.75, 0.25, 1, 0, 0, 0, 0, 1, 0, 0, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0}));
  EXPECT_TRUE(equals(out.valid, {1, 1, 1, 1, 1, 0, 0}));
  EXPECT_TRUE(contains(out.health.str(), "two_hot: x[5] is nan; 1 of 6"));
}

TEST_P(Distributions, AProjectionEqualsTheSumOfTriangles) {
  for (const int64_t atoms : {2, 51, 600}) {
    const at::Tensor probs = normal({3, 7, atoms}, 1).softmax(-1).to(at::kFloat);
    // Some moved atoms land exactly on others, where the usual formula loses their mass.
    const at::Tensor rewards = normal({3, 7}, 2).mul(4).round(),
                     discounts = normal({3, 7}, 3).gt(-1);
    const double step = 20.0 / static_cast<double>(atoms - 1);
    const at::Tensor z = at::arange(atoms, at::kDouble).mul(step).sub(10);
    const at::Tensor moved = (rewards.unsqueeze(-1) + discounts.unsqueeze(-1) * z).clamp(-10, 10);
    const at::Tensor expected =
        ((1 - (moved.unsqueeze(-1) - z).abs() / step).clamp_min(0) * probs.unsqueeze(-1)).sum(-2);
    const Guarded out = categorical_projection(place(probs), place(rewards.to(at::kFloat)),
                                               place(discounts), -10, 10);
    EXPECT_LT(out.value.cpu().sub(expected).abs().max().item<double>(), 1e-5);
  }
}

TEST_P(Distributions, ABadValueCostsAProjectionItsRow) {
  const at::Tensor probs = mat({{0.5, 0.5}, {-0.5, 1.5}, {0.5, 0.5}}), rewards = vec({0, 0, kInf});
  const Guarded out = categorical_projection(probs, rewards, 0.5, 0, 1);
  EXPECT_TRUE(equals(out.value, {0.75, 0.25, 0, 0, 0, 0}));
  EXPECT_TRUE(equals(out.valid, {1, 0, 0}));
  EXPECT_TRUE(contains(out.health.str(), "probs[1, 0] is out of domain"));
  EXPECT_TRUE(equals(categorical_projection(probs, rewards, 0.5, 0, 1, {}, {"propagate"}).value,
                     {0.75, 0.25, kNan, kNan, kNan, kNan}));
}

}  // namespace
}  // namespace rlguard::test
