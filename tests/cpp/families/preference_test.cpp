// Preference losses, and the policy losses that select tokens.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <torch/csrc/autograd/autograd.h>

#include "rlguard/losses.h"
#include "support/fixture.h"

namespace rlguard::test {
namespace {

using Preferences = SubjectTest;
RLGUARD_ON_EVERY_SUBJECT(Preferences);

TEST_P(Preferences, APairWithAnEmptySideIsLeftOut) {
  const at::Tensor log_probs = leaf(mat({{-1, -3}, {-1, -1}, {-4, kNan}, {kNan, kNan}}));
  const at::Tensor mask = mat({{1, 1}, {1, 1}, {1, 0}, {0, 0}}, at::kBool);
  const Loss loss = preference_loss(log_probs, {}, mask, {.kind = "simpo", .beta = 1});
  const double wrong = 1 / (1 + std::exp(1.5));
  EXPECT_TRUE(near(loss.value, {std::log1p(std::exp(-1.5))}));
  EXPECT_TRUE(near(torch::autograd::grad({loss.value}, {log_probs})[0],
                   {-wrong / 2, -wrong / 2, 0, 0, wrong, 0, 0, 0}));
}

TEST_P(Preferences, LongResponsesKeepTheirDigits) {
  const at::Tensor reference = place(normal({2, 8000}, 1).mul(0.2).sub(3).to(at::kBFloat16));
  const at::Tensor policy = reference + mat({{1.0 / 64}, {0}}, at::kBFloat16);
  EXPECT_TRUE(equals(
      preference_loss(policy, reference, {}, {.beta = 1}).metrics.at("rewards/margins"), {125}));
}

TEST_P(Preferences, APackedBatchEqualsThePaddedOne) {
  const at::Tensor mask = mat({{1, 1, 1}, {1, 0, 0}, {1, 1, 0}, {1, 1, 1}}, at::kBool);
  const at::Tensor x = leaf(place(normal({4, 3}, 1))), y = place(normal({4, 3}, 2));
  const Loss padded = preference_loss(x, y, mask, {.kind = "ipo"});
  const Loss flat = preference_loss(x.masked_select(mask), y.masked_select(mask), {},
                                    {.kind = "ipo", .offsets = vec({0, 3, 4, 6, 9}, at::kLong)});
  EXPECT_TRUE(near(flat.value, values_of(padded.value), kDoubleBound));
  EXPECT_TRUE(near(torch::autograd::grad({flat.value}, {x})[0],
                   values_of(torch::autograd::grad({padded.value}, {x})[0]), kDoubleBound));
}

TEST_P(Preferences, WrongCallsAreRefused) {
  const at::Tensor two = mat({{-1}, {-2}}), three = mat({{-1}, {-2}, {-3}});
  const auto refusal = [](const at::Tensor& x, const at::Tensor& y,
                          const PreferenceLossOptions& o) {
    return message_of<c10::ValueError>([&] { preference_loss(x, y, {}, o); });
  };
  EXPECT_TRUE(contains(refusal(three, three, {}), "as many rejected ones, but got shape [3, 1]"));
  EXPECT_TRUE(contains(refusal(two, {}, {}), "ref_log_probs must be given for kind 'dpo'"));
  EXPECT_TRUE(contains(refusal(two, two, {.kind = "orpo"}), "ref_log_probs must be left out"));
  EXPECT_TRUE(
      contains(refusal(two, two, {.kind = "ipo", .label_smoothing = 0.1}), "label_smoothing"));
}

class Covariances : public SubjectTest {
 protected:
  void SetUp() override {
    SubjectTest::SetUp();
    if (IsSkipped()) return;
    log_probs = place(normal({8, 250}, 1).sub(4).to(at::kFloat));
    advantages = place(normal({8, 250}, 2).to(at::kFloat));
    terms = (log_probs - log_probs.mean()) * (advantages - advantages.mean());
  }

  /// Where the loss is not PPO's. A further row is padding or bad.
  at::Tensor selected(const char* kind, double share) const {
    const auto extended = [&](const at::Tensor& x, double fill) {
      return at::cat({x, x.new_full({1, 250}, fill)});
    };
    const auto losses = [&](const char* name) {
      return policy_loss(extended(log_probs, 50), extended(log_probs - 0.1, kNan),
                         extended(advantages, 50), {},
                         {.kind = name, .reduction = "none", .cov_share = share})
          .value;
    };
    const at::Tensor differs = losses(kind).sub(losses("ppo")).abs().gt(1e-5);
    EXPECT_FALSE(differs[8].any().item<bool>());
    return differs.slice(0, 0, 8);
  }

  at::Tensor log_probs, advantages, terms;
};
RLGUARD_ON_EVERY_SUBJECT(Covariances);

TEST_P(Covariances, KlCovTakesTheLargest) {
  for (const auto& [share, count] : {std::pair(0.01, 20), {1e-9, 1}}) {
    const at::Tensor edge = std::get<0>(terms.flatten().topk(count))[-1];
    EXPECT_TRUE(same_bits(selected("kl_cov", share), terms.ge(edge)));
  }
  advantages.fill_(1);
  EXPECT_FALSE(selected("kl_cov", 0.5).any().item<bool>()) << "equal terms say nothing";
}

TEST_P(Covariances, ClipCovTakesItsShareFromAllOverTheBand) {
  const at::Tensor in_band = terms.gt(1).logical_and(terms.lt(5)), few = selected("clip_cov", 0.03);
  EXPECT_TRUE(same_bits(selected("clip_cov", 1), in_band));
  EXPECT_TRUE(equals(few.logical_and(in_band).sum(), {60}));
  EXPECT_TRUE(equals(few.sum(), {60}));
  // Three standard errors.
  EXPECT_NEAR(terms.masked_select(few).mean().item<double>(),
              terms.masked_select(in_band).mean().item<double>(), 0.3);
}

}  // namespace
}  // namespace rlguard::test
