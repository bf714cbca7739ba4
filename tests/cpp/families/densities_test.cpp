#include "rlguard/densities.h"

#include <cmath>

#include "rlguard/losses.h"
#include "support/fixture.h"

namespace rlguard::test {
namespace {

using Densities = SubjectTest;
RLGUARD_ON_EVERY_SUBJECT(Densities);

TEST_P(Densities, Log1mexpOfBFloat16NearZeroIsFinite) {
  const at::Tensor x = leaf(vec({-0.001}, at::kBFloat16));
  const Guarded out = log1mexp(x);
  out.value.sum().backward();
  EXPECT_TRUE(near(out.value, {-6.9088}, 1e-5));
  EXPECT_TRUE(equals(x.grad(), {-1000}));
}

TEST_P(Densities, Log1mexpIsAccurateAtBothEnds) {
  EXPECT_TRUE(near(log1mexp(vec({-0x1p-149, -0x1p-30, -40, -3e38})).value,
                   {std::log(0x1p-149), std::log(0x1p-30), -std::exp(-40), 0}));
}

TEST_P(Densities, ASkippedLogProbIsNanAndSkippedAgainByTheNextCall) {
  const at::Tensor x = leaf(vec({-std::log(2), 0, -0.0, 1, 1}));
  const Guarded out = log1mexp(x, vec({1, 1, 1, 1, 0}));
  EXPECT_TRUE(near(out.value, {-std::log(2), kNan, kNan, kNan, 0}));
  EXPECT_EQ(counts_of(out.health), (Counts{.kept = 4, .used = 1, .out_of_domain = 3}));
  aggregate(out.value, {}, {.reduction = "sum"}).value.backward();
  EXPECT_TRUE(near(x.grad(), {-1, 0, 0, 0, 0}));
}

TEST_P(Densities, ASaturatedTanhKeepsItsDensity) {
  EXPECT_TRUE(near(tanh_normal_log_prob(vec({10}), vec({10}), vec({0.5})).value, {18.387914}));
}

TEST_P(Densities, AScaleMustBePositive) {
  const Guarded out = tanh_normal_log_prob(vec({0, 0, 0}), scalar(0), vec({1, 0, -1}));
  EXPECT_TRUE(near(out.value, {-0.9189385, kNan, kNan}));
  EXPECT_EQ(counts_of(out.health), (Counts{.kept = 3, .used = 1, .out_of_domain = 2}));
  EXPECT_TRUE(contains(out.health.str(), "tanh_normal_log_prob: scale[1] is "));
}

}  // namespace
}  // namespace rlguard::test
