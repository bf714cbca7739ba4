// One autograd node for all operators: it saves the arguments and calls the backward operator.
#include "ops/autograd.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

namespace rlguard {
namespace {

using ops::Derivative;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using torch::jit::Stack;

struct Invocation {
  const ops::Operator& definition;
  const c10::OperatorHandle& op;
  Stack& stack;

  bool in_place() const { return op.schema().is_mutable(); }

  void call_below_autograd() const {
    if (in_place()) {
      const at::AutoDispatchBelowAutograd guard;
      op.callBoxed(stack);
    } else {
      const at::AutoDispatchBelowADInplaceOrView guard;
      op.callBoxed(stack);
    }
  }
};

bool is_tensor(const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); }

/// Whether it is an intermediate result whose other readers would notice a write. Tensors that are
/// saved through hooks, as in activation checkpointing, have no version check.
bool is_expendable(const at::Tensor& input) {
  return !(input.is_view() ? input._base() : input).is_leaf() &&
         !at::SavedTensorDefaultHooks::get_hooks().has_value();
}

}  // namespace

// Not in the anonymous namespace, since autograd shows its name as the `grad_fn`.
struct GuardedOp : torch::autograd::Function<GuardedOp> {
  /// The stack is left with all results; only the differentiable ones pass through autograd.
  static variable_list forward(AutogradContext* context, at::TensorList inputs,
                               const Invocation* call) {
    const Derivative& derivative = call->definition.derivative;
    const auto given = torch::jit::last(call->stack, call->op.schema().arguments().size());
    Stack arguments(given.begin(), given.end());
    call->call_below_autograd();
    const auto results = torch::jit::last(call->stack, call->op.schema().returns().size());

    variable_list outputs;
    for (int k = 0; k < derivative.outputs; ++k) {
      outputs.push_back(call->in_place() ? inputs[k] : results[k].toTensor());
    }
    if (call->in_place()) context->mark_dirty(outputs);
    if (derivative.reads_result) arguments[0] = outputs[0];
    arguments.insert(arguments.begin(), results.end() - derivative.saved, results.end());

    // Tensors go through save_for_backward, for its version checks and hooks.
    variable_list tensors;
    tensors.reserve(arguments.size());
    for (c10::IValue& argument : arguments) {
      tensors.push_back(argument.isTensor() ? std::exchange(argument, {}).toTensor()
                                            : at::Tensor());
    }
    int64_t needs = 0;
    for (size_t k = 0; k < inputs.size(); ++k) needs |= int64_t{inputs[k].requires_grad()} << k;
    if (inputs[0].requires_grad() && is_expendable(inputs[0])) needs |= ops::Call::kMayOverwrite;
    context->save_for_backward(tensors);
    context->set_materialize_grads(false);
    context->saved_data["operator"] = ops::backward_name(call->definition.name);
    context->saved_data["needs"] = needs;
    context->saved_data["arguments"] = c10::ivalue::Tuple::create(std::move(arguments));
    return outputs;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const int64_t needs = context->saved_data["needs"].toInt();
    const variable_list tensors = context->get_saved_variables();
    const auto& others = context->saved_data["arguments"].toTupleRef().elements();
    const bool is_last_use = !at::GradMode::is_enabled() &&
                             !at::areAnyTensorSubclassLike(tensors) &&
                             !torch::autograd::get_current_graph_task_keep_graph();
    Stack stack;
    stack.reserve(1 + gradients.size() + tensors.size());
    stack.emplace_back(is_last_use ? needs : needs & ~ops::Call::kMayOverwrite);
    for (const at::Tensor& gradient : gradients) {
      stack.push_back(gradient.defined() ? c10::IValue(gradient) : c10::IValue());
    }
    for (size_t i = 0; i < tensors.size(); ++i) {
      stack.push_back(tensors[i].defined() ? c10::IValue(tensors[i]) : others[i]);
    }

    const std::string name = "rlguard::" + context->saved_data["operator"].toStringRef();
    const size_t dot = std::min(name.find('.'), name.size());
    // With nothing to record, the backward operator's own autograd kernel would only take time.
    std::optional<at::AutoDispatchBelowADInplaceOrView> below;
    const auto is_dual = [](const at::Tensor& x) { return x.defined() && x._fw_grad(0).defined(); };
    if (!at::GradMode::is_enabled() && std::ranges::none_of(gradients, is_dual)) below.emplace();
    c10::Dispatcher::singleton()
        .findSchemaOrThrow(name.substr(0, dot).c_str(),
                           name.c_str() + std::min(dot + 1, name.size()))
        .callBoxed(stack);

    variable_list results;
    for (size_t k = 0; k < stack.size(); ++k) {
      results.push_back(((needs >> k) & 1) != 0 ? stack[k].toTensor() : at::Tensor());
    }
    // Any beyond the inputs are undefined, as autograd requires; one is for the Invocation.
    results.emplace_back();
    return results;
  }
};

