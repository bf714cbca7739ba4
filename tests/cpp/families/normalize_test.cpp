#include "rlguard/normalize.h"

#include <ATen/Context.h>

#include "support/fixture.h"

namespace rlguard::test {
namespace {

using Normalize = SubjectTest;
RLGUARD_ON_EVERY_SUBJECT(Normalize);

TEST_P(Normalize, L2OfAZeroVectorIsZeroWithZeroGradient) {
  const at::Tensor x = leaf(vec({0, 0, 0}, at::kHalf));
  const Guarded out = l2_normalize(x);
  out.value.sum().backward();
  EXPECT_TRUE(equals(out.value, {0, 0, 0}));
  EXPECT_TRUE(equals(x.grad(), {0, 0, 0}));
  EXPECT_EQ(counts_of(out.health), (Counts{.kept = 3, .used = 3}));
}

TEST_P(Normalize, L2SurvivesSquaresThatDoNotFit) {
  EXPECT_TRUE(near(l2_normalize(vec({2e19, 2e19})).value, {0.7071068, 0.7071068}));
  EXPECT_TRUE(near(l2_normalize(vec({3 * 0x1p-149, -4 * 0x1p-149})).value, {0.6, -0.8}));
  EXPECT_TRUE(near(l2_normalize(vec({3 * 0x1p-1074, -4 * 0x1p-1074}, at::kDouble)).value,
                   {0.6, -0.8}, kDoubleBound));
  EXPECT_TRUE(near(l2_normalize(vec(Values(4, kDoubleMax), at::kDouble)).value, Values(4, 0.5),
                   kDoubleBound));
}

TEST_P(Normalize, WhitenOfOneValueIsZero) {
  EXPECT_TRUE(equals(whiten(vec({2.5})).value, {0}));
  EXPECT_TRUE(equals(whiten(vec({2.5}), {}, {.eps = 0}).value, {0}));
  EXPECT_TRUE(equals(whiten(vec({2.5}), {}, {.center = false}).value, {2.5}));
}

TEST_P(Normalize, WhitenPutsEpsUnderTheRoot) {
  EXPECT_TRUE(near(whiten(vec({1, 3, 5}), {}, {.eps = 12}).value, {-0.5, 0, 0.5}));
}

TEST_P(Normalize, WhitenHonoursAnEpsBelowFloat32) {
  EXPECT_TRUE(near(whiten(vec({-1e-30, 0, 1e-30}), {}, {.eps = 3e-60}).value, {-0.5, 0, 0.5}));
}

TEST_P(Normalize, EqualScoresHaveNoAdvantage) {
  for (const Values& scores : {Values(8, 10.1), Values(7, 0.35), Values(8, 0.7)}) {
    const Values zeros(scores.size(), 0);
    for (const char* baseline : {"mean", "leave_one_out"}) {
      const GroupNormalizeOptions options{.baseline = baseline};
      EXPECT_TRUE(equals(group_normalize(vec(scores), std::ssize(scores), options).value, zeros));
      EXPECT_TRUE(
          equals(group_normalize(vec(scores), vec(zeros, at::kLong), options).value, zeros));
    }
  }
}

TEST_P(Normalize, CloseScoresKeepTheirSpread) {
  EXPECT_TRUE(near(group_normalize(vec({100, 100.01}), 2).value, {-0.7070068, 0.7070068}));
}

TEST_P(Normalize, AnUnscoredSampleDoesNotComeOutBest) {
  const Guarded out = group_normalize(vec({-1, -2, kNan, -3}), 4, {.eps = 1e-4});
  EXPECT_TRUE(near(out.value, {0.9999, 0, 0, -0.9999}));
  EXPECT_TRUE(equals(out.valid, {1, 1, 0, 1}));
  EXPECT_EQ(counts_of(out.health), (Counts{.kept = 4, .used = 3, .nan = 1}));
}

TEST_P(Normalize, OneWinnerAmongEight) {
  for (const at::ScalarType dtype : {at::kFloat, at::kLong, at::kBool}) {
    const at::Tensor scores = vec({1, 0, 0, 0, 0, 0, 0, 0}, dtype);
    EXPECT_TRUE(near(group_normalize(scores, 8).value[0], {2.4748667})) << dtype;
  }
}

TEST_P(Normalize, LeaveOneOutUsesTheMeanOfTheOthers) {
  const GroupNormalizeOptions rloo{.baseline = "leave_one_out", .scale = false};
  EXPECT_TRUE(near(group_normalize(vec({1, 2, 6, kNan}), 4, rloo).value, {-3, -1.5, 4.5, 0}));
}

TEST_P(Normalize, AGroupOfOneGivesZero) {
  for (const char* baseline : {"mean", "leave_one_out"}) {
    const Guarded out = group_normalize(vec({5, kNan}), 2, {.baseline = baseline, .scale = false});
    EXPECT_TRUE(equals(out.value, {0, 0})) << baseline;
    EXPECT_TRUE(equals(out.valid, {1, 0})) << baseline;
  }
}

TEST_P(Normalize, GroupIdsMayHaveAnyValue) {
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  const int64_t values[] = {kMost, -kMost - 1, kMost - 1, kMost, kMost - 1, -kMost - 1};
  const at::Tensor ids = vec(Values(6), at::kLong);
  for (int64_t i = 0; i < 6; ++i) ids[i].fill_(values[i]);
  EXPECT_TRUE(near(group_normalize(vec({1, 10, 100, 3, 300, 30}), ids, {.scale = false}).value,
                   {-1, -10, -100, 1, 100, 10}));
}

TEST_P(Normalize, GroupIdsMayHaveAnyIntegerDtypeAndStrides) {
  for (const at::ScalarType dtype : {at::kLong, at::kInt, at::kShort, at::kByte}) {
    const at::Tensor ids = vec({7, 2}, dtype).expand({2, 2});
    EXPECT_TRUE(near(group_normalize(mat({{1, 10}, {3, 30}}), ids, {.scale = false}).value,
                     {-1, -10, 1, 10}))
        << dtype;
  }
}

class Normc : public SubjectTest {
 protected:
  at::Tensor weight_of(at::IntArrayRef shape, at::ScalarType dtype = at::kFloat) const {
    return scalar(kNan, dtype).expand(shape).clone();
  }
  at::Generator generator(uint64_t seed) const {
    at::Generator generator = at::globalContext().defaultGenerator(subject().device).clone();
    generator.set_current_seed(seed);
    return generator;
  }
  static at::Tensor norms(const at::Tensor& weight) {
    return weight.to(at::kDouble).reshape({weight.size(0), -1}).norm(2, {1});
  }
};
RLGUARD_ON_EVERY_SUBJECT(Normc);

TEST_P(Normc, GivesEachOutputUnitItsNorm) {
  using Shape = std::vector<int64_t>;
  for (const at::ScalarType dtype : kFloatingTypes) {
    const double bound =
        dtype == at::kDouble ? kDoubleBound : kFloatBound + limits_of(dtype).epsilon / 2;
    for (const Shape& shape :
         std::vector<Shape>{{1, 1}, {5}, {1, 9}, {9, 1}, {7, 33}, {4, 3, 2, 5}, {2, 5000}}) {
      const at::Tensor weight = weight_of(shape, dtype);
      EXPECT_TRUE(normc_(weight, 0.3, {generator(1)}).is_same(weight));
      EXPECT_TRUE(near(norms(weight), Values(shape[0], 0.3), bound)) << dtype << weight.sizes();
    }
  }
}

TEST_P(Normc, AZeroDimensionalWeightIsOneUnit) {
  EXPECT_TRUE(near(normc_(weight_of({}), 0.3).abs(), {0.3}));
}

TEST_P(Normc, TakesAnyNormThatFits) {
  for (const double norm : {0.0, 1e-30, 1e38}) {
    EXPECT_TRUE(near(norms(normc_(weight_of({2, 8}), norm, {generator(2)})), {norm, norm}));
  }
  EXPECT_TRUE(near(norms(normc_(weight_of({2, 8}))), {1, 1}));
}

TEST_P(Normc, DrawsAreGaussian) {
  // With this norm the entries are standard normal. Each limit is five standard errors.
  const at::Tensor draws = normc_(weight_of({5, 4096}, at::kDouble), 64, {generator(3)});
  const auto moment = [&](int power) { return draws.pow(power).mean().item<double>(); };
  EXPECT_NEAR(moment(1), 0, 0.035);
  EXPECT_NEAR(moment(3), 0, 0.14);
  EXPECT_NEAR(moment(4), 3, 0.17);
  EXPECT_NEAR(draws[0].dot(draws[1]).item<double>() / 4096, 0, 0.08);
}

TEST_P(Normc, FollowsItsGeneratorAndLeavesTheDefaultOneAlone) {
  const at::Generator& global = at::globalContext().defaultGenerator(subject().device);
  const at::Tensor state = global.get_state();
  const at::Generator own = generator(4);
  const at::Tensor first = normc_(weight_of({3, 20}), 1, {own});
  EXPECT_TRUE(same_bits(normc_(weight_of({3, 20}), 1, {generator(4)}), first));
  EXPECT_FALSE(same_bits(normc_(weight_of({3, 20}), 1, {own}), first));
  EXPECT_TRUE(same_bits(global.get_state(), state));
}

TEST_P(Normc, FillsAViewAndNothingElse) {
  const at::Tensor buffer = weight_of({6, 4});
  const at::Tensor view = buffer.slice(0, 0, 6, 2).t();
  normc_(view, 2, {generator(5)});
  EXPECT_TRUE(near(norms(view), {2, 2, 2, 2}));
  EXPECT_TRUE(equals(buffer.slice(0, 1, 6, 2), Values(12, kNan)));
}

TEST_P(Normc, WorksOnAParameterAndRecordsNoHistory) {
  const at::Tensor parameter = leaf(weight_of({3, 4}));
  const int64_t version = parameter._version();
  normc_(parameter);
  EXPECT_TRUE(parameter.is_leaf());
  EXPECT_TRUE(parameter.requires_grad());
  EXPECT_GT(parameter._version(), version);
  EXPECT_TRUE(near(norms(parameter), {1, 1, 1}));
}

TEST_P(Normc, AcceptsEmptyAndMetaWeights) {
  for (const at::Tensor& weight :
       {weight_of({0, 3}), weight_of({3, 0}), weight_of({3, 4}).to(at::kMeta)}) {
    EXPECT_TRUE(normc_(weight).is_same(weight));
  }
}

}  // namespace
}  // namespace rlguard::test
