// Puts every operator into the dispatcher.
#include <ATen/core/LegacyTypeDispatch.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <span>

#include "ops/autograd.h"
#include "ops/faults.h"

namespace rlguard::ops {
namespace {

using torch::jit::Stack;

const Operators& all_operators() {
  static const Operators all = [] {
    Operators joined;
    for (const auto family :
         {log_ratio_operators, temperature_operators, normalize_operators, statistics_operators,
          running_stats_operators, loss_operators, advantage_operators, rollout_operators,
          density_operators, screen_operators, token_log_prob_operators, linear_log_prob_operators,
          divergence_operators, sample_operators, gradient_operators}) {
      std::ranges::move(family(), std::back_inserter(joined));
    }
    return joined;
  }();
  return all;
}

std::string_view operation_of(const Operator& definition) {
  std::string_view name = definition.name;
  if (name.starts_with('_')) name.remove_prefix(1);
  return name.substr(0, name.find('.'));
}

std::optional<int> place_of(const Operator& definition, const char* argument) {
  return torch::schema(("f(" + definition.arguments + ") -> ()").c_str())
      .argumentIndexWithName(argument);
}

class DeviceKernel : public c10::OperatorKernel {
 public:
  DeviceKernel(const Operator& definition, bool backward)
      : definition_(definition), backward_(backward) {
    const std::string_view returns = definition.returns;
    const size_t health = returns.find("Tensor health");
    if (backward || health == std::string_view::npos) return;
    health_ = std::ranges::count(returns.substr(0, health), ',');
    fault_log_ = fault_log_of(operation_of(definition));
    group_ = place_of(definition, "group");
    policy_ = place_of(definition, "on_nonfinite");
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) const {
    const size_t count = op.schema().arguments().size();
    const std::string_view name = operation_of(definition_);
    const auto arguments = torch::jit::last(*stack, count);
    const Call call(name, op.schema(), arguments, backward_,
                    fault_log_ + static_cast<int>(streak_of(arguments)));
    Tensors results = backward_ ? definition_.derivative.kernel(call) : definition_.kernel(call);
    if (call.oversight().guards && !results[health_].is_meta())
      oversee(call.oversight(), results[health_]);
    // A schema cannot leave a result out, so one that was not asked for is empty.
    for (at::Tensor& result : results) {
      if (result.defined()) continue;
      const auto some = std::ranges::find_if(results, &at::Tensor::defined);
      TORCH_CHECK(some != results.end(), "rlguard::", name, ": no gradient was asked for");
      result = new_tensor(*some, {0}, at::kFloat);
    }
    torch::jit::drop(*stack, count);
    std::ranges::move(results, std::back_inserter(*stack));
  }

 private:
  Streak streak_of(c10::ArrayRef<c10::IValue> arguments) const {
    if (group_ && !arguments[*group_].isNone()) return Streak::kShared;
    const bool differentiated = policy_ && arguments[*policy_].toStringRef() == kGuardWithGradient;
    return differentiated ? Streak::kDifferentiated : Streak::kPlain;
  }

  const Operator& definition_;
  bool backward_;
  int64_t health_ = 0;  ///< Its place among the results.
  int fault_log_ = 0;
  std::optional<int> group_, policy_;  ///< Their places among the arguments.
};

class AutogradKernel : public c10::OperatorKernel {
 public:
  using Caller = decltype(&call_with_autograd);

  AutogradKernel(const Operator& definition, Caller caller)
      : definition_(definition), caller_(caller), policy_(place_of(definition, "on_nonfinite")) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, Stack* stack) const {
    if (policy_ && caller_ == call_with_autograd) {
      const auto arguments = std::span(*stack).last(op.schema().arguments().size());
      const auto needs_gradient = [](const c10::IValue& x) {
        return x.isTensor() && x.toTensor().requires_grad();
      };
      if (at::GradMode::is_enabled() && std::ranges::any_of(arguments, needs_gradient) &&
          arguments[*policy_].toStringRef() == "guard")
        arguments[*policy_] = with_gradient_;
    }
    caller_(definition_, op, stack);
  }

