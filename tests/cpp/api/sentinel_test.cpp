// What only the C++ forms of Guard, Sentinel and Monitor have. tests/python tests the logic that
// they share.
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adam.h>
#include <torch/serialize.h>

#include <sstream>

#include "rlguard/format.h"
#include "rlguard/rlguard.h"
#include "support/tensors.h"

namespace rlguard::test {
namespace {

void draw_gradients(torch::nn::Linear& model, uint64_t step) {
  for (const at::Tensor& parameter : model->parameters()) {
    parameter.mutable_grad() = normal(parameter.sizes(), step).to(at::kFloat);
  }
}

void warm_up(Sentinel& sentinel, torch::nn::Linear& model) {
  for (uint64_t step = 0; step < 50; ++step) {
    draw_gradients(model, step);
    ASSERT_FALSE(sentinel.check().cause().has_value());
  }
}

template <class Object>
void expect_round_trip(const Object& saved, Object& loaded) {
  std::stringstream file;
  torch::save(saved, file);
  torch::load(loaded, file);
  for (const auto& [key, tensor] : saved.state_dict()) {
    EXPECT_TRUE(same_bits(loaded.state_dict().at(key), tensor)) << key;
  }
}

TEST(Sentinel, NamesAFaultAndSkipsItsStep) {
  torch::nn::Linear model(30, 20);
  std::vector<std::string> reports;
  Sentinel sentinel(
      model->named_parameters(),
      {.mode = "skip", .reporter = [&](const std::string& text) { reports.push_back(text); }});
  warm_up(sentinel, model);
  model->weight.grad()[2][5].fill_(-64);
  const Verdict verdict = sentinel.check();
  EXPECT_TRUE(equals(verdict.ok, {0}));
  EXPECT_TRUE(equals(verdict.found_inf, {1}));
  const Cause cause = verdict.cause().value_or(Cause{});
  EXPECT_EQ(std::tie(cause.level, cause.tensor, cause.index, cause.value, cause.step),
            std::tuple("fault", "weight.grad", 65, -64, 50));
  EXPECT_TRUE(contains(fmt::format("{}", verdict),
                       "Sentinel: fault at step 50: weight.grad[2, 5] is -64, outside the range"));
  EXPECT_EQ(reports, std::vector{verdict.str()});
  EXPECT_TRUE(equals(model->bias.grad().abs().max(), {0}));
}

TEST(Sentinel, AWatchedActivationShowsWhereBackwardWentBad) {
  torch::nn::Linear first(3, 3), second(3, 1);
  Sentinel sentinel(first->named_parameters(), {.mode = "raise"});
  const at::Tensor hidden = first(normal({2, 3}, 1).to(at::kFloat));
  const at::Tensor root = hidden.mul(0).sqrt();  // Its slope at 0 is infinite.
  sentinel.watch("hidden", hidden);
  sentinel.watch("root", root);
  second(root).sum().backward();
  EXPECT_EQ(message_of<FaultError>([&] { sentinel.check(); }),
            "Sentinel: fault at step 0: hidden[0, 0] is nan");
}

TEST(Sentinel, ResumesFromAnArchive) {
  torch::nn::Linear model(30, 20);
  Sentinel saved(model->named_parameters()), loaded(model->named_parameters());
  warm_up(saved, model);
  expect_round_trip(saved, loaded);
  EXPECT_TRUE(same_bits(loaded.check(2.0).record, saved.check(2.0).record));
}

class GuardedLoop : public testing::Test {
 protected:
  bool step(uint64_t seed, double planted = 0) {
    optimizer.zero_grad();
    at::Tensor fault = at::zeros({20, 30});
    fault[2][5].fill_(planted);
    const at::Tensor loss = model(normal({16, 30}, seed).to(at::kFloat)).square().mean();
    (loss + model->weight.mul(fault).sum()).backward();
    torch::nn::utils::clip_grad_norm_(model->parameters(), 0.1);
    return guard.step();
  }

  torch::nn::Linear model{30, 20};
  torch::optim::Adam optimizer{model->parameters()};
  std::vector<std::string> reports;
  Guard guard{
      model, optimizer, {.reporter = [this](const std::string& text) { reports.push_back(text); }}};
};

TEST_F(GuardedLoop, SkipsAFaultThatAClipHasSpreadOrHidden) {
  for (uint64_t seed = 0; seed < 50; ++seed) ASSERT_TRUE(step(seed));
  const at::Tensor before = model->weight.detach().clone();
  EXPECT_FALSE(step(50, kNan));
  EXPECT_FALSE(step(51, 1e3));
  EXPECT_TRUE(same_bits(model->weight.detach(), before));
  ASSERT_EQ(reports.size(), 2);
  EXPECT_EQ(reports[0],
            "rlguard: fault at step 50: weight.grad[2, 5] is nan; the step was skipped");
  // The element's true gradient adds to the planted one.
  const std::string_view place = "weight.grad[2, 5] is ";
  ASSERT_TRUE(contains(reports[1], std::string(place)));
  EXPECT_NEAR(std::stod(reports[1].substr(reports[1].find(place) + place.size())), 1000, 0.2);
  EXPECT_TRUE(step(52));
  EXPECT_FALSE(same_bits(model->weight.detach(), before));

  Guard resumed(*model, optimizer);
  expect_round_trip(guard, resumed);
  EXPECT_EQ(resumed.metrics().at("rlguard/total_skipped_steps"), 2);
}

TEST_F(GuardedLoop, StopsOnALastingFaultUntilItIsRemoved) {
  for (uint64_t seed = 0; seed < 23; ++seed) ASSERT_FALSE(step(seed, kNan));
  EXPECT_TRUE(contains(message_of<FaultError>([&] { step(23, kNan); }), "at every step"));
  guard.remove();
  EXPECT_TRUE(step(24, kNan));
}

TEST_F(GuardedLoop, StopsOnANonfiniteWeight) {
  model->bias.detach()[3].fill_(kNan);
  EXPECT_TRUE(contains(message_of<FaultError>([&] { step(0); }), "bias[3] is nan"));
}

TEST(Guard, RestoresRunningStatisticsThatASkippedStepSpoiled) {
  torch::nn::BatchNorm1d model(4);
  torch::optim::Adam optimizer(model->parameters(), 0.1);
  Guard guard(model, optimizer, {.reporter = [](const std::string&) {}});
  model(at::full({3, 4}, kNan)).square().sum().backward();
  EXPECT_FALSE(guard.step());
  EXPECT_TRUE(same_bits(model->running_var, at::ones({4})));
}

TEST(Monitor, ReportsRaisesAndResumesFromAnArchive) {
  std::vector<std::string> reports;
  Monitor saved(
      {.max_bad_steps = 1, .reporter = [&](const std::string& text) { reports.push_back(text); }});
  const Health health = masked_mean(from_values({1, 2, kNan, 4, 5})).health;
  saved.record("mean", health);
  saved.record("nothing", Health());
  EXPECT_EQ(saved.step().at("rlguard/mean/nan"), 1);
  EXPECT_EQ(reports, std::vector{"Monitor: at step 0, in mean: " + health.str()});

  Monitor loaded({.max_bad_steps = 1});
  saved.record("mean", health);
  expect_round_trip(saved, loaded);
  EXPECT_TRUE(contains(message_of<FaultError>([&] { loaded.step(); }), "2 steps in a row"));
  EXPECT_EQ(loaded.counters().at("rlguard/total_faults"), 2);
}

}  // namespace
}  // namespace rlguard::test
