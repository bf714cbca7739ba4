#include <sstream>

#include "rlguard/format.h"
#include "rlguard/rlguard.h"
#include "support/tensors.h"

namespace rlguard::test {
namespace {

Health with_nan_in_log_q(const std::string& policy = "skip") {
  const at::Tensor log_p = from_values(Values(4096)).view({8, 512});
  const at::Tensor log_q = log_p.clone();
  log_q[3][17].fill_(kNan);
  log_p[5][0].fill_(-kInf);
  return masked_log_ratio(log_p, log_q, {}, {.on_nonfinite = policy}).health;
}

Health with_inf_in_x() { return masked_mean(from_values({1, kInf, 3})).health; }
Health healthy() { return masked_mean(from_values({1, 2, 3}), from_values({1, 1, 0})).health; }

TEST(Health, NamesTheBadValueOfLowestIndex) {
  EXPECT_EQ(with_nan_in_log_q().str(),
            "masked_log_ratio: log_q[3, 17] is nan; 2 of 4096 kept positions skipped");
  EXPECT_EQ(masked_mean(from_values({-kInf}).squeeze()).health.str(),
            "masked_mean: x is -inf; 1 of 1 kept positions skipped");
}

TEST(Health, SaysWhatThePolicyDid) {
  EXPECT_EQ(with_nan_in_log_q("skip_row").str(),
            "masked_log_ratio: log_q[3, 17] is nan; 1024 of 4096 kept positions skipped");
  EXPECT_EQ(with_nan_in_log_q("propagate").str(),
            "masked_log_ratio: log_q[3, 17] is nan; 2 of 4096 kept positions propagated");
  EXPECT_EQ(message_of<NonFiniteError>([] { with_nan_in_log_q("raise"); }),
            "masked_log_ratio: log_q[3, 17] is nan; 2 of 4096 kept positions bad, and on_nonfinite "
            "is 'raise'");
}

TEST(Health, PrintsWhenNothingIsBad) {
  EXPECT_EQ(Health().str(), "ok; nothing seen");
  EXPECT_EQ(healthy().str(), "masked_mean: ok; 2 of 2 kept positions used");
  EXPECT_EQ(masked_log_ratio(from_values({30, 0}), from_values({0, 0})).health.str(),
            "masked_log_ratio: ok; 2 of 2 kept positions used, 1 clamped");
  EXPECT_EQ(masked_stats(from_values({3e38, 3e38})).health.str(),
            "masked_stats: overflow; 2 of 2 kept positions used, 1 saturated");
}

TEST(Health, CountsRowsOfLogits) {
  EXPECT_EQ(apply_temperature(from_rows({{1, 2}, {3, kNan}}), 1.0).health.str(),
            "apply_temperature: logits[1, 1] is nan; 1 of 2 rows skipped");
  EXPECT_EQ(apply_temperature(from_rows({{1, 2}, {-kInf, -kInf}}), 1.0).health.str(),
            "apply_temperature: logits[1, 0] is -inf; 1 of 2 rows skipped");
}

TEST(Health, UsesTheCulpritsOwnCoordinates) {
  const at::Tensor zeros = from_values(Values(6)).view({2, 3});
  const auto text = [&](const at::Tensor& advantages) {
    return policy_loss(zeros, zeros, advantages).health.str();
  };
  EXPECT_EQ(text(from_values({1, kNan})),
            "policy_loss: advantages[1] is nan; 3 of 6 kept positions skipped");
  EXPECT_EQ(text(from_rows({{1}, {kNan}})),
            "policy_loss: advantages[1, 0] is nan; 3 of 6 kept positions skipped");
  EXPECT_EQ(text(from_rows({{1, 1, kNan}})),
            "policy_loss: advantages[0, 2] is nan; 2 of 6 kept positions skipped");
}

TEST(Health, GivesAFlatPositionBeyondEightDimensions) {
  const at::Tensor x = from_values(Values(256)).view(std::vector<int64_t>(8, 2));
  x.view(-1)[0b1000'0101].fill_(kNan);
  EXPECT_TRUE(contains(masked_mean(x).health.str(), "x[1, 0, 0, 0, 0, 1, 0, 1] is nan"));
  EXPECT_TRUE(contains(masked_mean(x.unsqueeze(0)).health.str(),
                       "x at flat position 133 of the data is nan"));
}

TEST(Health, PrintsThroughStreamsAndFmt) {
  const Health health = with_inf_in_x();
  std::ostringstream out;
  out << health;
  EXPECT_EQ(out.str(), health.str());
  EXPECT_EQ(fmt::format("{}", health), health.str());
  EXPECT_EQ(fmt::format("{:.11}", health), "masked_mean");
}

TEST(Health, FieldsAreZeroDimensionalTensors) {
  const Health health = with_inf_in_x();
  for (const auto field : {&Health::kept, &Health::used, &Health::bad, &Health::nan,
                           &Health::pos_inf, &Health::neg_inf, &Health::out_of_domain,
                           &Health::clamped, &Health::saturated, &Health::empty_rows}) {
    EXPECT_EQ((health.*field)().dim(), 0);
    EXPECT_EQ((health.*field)().scalar_type(), at::kLong);
  }
  EXPECT_EQ(health.ok().dim(), 0);
  EXPECT_EQ(health.ok().scalar_type(), at::kBool);
}

TEST(Health, AddingSumsTheCountsAndKeepsTheEarlierCulprit) {
  const Health sum = healthy() + with_inf_in_x() + with_nan_in_log_q();
  EXPECT_EQ(counts_of(sum),
            (Counts{.kept = 4101, .used = 4098, .nan = 1, .pos_inf = 1, .neg_inf = 1}));
  EXPECT_EQ(sum.str(), "masked_mean: x[1] is inf; 3 of 4101 kept positions skipped");
  EXPECT_TRUE(contains((with_nan_in_log_q() + with_inf_in_x()).str(), "log_q[3, 17] is nan"));
}

TEST(Health, AddingCoversEveryCount) {
  const at::Tensor zeros = from_rows({{0}, {0}});
  const PolicyLossOptions negative{.denominator = from_values({-1})};
  const Health sum =
      masked_log_ratio(from_rows({{30}, {30}}), zeros, from_rows({{1}, {0}})).health +
      masked_stats(from_values({3e38, 3e38})).health +
      policy_loss(zeros, zeros, zeros, {}, negative).health;
  const Counts twice = counts_of(sum + sum);
  EXPECT_EQ(twice.clamped, 2);
  EXPECT_EQ(twice.empty_rows, 2);
  EXPECT_EQ(twice.saturated, 2);
  EXPECT_EQ(twice.out_of_domain, 2);
}

TEST(Health, AnEmptyOneStartsASumAndOperandsStayAsTheyWere) {
  EXPECT_EQ(counts_of(Health()), Counts{});
  const Health part = with_inf_in_x();
  Health total;
  total += part;
  EXPECT_EQ(total.str(), part.str());
  total += part;
  EXPECT_EQ(counts_of(total), (Counts{.kept = 6, .used = 4, .pos_inf = 2}));
  EXPECT_EQ(counts_of(part + Health()), (Counts{.kept = 3, .used = 2, .pos_inf = 1}));
}

TEST(Health, IsWhollyInItsTensor) {
  const Health health = with_nan_in_log_q();
  EXPECT_EQ(Health(health.tensor().clone()).str(), health.str());
}

// A Meta tensor has no values, so anything that would wait for a device throws on one.
TEST(Health, IsReadWithoutWaitingForTheDevice) {
  const Health health = masked_mean(from_values({1}).to(at::kMeta)).health;
  EXPECT_TRUE(health.ok().is_meta());
  EXPECT_TRUE(health.bad().is_meta());
}

TEST(Metrics, BecomePlainNumbers) {
  const Metrics metrics = {{"half", from_values({0.5}, at::kHalf).squeeze()},
                           {"count", from_values({0x1p40 + 1}, at::kLong).squeeze()},
                           {"double", from_values({0.1}, at::kDouble).squeeze()}};
  const std::map<std::string, double> expected = {
      {"half", 0.5}, {"count", 0x1p40 + 1}, {"double", 0.1}};
  EXPECT_EQ(to_numbers(metrics), expected);
  EXPECT_TRUE(to_numbers({}).empty());
}

}  // namespace
}  // namespace rlguard::test
