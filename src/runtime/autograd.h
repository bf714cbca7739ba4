// One autograd node for all operators: it saves the arguments and calls the backward operator.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include "core/job.h"
#include "runtime/operator.h"

namespace rlguard::ops {

/// The arguments of a call as its node keeps them. Tensors are kept apart, since they go through
/// `save_for_backward` for its version checks and hooks.
class SavedArguments {
 public:
  template <class T>
  void save(const T& argument) {
    if constexpr (std::is_same_v<T, at::Tensor>) {
      tensors.push_back(argument);
    } else if constexpr (std::is_same_v<T, std::optional<at::Tensor>>) {
      tensors.push_back(argument.value_or(at::Tensor()));
    } else {
      options.emplace_back(argument);
    }
  }

  Tensors tensors;
  std::vector<c10::IValue> options;
};

/// Gives them back in the same order, and after them the saved results.
struct ArgumentReader {
  const at::Tensor* tensor;
  const c10::IValue* option;

  template <class T>
  T next() {
    if constexpr (std::is_same_v<T, at::Tensor>) {
      return *tensor++;
    } else if constexpr (std::is_same_v<T, std::optional<at::Tensor>>) {
      const at::Tensor& saved = *tensor++;
      return saved.defined() ? T(saved) : std::nullopt;
    } else {
      return option++->to<T>();
    }
  }
};

/// Calls a backward operator, given a bit for each gradient that is needed.
using CallBackward = Tensors (*)(int64_t needs, const Tensors& gradients, ArgumentReader saved);

/// Whether a gradient is to be recorded for any of the differentiable arguments. It refuses
/// forward-mode derivatives.
bool needs_recording(const Operator& op, c10::ArrayRef<at::Tensor> inputs);

/// Gives the results of `forward`, with a history.
Tensors record(const Operator& op, c10::ArrayRef<at::Tensor> inputs, SavedArguments arguments,
               c10::function_ref<Tensors()> forward, CallBackward backward);

/// The kernel's gradients with the history of the same ones from `differentiable_backward`.
Tensors with_history(Tensors gradients, const Tensors& composite);

}  // namespace rlguard::ops
