// The dispatcher's typed kernels for an operator, made from its generated Call.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <bit>

#include "runtime/autograd.h"
#include "runtime/call.h"
#include "runtime/faults.h"
#include "runtime/registry.h"

namespace rlguard::ops {

/// Calls `use` on each defined tensor that an argument holds.
template <class T, class Use>
void each_tensor(const T& argument, Use use) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    if (argument.defined()) use(argument);
  } else if constexpr (std::is_same_v<T, std::optional<at::Tensor>>) {
    if (argument.has_value()) each_tensor(*argument, use);
  } else if constexpr (std::is_same_v<T, at::TensorList>) {
    for (const at::Tensor& tensor : argument) each_tensor(tensor, use);
  }
}

template <class... A>
bool any_needs_gradient(const A&... arguments) {
  bool found = false;
  (each_tensor(arguments, [&](const at::Tensor& x) { found = found || x.requires_grad(); }), ...);
  return found && at::GradMode::is_enabled();
}

template <size_t kCount>
Results<kCount> to_tuple(Tensors tensors) {
  tensors.resize(kCount);
  return [&]<size_t... K>(std::index_sequence<K...>) {
    return Results<kCount>(std::move(tensors[K])...);
  }(std::make_index_sequence<kCount>());
}

template <class... T>
Tensors to_vector(std::tuple<T...> tuple) {
  Tensors tensors;
  tensors.reserve(sizeof...(T));
  std::apply([&](T&... each) { (tensors.push_back(std::move(each)), ...); }, tuple);
  return tensors;
}

inline std::optional<at::Tensor> ones_for(const std::optional<at::Tensor>& x) {
  return x.has_value() && x->defined() ? x->new_ones_symint(x->sym_sizes()) : x;
}

template <class C>
inline constexpr int kOutputsOf = std::max(std::popcount(C::kOperator.outputs), 1);

/// `K` counts the incoming gradients and the saved results.
template <class C, class Read = decltype(&C::read),
          class K = std::make_index_sequence<kOutputsOf<C> + std::popcount(C::kOperator.saved)>>
class Dispatch;

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher fixes the types.
template <class C, class... A, size_t... K>
class Dispatch<C, void (C::*)(A...), std::index_sequence<K...>> {
  static constexpr const Operator& kOp = C::kOperator;
  static constexpr size_t kGradients = std::popcount(kOp.inputs);
  using Returned = Results<kOp.results>;
  using Gradients = Results<kGradients>;
  using Optional = std::optional<at::Tensor>;

 public:
  /// For C++ callers.
  static Returned call(A... arguments) {
    const CppCaller caller;
    return dispatch(arguments...);
  }

  static void define(torch::Library& library) {
    if constexpr (kOp.health >= 0) fault_log = fault_log_of(kOp.operation());
    Kernels kernels{made<on_device>, made<with_autograd>};
    if constexpr (kOp.written != 0) kernels.in_place = made<in_place>;
    if constexpr (kOp.inputs != 0) kernels.backward = made<backward_on_device>;
    if constexpr (kOp.twice) kernels.backward_autograd = made<backward_with_autograd>;
    ops::define(library, kOp, kernels);
  }

 private:
  inline static int fault_log = 0;

  template <auto kKernel>
  static torch::CppFunction made() {
    return torch::CppFunction(kKernel);
  }

  static Returned dispatch(A... arguments) {
    static const auto handle = find_operator(kOp.name).typed<Returned(A...)>();
    return handle.call(arguments...);
  }

  static Gradients dispatch_backward(int64_t needs, Repeated<K, const Optional&>... context,
                                     A... arguments) {
    static const auto handle =
        find_operator(backward_name(kOp)).template typed<decltype(backward_on_device)>();
    return handle.call(needs, context..., arguments...);
  }

