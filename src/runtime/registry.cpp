#include "runtime/registry.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include <bit>

#include "core/job.h"

namespace rlguard::ops {
namespace {

using torch::jit::Stack;
using Key = c10::DispatchKey;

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

void implement(torch::Library& library, const char* name, Kernels::Make device) {
  for (const Key key : {Key::CPU, Key::CUDA, Key::Meta, Key::CompositeExplicitAutograd}) {
    library.impl(name, key, device());
  }
}

std::string numbered(std::string_view prefix, int count) {
  std::string text;
  for (int k = 0; k < count; ++k) text += fmt::format("{}{}, ", prefix, k);
  return text;
}

void define_backward(torch::Library& library, const Operator& op, const Kernels& kernels) {
  const std::string name = backward_name(op);
  std::string arguments = op.arguments;
  if (op.written != 0) arguments.erase(arguments.find('('), std::strlen("(a!)"));
  std::string returns = numbered("Tensor gradient", std::popcount(op.inputs));
  returns.resize(returns.size() - 2);
  const std::string schema =
      fmt::format("{}(int needs, {}{}{}) -> ({})", name,
                  numbered("Tensor? grad", std::max(std::popcount(op.outputs), 1)),
                  numbered("Tensor? saved", std::popcount(op.saved)), arguments, returns);
  library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  implement(library, name.c_str(), kernels.backward);
  // The fallback refuses a second derivative, by the backward operator's name.
  library.impl(
      name.c_str(), Key::Autograd,
      op.twice ? kernels.backward_autograd() : torch::autograd::autogradNotImplementedFallback());
}

}  // namespace

std::string backward_name(const Operator& op) {
  return fmt::format("_{}_backward", op.operation());
}

c10::OperatorHandle find_operator(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("rlguard::" + name).c_str(), "");
}

void define(torch::Library& library, const Operator& op, const Kernels& kernels) {
  const std::string schema = fmt::format("{}({}) -> ({})", op.name, op.arguments, op.returns);
  std::vector<at::Tag> tags{at::Tag::pt2_compliant_tag};
  if (op.random) tags.push_back(at::Tag::nondeterministic_seeded);
  library.def(torch::schema(schema.c_str()), std::as_const(tags));
  implement(library, op.name, kernels.device);
  library.impl(op.name, Key::Autograd, kernels.autograd());
  if (op.written != 0) {
    library.impl(op.name, Key::ADInplaceOrView, kernels.in_place());
    library.impl(op.name, Key::Negative,
                 torch::CppFunction::makeFromBoxedFunction<resolve_negations>());
  }
  if (op.inputs != 0) define_backward(library, op, kernels);
}

}  // namespace rlguard::ops
