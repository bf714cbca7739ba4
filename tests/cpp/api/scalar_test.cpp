// The formulas of rlguard/scalar.h give what the operators give, which the law suite checks.
#include "rlguard/scalar.h"

#include <ATen/ops/ones_like.h>

#include "rlguard/rlguard.h"
#include "support/tensors.h"

namespace rlguard::test {
namespace {

template <class T, class Operator, class Formula>
void expect_same_in(Operator call, Formula formula) {
  const at::ScalarType dtype = c10::CppTypeToScalarType<T>::value;
  const Values a{-1, -0.5, -30, -2, kNan, -1e-3, -1, -3e38, -0.7, 2};
  const Values b{-1.1, -1.5, -1, -1.7, -1, -1e-3, -kInf, 3e38, -0.2, 1};
  const Values c{1, 2, 0.5, -1, 1, 3e38, 1, 1, -2, 0};
  const at::Tensor x = leaf(from_values(a, dtype));
  const auto result = call(x, from_values(b, dtype), from_values(c, dtype));
  result.value.backward(at::ones_like(x));
  Values values, slopes, valid;
  for (size_t i = 0; i < a.size(); ++i) {
    const scalar::Result<T> one = formula(T(a[i]), T(b[i]), T(c[i]));
    values.push_back(one.value);
    slopes.push_back(one.slope);
    valid.push_back(one.valid ? 1 : 0);
  }
  EXPECT_TRUE(near(result.value, values));
  EXPECT_TRUE(near(x.grad(), slopes));
  EXPECT_TRUE(equals(result.valid, valid));
}

template <class Operator, class Formula>
void expect_same(Operator call, Formula formula) {
  expect_same_in<float>(call, formula);
  expect_same_in<double>(call, formula);
}

auto policy(const char* kind) {
  return [kind](const at::Tensor& x, const at::Tensor& y, const at::Tensor& z) {
    return policy_loss(x, y, z, {}, {.kind = kind, .reduction = "none"});
  };
}

TEST(Scalar, PolicyLosses) {
  expect_same(policy("ppo"), [](auto x, auto y, auto z) { return scalar::ppo(x, y, z); });
  expect_same(policy("cispo"), [](auto x, auto y, auto z) { return scalar::cispo(x, y, z); });
  expect_same(policy("sapo"), [](auto x, auto y, auto z) { return scalar::sapo(x, y, z); });
}

TEST(Scalar, OtherLosses) {
  expect_same([](const auto& x, const auto& y,
                 const auto&) { return kl_estimate(x, y, {}, {.reduction = "none"}); },
              [](auto x, auto y, auto) { return scalar::kl_estimate(x, y); });
  expect_same([](const auto& x, const auto& y,
                 const auto& z) { return value_loss(x, y, z, {}, {.reduction = "none"}); },
              [](auto x, auto y, auto z) { return scalar::value_loss(x, y, z); });
}

TEST(Scalar, LogRatioAndDensities) {
  expect_same([](const auto& x, const auto& y, const auto&) { return masked_log_ratio(x, y); },
              [](auto x, auto y, auto) { return scalar::log_ratio(x, y); });
  expect_same([](const auto& x, const auto&, const auto&) { return log1mexp(x); },
              [](auto x, auto, auto) { return scalar::log1mexp(x); });
  expect_same(
      [](const auto& x, const auto& y, const auto& z) { return tanh_normal_log_prob(x, y, z); },
      [](auto x, auto y, auto z) { return scalar::tanh_normal_log_prob(x, y, z); });
  expect_same([](const auto& x, const auto& y, const auto& z) { return normal_log_prob(x, y, z); },
              [](auto x, auto y, auto z) { return scalar::normal_log_prob(x, y, z); });
}

}  // namespace
}  // namespace rlguard::test