  /// It serves Meta too: a kernel checks and allocates, and `run` then does nothing.
  static Returned on_device(A... arguments) {
    C call;
    call.speak_for(kOp.operation(), fault_log);
    call.read(arguments...);
    Tensors results = forward(std::as_const(call));
    if constexpr (kOp.health >= 0) call.end_forward(results[kOp.health]);
    return to_tuple<kOp.results>(std::move(results));
  }

  static C backward_call(int64_t needs, Repeated<K, const Optional&>... context, A... arguments) {
    C call;
    call.speak_for(kOp.operation(), fault_log);
    call.begin_backward(needs, kOutputsOf<C>, {&context...});
    call.read(arguments...);
    return call;
  }

  static Gradients backward_on_device(int64_t needs, Repeated<K, const Optional&>... context,
                                      A... arguments) {
    return to_tuple<kGradients>(backward(backward_call(needs, context..., arguments...)));
  }

  static Returned in_place(A... arguments) {
    const auto bump = [](const at::Tensor& x) { x.unsafeGetTensorImpl()->bump_version(); };
    int k = 0;
    ((((kOp.written >> k++) & 1) != 0 ? each_tensor(arguments, bump) : void()), ...);
    const at::AutoDispatchBelowADInplaceOrView below;
    return dispatch(arguments...);
  }

  static Returned below_autograd(A... arguments) {
    const std::conditional_t<kOp.written != 0, at::AutoDispatchBelowAutograd,
                             at::AutoDispatchBelowADInplaceOrView>
        below;
    return dispatch(arguments...);
  }

  static Returned with_autograd(A... arguments) {
    if constexpr (kOp.policy >= 0) {
      std::string_view& policy = std::get<kOp.policy>(std::tie(arguments...));
      if (policy == "guard" && any_needs_gradient(arguments...)) policy = kGuardWithGradient;
    }
    if constexpr (kOp.inputs != 0) {
      at::Tensor inputs[kGradients];
      int k = 0, found = 0;
      const auto take = [&](const auto& argument) {
        if (((kOp.inputs >> k++) & 1) == 0) return;
        each_tensor(argument, [&](const at::Tensor& x) { inputs[found] = x; });
        ++found;
      };
      (take(arguments), ...);
      if (needs_recording(kOp, inputs)) {
        SavedArguments saved;
        saved.tensors.reserve(sizeof...(A));
        saved.options.reserve(sizeof...(A) + 2);
        (saved.save(arguments), ...);
        const auto forward = [&] { return to_vector(below_autograd(arguments...)); };
        return to_tuple<kOp.results>(record(kOp, inputs, std::move(saved), forward, from_node));
      }
    }
    return below_autograd(arguments...);
  }

  static Tensors from_node(int64_t needs, const Tensors& gradients, ArgumentReader saved) {
    // Braces fix the order of evaluation.
    const std::tuple<std::decay_t<A>...> arguments{saved.next<std::decay_t<A>>()...};
    ArgumentReader incoming{gradients.data(), nullptr};
    const Optional context[]{(K < kOutputsOf<C> ? incoming : saved).template next<Optional>()...};
    return to_vector(std::apply(
        [&](const auto&... each) { return dispatch_backward(needs, context[K]..., each...); },
        arguments));
  }

  static Gradients backward_with_autograd(int64_t needs, Repeated<K, const Optional&>... context,
                                          A... arguments) {
    const bool records = any_needs_gradient(context..., arguments...);
    const auto run_kernel = [&](const auto&... given) {
      // Or an outer transform of torch.func would record the same derivative again.
      const at::AutoGradMode mode(at::GradMode::is_enabled() && !records);
      const at::AutoDispatchBelowADInplaceOrView below;
      return to_vector(dispatch_backward(needs, given..., arguments...));
    };
    if (!records) return to_tuple<kGradients>(run_kernel(context...));
    const auto unit = [&] {
      return run_kernel((K < kOutputsOf<C> ? ones_for(context) : context)...);
    };
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const Tensors composite =
        differentiable_backward(backward_call(needs, context..., arguments...), unit);
    return to_tuple<kGradients>(with_history(run_kernel(context...), composite));
  }
};
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace rlguard::ops
