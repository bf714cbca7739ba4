#include <cmath>
#include <functional>

#include "rlguard/losses.h"
#include "rlguard/screen.h"
#include "support/fixture.h"

namespace rlguard::test {
namespace {

at::Tensor gradient_of(const Loss& loss, const at::Tensor& input) {
  loss.value.sum().backward();
  return input.grad();
}

using PolicyKinds = SubjectTest;
RLGUARD_ON_EVERY_SUBJECT(PolicyKinds);

TEST_P(PolicyKinds, OnPolicyAMaskedWeightStaysOutOfTheGradient) {
  const at::Tensor log_probs = leaf(vec({-1, -1}));
  const Loss out =
      policy_loss(log_probs, std::nullopt, vec({1, 1}), vec({1, 0}), {.weights = vec({1, kNan})});
  EXPECT_TRUE(equals(out.value, {-1}));
  EXPECT_TRUE(equals(gradient_of(out, log_probs), {-1, 0}));
}

TEST_P(PolicyKinds, OnPolicyEachHasThePlainPolicyGradient) {
  for (const char* kind : {"ppo", "gspo", "cispo", "sapo", "gmpo", "reinforce"}) {
    const at::Tensor log_probs = leaf(mat({{-1, -2}, {-3, -4}}));
    const Loss out = policy_loss(log_probs, std::nullopt, vec({2, -1}), {}, {.kind = kind});
    EXPECT_TRUE(near(gradient_of(out, log_probs), {-0.5, -0.5, 0.25, 0.25})) << kind;
    for (const auto& [name, metric] : out.metrics) EXPECT_TRUE(equals(metric, {0})) << kind << name;
  }
}

TEST_P(PolicyKinds, GspoClipsTheRowAndNotItsTokens) {
  const at::Tensor log_probs = leaf(mat({{-1, -3}, {-1, -2}}));
  const Loss out = policy_loss(log_probs, mat({{-2, -2}, {-2, -2}}), scalar(1), {},
                               {.kind = "gspo", .reduction = "none"});
  EXPECT_TRUE(near(out.value, {-1, -1, -1.2, -1.2}));
  EXPECT_TRUE(near(gradient_of(out, log_probs), {-1, -1, 0, 0}));
  EXPECT_TRUE(near(out.metrics.at("pg_clipfrac"), {0.5}));
}

TEST_P(PolicyKinds, ANegativeWeightIsOutsideTheDomainOfGmpoAlone) {
  const at::Tensor log_probs = vec({-1, -1, -1});
  PolicyLossOptions options{.kind = "gmpo", .weights = vec({2, -1, 8})};
  const Loss out = policy_loss(log_probs, log_probs, scalar(1), {}, options);
  EXPECT_TRUE(near(out.value, {-4}));
  EXPECT_EQ(counts_of(out.health), (Counts{.kept = 3, .used = 2, .out_of_domain = 1}));
  options.kind = "gspo";
  EXPECT_TRUE(near(policy_loss(log_probs, log_probs, scalar(1), {}, options).value, {-3}));
}

TEST_P(PolicyKinds, PackedAdvantagesOfTheDatasShapeArePerToken) {
  const PolicyLossOptions options{.reduction = "none", .offsets = vec({0, 2, 2, 3}, at::kLong)};
  const auto losses = [&](const at::Tensor& advantages) {
    return policy_loss(vec({-1, -1, -1}), std::nullopt, advantages, {}, options).value;
  };
  EXPECT_TRUE(equals(losses(vec({1, 2, 3})), {-1, -2, -3}));
  EXPECT_TRUE(equals(losses(mat({{1}, {2}, {3}})), {-1, -1, -3}));
}

using Kl = SubjectTest;
RLGUARD_ON_EVERY_SUBJECT(Kl);

TEST_P(Kl, K3OfFloat16DoesNotOverflow) {
  const Loss out =
      kl_estimate(vec({-12.5, -1, -2, -0.5}, at::kHalf), vec({-0.5, -1, -2, -0.5}, at::kHalf));
  EXPECT_TRUE(near(out.value, {40685.448}));
}

TEST_P(Kl, K3OfNearlyEqualLogProbsIsPositive) {
  const Loss out =
      kl_estimate(vec({0, 0, 0, 0}), vec({4e-7, 5e-5, 2e-5, -3e-4}), {}, {.reduction = "none"});
  EXPECT_TRUE(near(out.value, {8.000001e-14, 1.2500208e-9, 2.0000133e-10, 4.4995500e-8}));
}

TEST_P(Kl, K3IsAccurateRelativeToItselfAtEverySize) {
  Values ratios = {1e-6, -1e-6};
  for (int step = -200; step < 34; ++step) {
    ratios.insert(ratios.end(), {std::exp2(step / 8.0), -std::exp2(step / 8.0)});
  }
  const at::Tensor log_probs = leaf(vec(ratios));
  Values estimates;
  Values slopes;
  for (const long double x : values_of(log_probs)) {
    estimates.push_back(static_cast<double>(std::expm1(-x) + x));
    slopes.push_back(static_cast<double>(-std::expm1(-x)));
  }
  const Loss out = kl_estimate(log_probs, vec(Values(ratios.size(), 0)), {}, {.reduction = "none"});
  EXPECT_TRUE(near(out.value, estimates));
  EXPECT_TRUE(near(gradient_of(out, log_probs), slopes, 2 * kFloatBound));
}

TEST_P(Kl, TheCapPassesTheGradientOnItsBoundAndAbsHasNoneAtZero) {
  const at::Tensor log_probs = leaf(vec({-3, -2, 0, 2, 3}));
  const Loss out =
      kl_estimate(log_probs, vec(Values(5, 0)), {}, {.kind = "abs", .cap = 2, .reduction = "none"});
  EXPECT_TRUE(equals(out.value, {2, 2, 0, 2, 2}));
  EXPECT_TRUE(equals(gradient_of(out, log_probs), {0, -1, 0, 1, 0}));
}

TEST_P(Kl, StraightThroughIgnoresTheKindTheClampAndTheCap) {
  for (const char* kind : {"k1+", "abs+", "mse+", "low_var_kl+"}) {
    const at::Tensor log_probs = leaf(vec({-30, 0.5, 30}));
    const Loss out =
        kl_estimate(log_probs, vec({0, 0, 0}), {}, {.kind = kind, .cap = 10, .reduction = "sum"});
    EXPECT_TRUE(equals(gradient_of(out, log_probs), {-30, 0.5, 30})) << kind;
  }
}

using ValueLoss = SubjectTest;
RLGUARD_ON_EVERY_SUBJECT(ValueLoss);

TEST_P(ValueLoss, OnlyAStrictlyLargerClippedErrorCutsTheGradient) {
  // Inside the clip, on it, beyond it toward the return, away from the return, and a tie.
  const at::Tensor values = leaf(vec({0.25, 0.5, 1, -1, 1.5}));
  const Loss out =
      value_loss(values, vec(Values(5, 0)), vec({2, 2, 2, 2, 1}), {}, {.reduction = "none"});
  EXPECT_TRUE(equals(out.value, {1.53125, 1.125, 1.125, 4.5, 0.125}));
  EXPECT_TRUE(equals(gradient_of(out, values), {-1.75, -1.5, 0, -3, 0.5}));
  EXPECT_TRUE(near(out.metrics.at("vf_clipfrac"), {0.2}));
}

TEST_P(ValueLoss, RoundingClipsNoValueInsideTheClip) {
  const at::Tensor values = place(normal({1000}, 1).mul(0.01).to(at::kFloat));
  const at::Tensor returns = place(normal({1000}, 2).mul(0.01).to(at::kFloat));
  EXPECT_TRUE(
      equals(value_loss(values, vec(Values(1000, 0.3)), returns).metrics.at("vf_clipfrac"), {0}));
}

using Aggregate = SubjectTest;
RLGUARD_ON_EVERY_SUBJECT(Aggregate);

TEST_P(Aggregate, AnEmptyRowIsNoRow) {
  const at::Tensor x = leaf(mat({{1, 3}, {5, 7}}));
  const Loss out = aggregate(x, mat({{1, 1}, {0, 0}}), {.reduction = "seq_mean_token_mean"});
  EXPECT_TRUE(equals(out.value, {2}));
  EXPECT_TRUE(equals(gradient_of(out, x), {0.5, 0.5, 0, 0}));
}

TEST_P(Aggregate, MicroBatchesAreNoMeanOfMeans) {
  const AggregateOptions shared{.denominator = 5.0};
  EXPECT_TRUE(near(
      aggregate(vec({6}), {}, shared).value.add(aggregate(vec({1, 1, 1, 1}), {}, shared).value),
      {2}));
}

TEST_P(Aggregate, APackedBatchMayHaveNoRows) {
  const Loss out = aggregate(vec({}), {}, {.offsets = vec({0}, at::kLong)});
  EXPECT_TRUE(equals(out.value, {0}));
  EXPECT_EQ(counts_of(out.health), Counts{});
}

TEST_P(Aggregate, EachBadOffsetIsCountedWhereItCannotBeRefused) {
  const auto call = [&] {
    return aggregate(vec({1, 2, 3}), {}, {.offsets = vec({1, 1, 2, 2}, at::kLong)});
  };
  if (subject().on_host()) {
    EXPECT_TRUE(contains(message_of<c10::ValueError>(call), "offsets[0] = 1"));
    return;
  }
  const Loss out = call();
  EXPECT_EQ(counts_of(out.health).out_of_domain, 2);
  EXPECT_TRUE(contains(out.health.str(), "aggregate: offsets[0] is "));
}

// Its arguments are three tensors of one shape, the mask, the reduction and the denominator.
using AnyLoss =
    std::function<Loss(const std::vector<at::Tensor>&, const Mask&, const AggregateOptions&)>;

template <class Options>
Options reducing(Options options, const AggregateOptions& how) {
  options.reduction = how.reduction;
  options.denominator = how.denominator;
  return options;
}

std::map<std::string, AnyLoss> every_loss() {
  std::map<std::string, AnyLoss> losses;
  for (const char* kind : {"ppo", "gspo", "cispo", "sapo", "gmpo", "reinforce"}) {
    losses[kind] = [=](const auto& x, const Mask& mask, const auto& how) {
      return policy_loss(x[0], x[1], x[2], mask, reducing(PolicyLossOptions{.kind = kind}, how));
    };
  }
  for (const char* kind : {"k1", "abs", "k2", "k3"}) {
    losses[kind] = [=](const auto& x, const Mask& mask, const auto& how) {
      return kl_estimate(x[0], x[1], mask, reducing(KlOptions{.kind = kind}, how));
    };
  }
  losses["value_loss"] = [](const auto& x, const Mask& mask, const auto& how) {
    return value_loss(x[0], x[1], x[2], mask, reducing(ValueLossOptions{}, how));
  };
  losses["aggregate"] = [](const auto& x, const Mask& mask, const auto& how) {
    return aggregate(x[0], mask, how);
  };
  return losses;
}

using MicroBatches = SubjectTest;
RLGUARD_ON_EVERY_SUBJECT(MicroBatches);

TEST_P(MicroBatches, AddUpToTheWholeBatchForEveryLoss) {
  // Each loss has terms of mostly one sign here, so its sum is accurate relative to itself.
  const auto draws = [&](uint64_t seed, double mean) {
    return place(normal({6, 21}, seed).mul(0.3).add(mean).to(at::kFloat));
  };
  const at::Tensor first = draws(1, -2.5);
  const at::Tensor second = draws(2, -2);
  const at::Tensor third = draws(3, -3);
  const at::Tensor mask = place(normal({6, 21}, 4).lt(0.5));
  mask[1].fill_(false);
  first[4][0].fill_(kNan);
  mask[4][0].fill_(true);
  const Screened screened = screen({first, second, third}, mask);
  const at::Tensor rows = screened.valid.any(1).sum();
  const std::pair<const char*, at::Tensor> counts[] = {{"token_mean", screened.health.used()},
                                                       {"seq_mean_token_mean", rows},
                                                       {"seq_mean_token_sum", rows}};
  for (const auto& [name, loss] : every_loss()) {
    for (const auto& [reduction, count] : counts) {
      SCOPED_TRACE(name + ", " + reduction);
      const at::Tensor whole_input = leaf(first);
      const Loss whole = loss({whole_input, second, third}, mask, {.reduction = reduction});
      const at::Tensor input = leaf(first);
      at::Tensor total = scalar(0);
      for (const auto& [begin, end] : {std::pair{0, 1}, {1, 2}, {2, 6}}) {
        const auto part = [from = begin, to = end](const at::Tensor& x) {
          return x.slice(0, from, to);
        };
        total = total.add(loss({part(input), part(second), part(third)}, part(mask),
                               {.reduction = reduction, .denominator = count})
                              .value);
      }
      total.backward();
      EXPECT_TRUE(near(total, values_of(whole.value)));
      EXPECT_TRUE(near(input.grad(), values_of(gradient_of(whole, whole_input))));
    }
  }
}

}  // namespace
}  // namespace rlguard::test
