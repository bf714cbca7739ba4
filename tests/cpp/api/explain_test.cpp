#include "rlguard/explain.h"

#include <gtest/gtest.h>
#include <torch/nn/modules/linear.h>

#include <random>

namespace rlguard::test {
namespace {

/// A Gaussian policy, with a place for a fault after each layer.
struct FaultyPolicy : torch::nn::Module {
  std::vector<torch::nn::Linear> layers;
  int faulty = -1;
  std::function<at::Tensor(const at::Tensor&)> fault;

  FaultyPolicy() {
    for (int k = 0; k < 5; ++k)
      layers.push_back(register_module("layer" + std::to_string(k), torch::nn::Linear(12, 12)));
  }

  at::Tensor loss(at::Tensor x) {
    for (int k = 0; k < std::ssize(layers); ++k) {
      x = layers[k](x);
      if (k == faulty) x = fault(x);
      x = x * x.sigmoid();
    }
    return (x - at::randn_like(x)).square().mean();
  }
};

TEST(Explain, NamesFaultsPlantedAtRandom) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    const auto policy = std::make_shared<FaultyPolicy>();
    const at::Tensor observations = at::randn({7, 12});
    const auto step = [&] { return policy->loss(observations); };
    ASSERT_EQ(explain(step, policy).kind, "clean");

    const int layer = seed % 8 == 0 ? 0 : static_cast<int>(random() % 5);
    const auto row = static_cast<int64_t>(random() % 7);
    const at::Tensor kept = at::arange(7).ne(row).unsqueeze(1);
    int calls = 0;
    const std::pair<const char*, decltype(policy->fault)> faults[] = {
        {"input", nullptr},
        {"weight", nullptr},
        {"forward", [&](const at::Tensor& x) { return (x.abs() * kept).log(); }},
        {"forward", [&](const at::Tensor& x) { return at::where(kept, x, 1e3).exp(); }},
        {"forward",
         [&](const at::Tensor& x) { return x.masked_fill(~kept, -INFINITY).softmax(1); }},
        {"backward", [&](const at::Tensor& x) { return (x.abs() * kept).sqrt(); }},
        {"backward", [&](const at::Tensor& x) { return at::where(kept, x / kept, 0); }},
        {"unrepeatable", [&](const at::Tensor& x) { return calls++ == 1 ? x + 30 * ~kept : x; }}};
    const auto& [kind, fault] = faults[seed % 8];
    policy->fault = fault;
    policy->faulty = fault ? layer : -1;
    if (seed % 8 == 0) observations[row][3] = NAN;
    if (seed % 8 == 1) policy->layers[layer]->weight.detach()[row][3] = NAN;

    const Explanation report = explain(step, *policy);
    EXPECT_EQ(report.kind, kind) << report;
    EXPECT_EQ(report.module, "layer" + std::to_string(layer)) << report;
    if (seed % 8 != 1 && seed % 8 != 7) {
      EXPECT_EQ(report.rows, std::vector{row}) << report;
    }
    EXPECT_FALSE(policy->layers[0]->weight.grad().defined());
  }
}

TEST(Explain, PassesOnAnErrorThatNoBadValueExplains) {
  const torch::nn::Linear model(2, 2);
  EXPECT_THROW(explain([&] { return model->weight.view({5}); }, model), c10::Error);
  EXPECT_THROW(explain([&] { return model->weight; }, model), c10::ValueError);
  EXPECT_EQ(explain([&] { return model->weight.sum(); }, model).kind, "clean");
}

}  // namespace
}  // namespace rlguard::test