std::string ops::backward_name(const std::string& name) {
  const size_t dot = std::min(name.find('.'), name.size());
  const bool in_place = name[dot - 1] == '_';
  return "_" + name.substr(0, in_place ? dot - 1 : dot) + "_backward" + name.substr(dot);
}

void ops::call_with_autograd(const Operator& definition, const c10::OperatorHandle& op,
                             Stack* stack) {
  const Invocation call{definition, op, *stack};
  const Derivative& derivative = definition.derivative;
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  variable_list inputs;
  bool records = false;
  const auto track = [&](const at::Tensor& input) {
    TORCH_CHECK_NOT_IMPLEMENTED(!input._fw_grad(0).defined(), "rlguard::", definition.name,
                                " has no forward-mode derivative");
    inputs.push_back(input);
    records = records || (input.requires_grad() && at::GradMode::is_enabled());
  };
  for (int k = 0; derivative.kernel != nullptr && k < derivative.inputs; ++k) {
    // The kernel refuses a missing tensor by name.
    if (!is_tensor(arguments[k])) return call.call_below_autograd();
    track(arguments[k].toTensor());
  }
  if (derivative.option != nullptr) {
    const c10::IValue& option =
        arguments[op.schema().argumentIndexWithName(derivative.option).value_or(0)];
    if (is_tensor(option)) track(option.toTensor());
  }
  if (!records) return call.call_below_autograd();

  // Autograd itself would only object after the tensor had been overwritten.
  if (call.in_place()) torch::autograd::check_inplace(inputs[0], true);
  const variable_list outputs = GuardedOp::apply(at::TensorList(inputs), &call);
  if (call.in_place()) return;
  std::ranges::copy(outputs, stack->end() - std::ssize(op.schema().returns()));
}

void ops::call_backward_with_autograd(const Operator& definition, const c10::OperatorHandle& op,
                                      Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const auto is_tracked = [](const c10::IValue& x) {
    return is_tensor(x) && x.toTensor().requires_grad();
  };
  Tensors twins;
  if (at::GradMode::is_enabled() && std::ranges::any_of(arguments, is_tracked)) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    twins =
        definition.derivative.differentiable(Call(definition.name, op.schema(), arguments, true));
  }
  Invocation{definition, op, *stack}.call_below_autograd();
  for (size_t k = 0; k < twins.size(); ++k) {
    c10::IValue& result = torch::jit::peek(*stack, k, twins.size());
    const at::Tensor gradient = result.toTensor();
    if (gradient.sym_sizes() != twins[k].sym_sizes()) continue;  // It was not asked for.
    // The kernel's values, with the twin's history.
    const at::Tensor tracked = twins[k].to(gradient.scalar_type(), false, true);
    tracked.tensor_data().copy_(gradient);
    result = tracked;
  }
}

}  // namespace rlguard
