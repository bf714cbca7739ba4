#include "rlguard/temperature.h"

#include "support/fixture.h"

namespace rlguard::test {
namespace {

using Temperature = SubjectTest;
RLGUARD_ON_EVERY_SUBJECT(Temperature);

TEST_P(Temperature, ANegativeOneDoesNotLiftABan) {
  const Guarded out = apply_temperature(mat({{1, -kInf, 3}, {1, -kInf, 3}}), vec({-1, 0.5}));
  EXPECT_TRUE(near(out.value.softmax(-1), {0, 0, 1, 0.0179862, 0, 0.9820138}));
  EXPECT_EQ(counts_of(out.health), (Counts{.kept = 2, .used = 2}));
}

TEST_P(Temperature, GreedyKeepsTheFirstMaximumAndHasNoGradient) {
  for (const double temperature : {0.0, -0.0, -1.0, -kDoubleMax}) {
    const at::Tensor logits = leaf(vec({1, 3, -kInf, 3}));
    const Guarded out = apply_temperature(logits, temperature);
    out.value.backward(vec({1, 1, 1, 1}));
    EXPECT_TRUE(equals(out.value, {-kInf, 0, -kInf, -kInf})) << temperature;
    EXPECT_TRUE(equals(out.valid, {1})) << temperature;
    EXPECT_TRUE(equals(logits.grad(), {0, 0, 0, 0})) << temperature;
  }
}

TEST_P(Temperature, GreedyBreaksATieFarApartByIndex) {
  const at::Tensor logits = scalar(0).repeat({20'000});
  for (const int64_t tied : {19'999, 9001, 4100}) logits[tied].fill_(1);
  const at::Tensor value = apply_temperature(logits, 0.0).value;
  EXPECT_TRUE(equals(value.isfinite().nonzero(), {4100}));
}

TEST_P(Temperature, OnlyARowThatWouldOverflowIsShifted) {
  const at::Tensor logits = leaf(mat({{60'000, 59'968, -kInf}, {100, 68, 0}}, at::kHalf));
  const Guarded out = apply_temperature(logits, 0.5);
  out.value.backward(logits.new_ones({2, 3}));
  EXPECT_TRUE(equals(out.value, {0, -64, -kInf, 200, 136, 0}));
  EXPECT_TRUE(equals(logits.grad(), {2, 2, 0, 2, 2, 2}));
  EXPECT_EQ(counts_of(out.health), (Counts{.kept = 2, .used = 2}));
}

TEST_P(Temperature, AnOverflowLateInALongRowShiftsAllOfIt) {
  for (const auto apply : {apply_temperature, apply_temperature_}) {
    const at::Tensor logits = scalar(0x1p126).repeat({20'000});
    logits[-1].fill_(0x1p127);
    const at::Tensor value = apply(logits, 0.5, {}).value;
    EXPECT_TRUE(equals(value.narrow(0, 0, 19'999), Values(19'999, -0x1p127)));
    EXPECT_TRUE(equals(value[-1], {0}));
  }
}

TEST_P(Temperature, WhatStillDoesNotFitSaturatesOncePerRow) {
  const at::Tensor logits = leaf(vec({40'000, -40'000, -30'000}, at::kHalf));
  const Guarded out = apply_temperature(logits, 0.5);
  out.value.backward(logits.new_ones({3}));
  EXPECT_TRUE(equals(out.value, {0, -kHalfMax, -kHalfMax}));
  EXPECT_TRUE(equals(logits.grad(), {2, 0, 0}));
  EXPECT_EQ(counts_of(out.health), (Counts{.kept = 1, .used = 1, .saturated = 1}));
}

TEST_P(Temperature, TheLowestFiniteValueIsABan) {
  for (const at::ScalarType dtype : kFloatingTypes) {
    const double lowest = -limits_of(dtype).largest;
    const at::Tensor logits = leaf(vec({1, lowest, 3}, dtype));
    const Guarded out = apply_temperature(logits, 0.5);
    out.value.backward(logits.new_ones({3}));
    EXPECT_TRUE(equals(out.value, {2, lowest, 6})) << dtype;
    EXPECT_TRUE(equals(logits.grad(), {2, 0, 2})) << dtype;
    EXPECT_EQ(counts_of(out.health), (Counts{.kept = 1, .used = 1})) << dtype;
  }
}

TEST_P(Temperature, ARowDoesNotSinkToTheLevelOfItsBans) {
  const Guarded out = apply_temperature(vec({-32'704, -kHalfMax}, at::kHalf), 0.5);
  EXPECT_TRUE(equals(out.value, {0, -kHalfMax}));
}

TEST_P(Temperature, ANumberBeyondFloat32IsTakenAsItIs) {
  EXPECT_TRUE(equals(apply_temperature(vec({1, 2, 2}), 1e-60).value, {-kFloatMax, 0, 0}));
  EXPECT_TRUE(near(apply_temperature(vec({1e-30, 0}), 1e-60).value, {1e30, 0}));
  EXPECT_TRUE(near(apply_temperature(vec({1e30, -kInf}), 1e60).value, {1e-30, -kInf}));
}

TEST_P(Temperature, BadRowsAreSafeToSample) {
  const at::Tensor logits = leaf(mat({{1, kNan, 3},
                                      {kInf, 2, kInf},
                                      {-kInf, -kInf, -kInf},
                                      {kNan, kNan, kNan},
                                      {kNan, -kInf, -kInf},
                                      {1, -kInf, 3},
                                      {1, -kInf, 3},
                                      {kNan, 1, 3},
                                      {1, 2, 3}}));
  const at::Tensor temperature = leaf(vec({0.5, 0.5, 0.5, 0.5, 0.5, kNan, -kInf, 0, 0.5}));
  const Guarded out = apply_temperature(logits, temperature);
  out.value.backward(logits.new_ones({9, 3}));
  EXPECT_TRUE(same_bits(out.value, mat({{2, -kInf, 6},
                                        {0, -kInf, 0},
                                        {0, 0, 0},
                                        {0, 0, 0},
                                        {0, 0, 0},
                                        {1, -kInf, 3},
                                        {1, -kInf, 3},
                                        {-kInf, -kInf, 0},
                                        {2, 4, 6}})));
  EXPECT_TRUE(equals(out.valid, {0, 0, 0, 0, 0, 0, 0, 0, 1}));
  EXPECT_TRUE(equals(logits.grad().abs().sum(1), {0, 0, 0, 0, 0, 0, 0, 0, 6}));
  EXPECT_TRUE(near(temperature.grad(), {0, 0, 0, 0, 0, 0, 0, 0, -24}));
  EXPECT_EQ(counts_of(out.health),
            (Counts{.kept = 9, .used = 1, .nan = 5, .pos_inf = 1, .neg_inf = 2, .empty_rows = 8}));
}

TEST_P(Temperature, ANonfiniteNumberCountsAsOneAndSpoilsEveryRow) {
  const Guarded out = apply_temperature(mat({{1, 2}, {3, 4}}), kInf);
  EXPECT_TRUE(equals(out.value, {1, 2, 3, 4}));
  EXPECT_TRUE(equals(out.valid, {0, 0}));
  EXPECT_EQ(counts_of(out.health), (Counts{.kept = 2, .pos_inf = 2, .empty_rows = 2}));
  EXPECT_TRUE(contains(out.health.str(), "temperature is inf"));
}

TEST_P(Temperature, ABanDoesNotReachTheTemperaturesGradient) {
  const at::Tensor temperature = leaf(scalar(2));
  apply_temperature(mat({{4, -kInf}, {-kInf, 8}}), temperature)
      .value.backward(mat({{1, 1}, {0, 1}}));
  EXPECT_TRUE(near(temperature.grad(), {-3}));
}

TEST_P(Temperature, ItsGradientMayPassThroughOverflow) {
  const at::Tensor temperature = leaf(scalar(1));
  apply_temperature(vec({0x1p127, -0x1.8p126}), temperature).value.backward(vec({4, 4}));
  EXPECT_TRUE(near(temperature.grad(), {-0x1p127}));
}

TEST_P(Temperature, DimensionsOfSizeOneBroadcast) {
  const at::Tensor logits = scalar(8).expand({2, 3, 1});
  const at::Tensor per_batch = leaf(mat({{2}, {4}}));
  const at::Tensor value = apply_temperature(logits, per_batch).value;
  value.sum().backward();
  EXPECT_TRUE(equals(value, {4, 4, 4, 2, 2, 2}));
  EXPECT_TRUE(near(per_batch.grad(), {-6, -1.5}));
  EXPECT_TRUE(equals(apply_temperature(logits, mat({{1, 2, 4}})).value, {8, 4, 2, 8, 4, 2}));
}

TEST_P(Temperature, InPlaceWritesItsViewAndNothingElse) {
  const at::Tensor buffer = mat({{1, 2, 3, 4}, {5, 6, 7, 8}});
  const at::Tensor view = buffer.slice(1, 1, 4, 2);
  const int64_t version = view._version();
  EXPECT_TRUE(apply_temperature_(view, vec({0.5, 0})).value.is_same(view));
  EXPECT_TRUE(equals(buffer, {1, 4, 3, 8, 5, -kInf, 7, 0}));
  EXPECT_GT(view._version(), version);
}

TEST_P(Temperature, InPlaceReadsATemperatureThatItOverwrites) {
  const at::Tensor logits = mat({{2}, {4}}).repeat({1, 5000});
  apply_temperature_(logits, logits[0][0]);
  EXPECT_TRUE(equals(logits.mean(1), {1, 2}));
}

TEST_P(Temperature, InPlaceOnAViewIsDifferentiable) {
  const at::Tensor weights = leaf(mat({{1, 2}, {3, 4}}));
  const at::Tensor logits = weights.clone();
  apply_temperature_(logits[1], 0.5);
  logits.sum().backward();
  EXPECT_TRUE(equals(weights.grad(), {1, 1, 2, 2}));
}

TEST_P(Temperature, InPlaceWritesNothingIfItThrows) {
  const at::Tensor logits = mat({{1, 2}, {3, kNan}});
  EXPECT_THROW(apply_temperature_(logits, 0.5, {"raise"}), NonFiniteError);
  EXPECT_TRUE(equals(logits, {1, 2, 3, kNan}));

  const at::Tensor parameter = leaf(vec({1, 2}));
  EXPECT_THROW(apply_temperature_(parameter, 0.5), c10::Error);
  EXPECT_TRUE(equals(parameter, {1, 2}));

  const at::Tensor overlapping = vec({1, 2}).expand({2, 2});
  EXPECT_THROW(apply_temperature_(overlapping, 0.5), c10::Error);
  EXPECT_TRUE(equals(overlapping, {1, 2, 1, 2}));
}

TEST_P(Temperature, BackwardNoticesAnOverwrittenResult) {
  const at::Tensor value = apply_temperature(leaf(vec({1, 2})), 0.5).value;
  value.mul_(2);
  EXPECT_TRUE(contains(message_of<c10::Error>([&] { value.sum().backward(); }), "inplace"));
}

}  // namespace
}  // namespace rlguard::test
