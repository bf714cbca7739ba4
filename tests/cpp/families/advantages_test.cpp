#include "rlguard/advantages.h"

#include "support/fixture.h"

namespace rlguard::test {
namespace {

class Scans : public SubjectTest {
 protected:
  /// A device cannot be waited for, so there the call uses nothing, and its health says why.
  template <class Call>
  testing::AssertionResult is_refused(const Call& call, const std::string& rule) const {
    if (subject().on_host()) return contains(message_of<c10::ValueError>(call), rule);
    const Advantages out = call();
    if (counts_of(out.health).used > 0) return testing::AssertionFailure() << "steps were used";
    return contains(out.health.str(), rule);
  }
};
RLGUARD_ON_EVERY_SUBJECT(Scans);

TEST_P(Scans, AMaskedStepIsPassedOverWithItsRewardAndFlags) {
  const Advantages out = gae(vec({1, 100, 2}), vec({4, kNan, 8}), vec({1, 0, 1}),
                             {.gamma = 0.5, .lam = 0.5, .done = vec({0, 1, 0})});
  EXPECT_TRUE(equals(out.value, {-0.5, 0, -6}));
  EXPECT_TRUE(equals(out.returns, {3.5, 0, 2}));
}

TEST_P(Scans, ATimeLimitBootstrapsAndATerminalStateDoesNot) {
  const Advantages out = gae(vec({1, 1, 1}), vec({0, 0, 0}), {},
                             {.gamma = 0.5,
                              .done = vec({1, 1, 0}),
                              .terminated = vec({0, 1, 0}),
                              .next_values = vec({10, 20, 30})});
  EXPECT_TRUE(equals(out.value, {6, 1, 16}));
}

TEST_P(Scans, AnyPositiveWholeFlagIsTrue) {
  const std::pair<at::ScalarType, double> flags[] = {{at::kBool, 1},
                                                     {at::kByte, 128},
                                                     {at::kLong, 0x1p32},
                                                     {at::kHalf, 3},
                                                     {at::kDouble, kDoubleMax}};
  for (const auto& [dtype, set] : flags) {
    const Advantages out =
        discounted_returns(vec({1, 2, 4}), {}, {.done = vec({0, set, 0}, dtype)});
    EXPECT_TRUE(same_bits(out.value, vec({3, 2, 4}))) << dtype;
  }
}

TEST_P(Scans, AFlagThatIsNoneIsRefused) {
  const at::Tensor ones = vec({1, 1, 1});
  for (const double wrong : {-1.0, 0.5, kNan, kInf}) {
    const at::Tensor flags = vec({0, wrong, 0});
    EXPECT_TRUE(is_refused([&] { return gae(ones, ones, {}, {.done = flags}); }, "done must hold"));
    EXPECT_TRUE(is_refused([&] { return gae(ones, ones, {}, {.terminated = flags}); },
                           "terminated must hold"));
    EXPECT_TRUE(equals(discounted_returns(ones, vec({1, 0, 1}), {.done = flags}).value, {2, 0, 1}));
  }
}

TEST_P(Scans, AWrongMaskIsBlamedBeforeTheFlagsOfItsPadding) {
  const at::Tensor x = vec({1, 1, 1}), labels = vec({1, -100, 1}, at::kLong);
  const at::Tensor done = vec({0, 1, 0}, at::kBool), never = vec({0, 0, 0}, at::kBool);
  EXPECT_TRUE(is_refused([&] { return gae(x, x, labels, {.done = labels}); }, "mask must"));
  EXPECT_TRUE(is_refused([&] { return gae(x, x, labels, {.done = done, .terminated = never}); },
                         "mask must"));
}

TEST_P(Scans, ATimeLimitNeedsItsOwnNextValue) {
  const at::Tensor ones = vec({1, 1, 1}), values = vec({5, 5, 80}), zeros = vec({0, 0, 0});
  const at::Tensor done = vec({0, 1, 0}), last = vec({0, 0, 1});
  const std::string rule = "next_values must be given";
  EXPECT_TRUE(
      is_refused([&] { return gae(ones, values, {}, {.done = done, .terminated = zeros}); }, rule));
  EXPECT_TRUE(
      is_refused([&] { return gae(ones, values, {}, {.done = last, .terminated = zeros}); }, rule));
  EXPECT_TRUE(is_refused(
      [&] {
        return vtrace(ones, values, zeros, zeros, {},
                      {.done = done, .terminated = zeros, .bootstrap = 1.0});
      },
      rule));
  // After a row's last step, `bootstrap` is that value.
  EXPECT_TRUE(
      equals(gae(ones, zeros, {}, {.done = last, .terminated = zeros, .bootstrap = 8.0}).value,
             {11, 10, 9}));
}

TEST_P(Scans, ABadValueCostsItsOwnEpisodeAndNoOther) {
  const at::Tensor rewards = vec({1, kNan, 100}), zeros = vec({0, 0, 0}), done = vec({0, 1, 0});
  const Advantages guarded = gae(rewards, zeros, {}, {.done = done});
  EXPECT_TRUE(equals(guarded.value, {0, 0, 100}));
  EXPECT_TRUE(equals(guarded.valid, {0, 0, 1}));
  EXPECT_EQ(counts_of(guarded.health), (Counts{.kept = 3, .used = 1, .nan = 1}));
  EXPECT_TRUE(
      equals(gae(rewards, zeros, {}, {.done = done, .on_nonfinite = "skip"}).value, {1, 0, 100}));
}

TEST_P(Scans, APropagatedNanHidesNoSaturation) {
  const Advantages out =
      discounted_returns(vec({3e38, 3e38, kNan}), {}, {.gamma = 1, .on_nonfinite = "propagate"});
  EXPECT_TRUE(out.value.isnan().all().item<bool>());
  EXPECT_EQ(counts_of(out.health).saturated, 1);
}

TEST_P(Scans, AValueThatIsNeverUsedIsNotBad) {
  const at::Tensor ones = vec({1, 1, 1}), zeros = vec({0, 0, 0});
  for (const Advantages& out :
       {gae(ones, zeros, {}, {.done = vec({0, 1, 0}), .next_values = vec({0, kNan, 0})}),
        gae(ones, zeros, {}, {.done = vec({0, 1, 1}), .bootstrap = scalar(kNan)})}) {
    EXPECT_TRUE(equals(out.value, {2, 1, 1}));
    EXPECT_EQ(counts_of(out.health), (Counts{.kept = 3, .used = 3}));
  }
}

TEST_P(Scans, OneBootstrapValueServesEveryRow) {
  const Advantages out = discounted_returns(mat({{1, 1}, {1, 1}}), mat({{1, 1}, {1, 0}}),
                                            {.gamma = 0.5, .bootstrap = scalar(8)});
  EXPECT_TRUE(equals(out.value, {3.5, 5, 5, 0}));
}

TEST_P(Scans, TimeMayBeAMiddleDimension) {
  const at::Tensor rewards = vec({1, 2, 3, 4, 5, 6, 7, 8}).view({2, 2, 2});
  const Advantages out =
      discounted_returns(rewards, {}, {.bootstrap = mat({{10, 20}, {30, 40}}), .dim = 1});
  EXPECT_TRUE(equals(out.value, {14, 26, 13, 24, 42, 54, 37, 48}));
}

TEST_P(Scans, WithoutFlagsABadStepDropsItsRow) {
  const at::Tensor rewards = mat({{1, kNan}, {1, 2}});
  const at::Tensor zeros = mat({{0, 0}, {0, 0}});
  for (const Advantages& out :
       {gae(rewards, zeros), discounted_returns(rewards), vtrace(rewards, zeros, zeros, zeros)}) {
    EXPECT_TRUE(equals(out.value, {0, 0, 3, 2}));
    EXPECT_EQ(counts_of(out.health), (Counts{.kept = 4, .used = 2, .nan = 1, .empty_rows = 1}));
  }
}

// Rows that are long and whole enough for the CPU's fast path, along and across.
TEST_P(Scans, LookingAheadCrossesRunsAndTiles) {
  constexpr int64_t kRows = 16, kSteps = 4352;
  const at::Tensor rewards = normal({kRows, kSteps}, 1).mul(4).round().to(at::kFloat);
  const at::Tensor values = normal({kRows, kSteps}, 2).mul(4).round().to(at::kFloat);
  const at::Tensor sums = rewards.flip(1).cumsum(1).flip(1);
  for (const int64_t steps : {1, 5, 16, 17}) {
    // Small whole numbers, so every sum is exact.
    const at::Tensor expected = sums.clone();
    expected.slice(1, 0, -steps).add_(values.sub(sums).slice(1, steps));
    expected.slice(1, -steps).add_(3);
    for (const int64_t dim : {1, 0}) {
      const auto laid = [&](const at::Tensor& x) { return place(x.movedim(1, dim).contiguous()); };
      const Advantages out =
          gae(laid(rewards), laid(values), {}, {.bootstrap = 3.0, .dim = dim, .steps = steps});
      EXPECT_TRUE(out.returns.equal(laid(expected))) << steps << " steps along " << dim;
    }
  }
}

TEST_P(Scans, ASaturatedOrPropagatedStepFarAlongARowReachesItsStart) {
  const at::Tensor rewards = place(normal({1024}, 1).mul(0).to(at::kFloat));
  rewards.slice(0, 600, 602).fill_(3e38);
  const Advantages out = discounted_returns(rewards);
  EXPECT_EQ(counts_of(out.health).saturated, 601);
  EXPECT_TRUE(equals(out.value.slice(0, 0, 1), {kFloatMax}));
  rewards[1000].fill_(kNan);
  const at::Tensor value =
      gae(rewards, rewards, {}, {.on_nonfinite = "propagate", .steps = 2}).value;
  EXPECT_EQ(value.isnan().sum().item<int64_t>(), 1001);
}

TEST_P(Scans, AWideMaskMayHoldIdsWhoseLowByteIsZero) {
  for (const at::ScalarType dtype : {at::kInt, at::kLong, at::kFloat, at::kDouble}) {
    const Advantages out = discounted_returns(vec({1, 2, 4, 8}), vec({256, -0.0, 1, 65536}, dtype));
    EXPECT_TRUE(equals(out.value, {13, 0, 12, 8})) << dtype;
  }
}

TEST_P(Scans, APerfectCriticHasNoAdvantage) {
  // Eighths, so that the values are the exact sums of the later rewards.
  const at::Tensor rewards = normal({3, 700}, 1).abs().mul(8).ceil().div(8).to(at::kFloat);
  const at::Tensor values = rewards.flip(1).cumsum(1).flip(1);
  const Advantages out = gae(place(rewards), place(values), {}, {.lam = 0.95});
  EXPECT_TRUE(equals(out.value.abs().max(), {0}));
  EXPECT_TRUE(same_bits(out.returns.cpu(), values));
}

TEST_P(Scans, ALongRowWithHolesLosesNoAccuracy) {
  constexpr int64_t kSteps = 20'011;
  // Exact in float32, so that the bound is the same on every device.
  constexpr double kLam = 1 - 0x1p-12;
  const at::Tensor rewards = normal({kSteps}, 1).abs().to(at::kFloat);
  const at::Tensor values = normal({kSteps}, 2).mul(0.01).sub(1).to(at::kFloat);
  const at::Tensor mask = normal({kSteps}, 3).lt(1);
  mask.slice(0, 3000, 9500).fill_(false);
  mask.slice(0, kSteps - 700).fill_(false);
  const Values r = values_of(rewards);
  const Values v = values_of(values);
  const Values keeps = values_of(mask);
  Values expected(kSteps);
  double next_value = 0;
  double advantage = 0;
  for (int64_t t = kSteps - 1; t >= 0; --t) {
    if (keeps[t] == 0) continue;
    expected[t] = advantage = r[t] + next_value - v[t] + kLam * advantage;
    next_value = v[t];
  }
  const at::Tensor holed = rewards.masked_fill(mask.logical_not(), kNan);
  EXPECT_TRUE(near(gae(place(holed), place(values), place(mask), {.lam = kLam}).value, expected));
}

}  // namespace
}  // namespace rlguard::test
