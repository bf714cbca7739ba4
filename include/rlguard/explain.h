// Traces a bad training step to its first cause, by running it again.
#pragma once

#include <functional>
#include <ostream>

#include "rlguard/types.h"

namespace rlguard {

/// Why a step's loss or gradients are bad. What is not known is empty.
struct RLGUARD_API Explanation {
  /// "clean"; "input" or "weight" if the value was bad before the step; "forward" or "backward" if
  /// an operation made it; "unrepeatable" if two runs differed beyond rounding.
  std::string kind = "clean";
  /// As `named_modules` has it. LibTorch's modules have no hooks, so in C++ it is the last module
  /// whose weight the step had read.
  std::optional<std::string> module;
  /// Such as "aten::addmm". In the backward pass, the operator whose derivative was being taken.
  std::string operation;
  std::vector<int64_t> rows;        ///< Of the batch.
  std::string source;               ///< The line of Python that called the operator.
  std::vector<std::string> inputs;  ///< The range of each of its tensors.
  std::string cause, cure;

  std::string str() const;
};

inline std::ostream& operator<<(std::ostream& out, const Explanation& explanation) {
  return out << explanation.str();
}

/// Runs `step`, which gives the loss, and its backward pass, twice or a few times. Weights,
/// buffers, inputs, gradients and random state are left as they were found.
RLGUARD_API Explanation explain(const std::function<at::Tensor()>& step,
                                const NamedTensors& parameters, const NamedTensors& buffers);

/// `model` is a torch::nn::Module, or a holder of or pointer to one.
template <class Model>
Explanation explain(const std::function<at::Tensor()>& step, const Model& model) {
  const auto& module = detail::module_of(model);
  return explain(step, module.named_parameters(), module.named_buffers());
}

}  // namespace rlguard
