// Each operation behaves as an ordinary PyTorch operator.
#include <ATen/ops/_make_dual.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include "laws/harness.h"

namespace rlguard::test {
namespace {

using Operator = LawTest;
RLGUARD_FOR_OPERATIONS(Operator, always);

std::string signature(const at::Tensor& tensor) {
  if (!tensor.defined()) return "undefined";
  return c10::str(tensor.scalar_type(), tensor.sizes(), tensor.requires_grad() ? " tracked" : "");
}

Outcome without_gradients(Outcome outcome) {
  std::ranges::fill(outcome.gradients, at::Tensor());
  return outcome;
}

TEST_P(Operator, MetaGivesTheShapesAndDtypes) {
  for (const at::ScalarType dtype : kFloatingTypes) {
    const Call call = call_of({3, 4, 5}, dtype);
    const Outcome real = outcome_of(call);
    const Outcome meta = evaluate(operation(), placed(call, at::kMeta));
    for (const auto& [name, field] : meta.fields) {
      EXPECT_TRUE(field.is_meta()) << name;
      EXPECT_EQ(signature(field), signature(real.fields.at(name))) << name;
      EXPECT_EQ(field.strides(), real.fields.at(name).strides()) << name;
    }
    EXPECT_EQ(signature(meta.valid), signature(real.valid));
    EXPECT_EQ(signature(meta.health.tensor()), signature(real.health.tensor()));
    for (size_t a = 0; a < call.data.size(); ++a) {
      EXPECT_EQ(signature(meta.gradients[a]), signature(real.gradients[a]));
    }
  }
}

TEST_P(Operator, ResultsLieOnTheInputsDevice) {
  const Outcome outcome = outcome_of(call_of({3, 5}));
  for (const auto& [name, field] : outcome.fields) EXPECT_EQ(field.device(), subject().device);
  EXPECT_EQ(outcome.health.tensor().device(), subject().device);
  EXPECT_EQ(outcome.health.tensor().scalar_type(), at::kLong);
}

TEST_P(Operator, WorksWithoutAutograd) {
  const Call call = call_of({5, 37});
  const Outcome expected = without_gradients(outcome_of(call));
  {
    const c10::NoGradGuard no_grad;
    EXPECT_TRUE(identical(outcome_of(call), expected));
  }
  const c10::InferenceMode inference;
  Call of_inference_tensors = call_of({5, 37});
  of_inference_tensors.only_leaf = call.data.size();
  EXPECT_TRUE(identical(outcome_of(of_inference_tensors), expected));
}

TEST_P(Operator, AutocastChangesNothing) {
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    const Call call = call_of({5, 37}, dtype);
    const Outcome expected = outcome_of(call);
    const at::Tensor probe = mat({{1}});
    const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    const c10::impl::ForceDispatchKeyGuard autocast(keys.included_,
                                                    keys.excluded_ - c10::autocast_dispatch_keyset);
    ASSERT_NE(probe.mm(probe).scalar_type(), at::kFloat) << "autocast is not on";
    EXPECT_TRUE(identical(outcome_of(call), expected));
  }
}

using Backward = LawTest;
RLGUARD_FOR_OPERATIONS(Backward, is_differentiable);

TEST_P(Backward, ServesAnyOneArgument) {
  for (size_t a = 0; a < operation().arguments.size(); ++a) {
    Call call = call_of({5, 37});
    call.only_leaf = a;
    EXPECT_TRUE(is_right(call));
  }
}

TEST_P(Backward, StartsFromAnyOneField) {
  Call call = call_of({5, 37});
  for (const auto& [name, field] : expected_of(operation(), call).fields) {
    if (!field.differentiable) continue;
    call.edit_incoming = [only = name](const std::string& other, const at::Tensor& gradient) {
      return other == only ? gradient : at::Tensor();
    };
    EXPECT_TRUE(is_right(call)) << name;
  }
}

TEST_P(Backward, PassesANonfiniteGradientOn) {
  Call call = call_of({5, 37});
  const Expected expected = expected_of(operation(), call);
  const std::vector<Bounded>& ordinary = expected.gradients[0]->elements;
  const Values kept = call.mask ? values_of(*call.mask) : Values(ordinary.size(), 1);
  const size_t width = ordinary.size() / kept.size();
  for (const double incoming : {kInf, kNan}) {
    call.edit_incoming = [=](const std::string&, const at::Tensor& g) { return g.fill_(incoming); };
    const Values gradient = values_of(outcome_of(call).gradients[0]);
    for (size_t i = 0; i < gradient.size(); ++i) {
      if (kept[i / width] == 0) {
        ASSERT_EQ(gradient[i], 0) << "at masked element " << i << ", from " << incoming;
      } else if (ordinary[i].value != 0) {
        ASSERT_FALSE(std::isfinite(gradient[i])) << "at element " << i << ", from " << incoming;
      }
    }
  }
}

TEST_P(Backward, LetsAScaledLossOverflow) {
  Call call = call_of({5, 37}, at::kHalf);
  call.data[0].mul_(0.25);
  call.edit_incoming = [](const std::string&, const at::Tensor& gradient) {
    return gradient.sign().mul_(gradient.scalar_type() == at::kHalf ? kHalfMax : 0x1p24);
  };
  EXPECT_TRUE(is_right(call));
}

// The families test that a second derivative is right.
TEST_P(Backward, GivesASecondDerivativeOrRefusesItByName) {
  const Call call = placed(call_of({3, 5}), subject().device);
  const Outcome outcome = evaluate(operation(), call, /*create_graph=*/true);
  EXPECT_TRUE(identical(outcome, evaluate(operation(), call)));
  const auto again = [&] { outcome.gradients[0].square().add(call.data[0], 0).sum().backward(); };
  if (operation().second_derivative != SecondDerivative::kRefused) {
    again();
    const auto size = call.data[0].grad().abs().sum().item<double>();
    EXPECT_TRUE(operation().second_derivative == SecondDerivative::kZero ? size == 0 : size > 0)
        << size;
  } else {
    EXPECT_TRUE(contains(message_of<c10::Error>(again), operation().name));
  }
}

TEST_P(Backward, RefusesForwardModeByName) {
  namespace forward_ad = torch::autograd::forward_ad;
  const uint64_t level = forward_ad::enter_dual_level();
  const auto exit = c10::make_scope_exit([=] { forward_ad::exit_dual_level(level); });
  Call call = call_of({3, 5});
  call.only_leaf = call.data.size();
  call = placed(call, subject().device);
  call.data[0] = at::_make_dual(call.data[0], call.data[0].clone(), static_cast<int64_t>(level));
  EXPECT_TRUE(contains(message_of<c10::Error>([&] { operation().run(call); }), operation().name));
}

}  // namespace
}  // namespace rlguard::test