 private:
  const Operator& definition_;
  Caller caller_;
  std::optional<int> policy_;
  c10::IValue with_gradient_{kGuardWithGradient};
};

void bump_versions(const c10::OperatorHandle& op, Stack* stack) {
  const auto& declared = op.schema().arguments();
  for (size_t i = 0; i < declared.size(); ++i) {
    const c10::IValue& argument = torch::jit::peek(*stack, i, declared.size());
    if (declared[i].alias_info() == nullptr) continue;
    for (const at::Tensor& written :
         argument.isList() ? argument.toTensorVector() : Tensors{argument.toTensor()}) {
      if (written.defined()) written.unsafeGetTensorImpl()->bump_version();
    }
  }
  const at::AutoDispatchBelowADInplaceOrView guard;
  op.callBoxed(stack);
}

/// PyTorch's own way with a negated view needs the operator to return what it writes.
void resolve_negations(const c10::OperatorHandle& op, Stack* stack) {
  const auto& declared = op.schema().arguments();
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  for (size_t i = 0; i < declared.size(); ++i) {
    const auto resolved = [&](const at::Tensor& given) {
      if (!given.defined() || !given.is_neg()) return given;
      at::Tensor plain = given.resolve_neg();
      if (declared[i].alias_info() != nullptr) written.emplace_back(given.tensor_data(), plain);
      return plain;
    };
    c10::IValue& argument = torch::jit::peek(*stack, i, declared.size());
    if (argument.isTensor()) argument = resolved(argument.toTensor());
    if (!argument.isTensorList()) continue;
    Tensors list = argument.toTensorVector();
    std::ranges::transform(list, list.begin(), resolved);
    argument = list;
  }
  op.callBoxed(stack);
  for (const auto& [given, plain] : written) given.copy_(plain);
}

template <class Functor, class... Arguments>
torch::CppFunction boxed(c10::DispatchKey key, const Arguments&... arguments) {
  return torch::dispatch(
      key, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Functor>(arguments...)));
}

void implement(torch::Library& library, const std::string& name, const Operator& definition,
               bool backward) {
  using Key = c10::DispatchKey;
  for (const Key key : {Key::CPU, Key::CUDA, Key::Meta, Key::CompositeExplicitAutograd}) {
    library.impl(name.c_str(), boxed<DeviceKernel>(key, definition, backward));
  }
}

std::string numbered(std::string_view prefix, int count) {
  std::string text;
  for (int k = 0; k < count; ++k) text += fmt::format("{}{}, ", prefix, k);
  return text;
}

void define_backward(torch::Library& library, const Operator& definition) {
  const Derivative& derivative = definition.derivative;
  const std::string name = backward_name(definition.name);
  std::string returns =
      numbered("Tensor gradient", derivative.inputs + (derivative.option != nullptr ? 1 : 0));
  returns.resize(returns.size() - 2);
  const std::string schema = fmt::format(
      "{}(int needs, {}{}{}) -> ({})", name, numbered("Tensor? grad", derivative.outputs),
      numbered("Tensor saved", derivative.saved), definition.arguments, returns);
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  implement(library, name, definition, true);
  if (derivative.differentiable != nullptr) {
    library.impl(name.c_str(), boxed<AutogradKernel>(c10::DispatchKey::Autograd, definition,
                                                     call_backward_with_autograd));
    return;
  }
  // This refuses a second derivative, by the backward operator's name.
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Autograd,
                                             torch::autograd::autogradNotImplementedFallback()));
}

void define(torch::Library& library, const Operator& definition) {
  const char* name = definition.name.c_str();
  const std::string schema =
      fmt::format("{}({}) -> {}", name, definition.arguments, definition.returns);
  std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag};
  if (definition.random) tags.push_back(at::Tag::nondeterministic_seeded);
  library.def(torch::schema(schema.c_str()), std::as_const(tags));
  implement(library, definition.name, definition, false);
  library.impl(name,
               boxed<AutogradKernel>(c10::DispatchKey::Autograd, definition, call_with_autograd));
  if (definition.arguments.find('!') != std::string::npos) {
    library.impl(name, torch::dispatch(c10::DispatchKey::ADInplaceOrView,
                                       torch::CppFunction::makeFromBoxedFunction<bump_versions>()));
    library.impl(name,
                 torch::dispatch(c10::DispatchKey::Negative,
                                 torch::CppFunction::makeFromBoxedFunction<resolve_negations>()));
  } else if (definition.derivative.kernel != nullptr) {
    // An in-place operator shares this with its twin.
    define_backward(library, definition);
  }
}

}  // namespace

TORCH_LIBRARY(rlguard, library) {
  for (const Operator& definition : all_operators()) define(library, definition);
}

}  // namespace rlguard::ops
