#include "runtime/autograd.h"

#include <ATen/FuncTorchTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/where.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "runtime/call.h"

namespace rlguard {
namespace {

using ops::Tensors;
using torch::autograd::AutogradContext;

struct Invocation {
  const ops::Operator& op;
  ops::SavedArguments arguments;
  c10::function_ref<Tensors()> forward;
  ops::CallBackward backward;
  int64_t needs;
  Tensors results;
};

bool has_bit(int64_t bits, size_t k) { return ((bits >> k) & 1) != 0; }

/// Whether it is an intermediate result whose other readers would notice a write. Tensors that are
/// saved through hooks, as in activation checkpointing, have no version check.
bool is_expendable(const at::Tensor& input) {
  return !(input.is_view() ? input._base() : input).is_leaf() &&
         !at::SavedTensorDefaultHooks::get_hooks().has_value();
}

}  // namespace

// Not in the anonymous namespace, since autograd shows its name as the `grad_fn`.
struct GuardedOp : torch::autograd::Function<GuardedOp> {
  /// `inputs` has the first argument, and the others that need a gradient.
  static Tensors forward(AutogradContext* context, at::TensorList inputs, Invocation* call) {
    const ops::Operator& op = call->op;
    auto& [tensors, options] = call->arguments;
    if (call->results.empty()) call->results = call->forward();
    Tensors outputs;
    if (op.written != 0) context->mark_dirty(outputs = {inputs[0]});
    for (size_t k = 0; k < call->results.size(); ++k) {
      const at::Tensor& result = call->results[k];
      // Autograd takes no undefined output.
      if (has_bit(op.outputs, k))
        outputs.push_back(result.defined() ? result : ops::new_tensor(inputs[0], {0}, at::kFloat));
      if (has_bit(op.saved, k)) tensors.push_back(result);
    }
    if (op.reads_result) tensors[0] = outputs[0];
    context->save_for_backward(std::move(tensors));
    context->set_materialize_grads(false);
    // As IValues, which compiled autograd can tell apart.
    options.insert(options.end(), {call->needs, std::bit_cast<int64_t>(call->backward)});
    context->saved_data.emplace("", c10::ivalue::Tuple::create(std::move(options)));
    return outputs;
  }

  static Tensors backward(AutogradContext* context, const Tensors& gradients) {
    const auto& options = context->saved_data.begin()->second.toTupleRef().elements();
    const int64_t needs = options.end()[-2].toInt();
    const auto call_backward = std::bit_cast<ops::CallBackward>(options.end()[-1].toInt());
    const Tensors tensors = context->get_saved_variables();
    const bool is_last_use = !at::GradMode::is_enabled() &&
                             !at::areAnyTensorSubclassLike(tensors) &&
                             !torch::autograd::get_current_graph_task_keep_graph();
    // With nothing to record, the backward operator's own autograd kernel would only take time.
    std::optional<at::AutoDispatchBelowADInplaceOrView> below;
    const auto is_dual = [](const at::Tensor& x) { return x.defined() && x._fw_grad(0).defined(); };
    if (!at::GradMode::is_enabled() && std::ranges::none_of(gradients, is_dual)) below.emplace();
    const Tensors all = call_backward(is_last_use ? needs : needs & ~ops::Call::kMayOverwrite,
                                      gradients, {tensors.data(), options.begin()});
    Tensors results{has_bit(needs, 0) ? all[0] : at::Tensor()};
    for (size_t k = 1; k < all.size(); ++k) {
      if (has_bit(needs, k)) results.push_back(all[k]);
    }
    results.emplace_back();  // For the Invocation.
    return results;
  }
};

namespace {

/// torch.func refuses a C++ Function, whose forward would run above its transforms. So the operator
/// first goes through them as any other does, and the Function then only adds the node.
Tensors apply(at::TensorList inputs, Invocation& call) {
  if (!c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode) &&
      !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode)) {
    return GuardedOp::apply(inputs, &call);
  }
  call.results = call.forward();
  auto& transforms = at::functorch::functorchTLSAccessor();
  auto held = std::move(transforms);
  const c10::impl::ExcludeDispatchKeyGuard plain(
      c10::DispatchKeySet{c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                          c10::DispatchKey::FuncTorchDynamicLayerBackMode});
  const auto restore = c10::make_scope_exit([&] { transforms = std::move(held); });
  return GuardedOp::apply(inputs, &call);
}

}  // namespace

bool ops::needs_recording(const Operator& op, c10::ArrayRef<at::Tensor> inputs) {
  bool records = false;
  for (const at::Tensor& input : inputs) {
    if (!input.defined()) continue;
    TORCH_CHECK_NOT_IMPLEMENTED(!input._fw_grad(0).defined(), "rlguard::", op.name,
                                " has no forward-mode derivative");
    records = records || input.requires_grad();
  }
  // The kernel refuses a missing tensor by name.
  return records && inputs[0].defined() && at::GradMode::is_enabled();
}

Tensors ops::record(const Operator& op, c10::ArrayRef<at::Tensor> inputs, SavedArguments arguments,
                    c10::function_ref<Tensors()> forward, CallBackward backward) {
  Invocation call{op, std::move(arguments), forward, backward, 0};
  c10::SmallVector<at::Tensor, 4> tracked;
  for (size_t k = 0; k < inputs.size(); ++k) {
    if (inputs[k].requires_grad()) call.needs |= int64_t{1} << k;
    if (inputs[k].requires_grad() || k == 0) tracked.push_back(inputs[k]);
  }
  if (inputs[0].requires_grad() && is_expendable(inputs[0])) call.needs |= Call::kMayOverwrite;
  // Autograd itself would only object after the tensor had been overwritten.
  if (op.written != 0) torch::autograd::check_inplace(inputs[0], true);
  Tensors outputs = apply(tracked, call);
  // The differentiable results come first.
  for (int k = 0; k < std::popcount(op.outputs); ++k) {
    if (call.results[k].defined()) call.results[k] = std::move(outputs[k]);
  }
  return std::move(call.results);
}

Tensors ops::with_history(Tensors gradients, const Tensors& composite) {
  for (size_t k = 0; k < composite.size(); ++k) {
    at::Tensor& gradient = gradients[k];
    if (!gradient.defined()) continue;
    const at::Tensor own = composite[k].sum_to_size_symint(gradient.sym_sizes());
    const at::Tensor tracked = at::where(own.isfinite(), own, 0);
    gradient = gradient.sub(tracked.detach().sub(tracked).to(gradient.scalar_type()));
  }
  return gradients;
}

}  // namespace rlguard
