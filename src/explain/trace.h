// What is known of one run of a step.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <unordered_map>

#include "explain/values.h"

namespace rlguard::explanation {

using ModuleName = std::optional<std::string>;

inline std::string module_of_weight(const std::string& name) {
  const size_t dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(0, dot);
}

/// A call of an operator, or the output of a module, or a finished gradient.
struct Event {
  std::string key;  ///< The same in another run, even if that has other events too.
  std::string operation;
  ModuleName module;
  bool is_backward = false;
  int forward = -1;  ///< In the backward pass: the call whose derivative this is part of...
  std::string differentiated;  ///< ... and its operation, or else autograd's name for the node.
  Summary results;
};

/// Where bad values came into the step.
struct Origin {
  enum Kind : uint8_t { kMade, kConstant, kInput, kWeight };

  Kind kind;
  std::string key;  ///< The same in another run.
  int event;        ///< That made them, or first passed them on.
  /// Only -inf, which no operation made. It may well be meant, as in an attention mask.
  bool may_be_mask = false;
  at::Tensor tensor = {};  ///< If it was there before the step.
  std::string name = {};   ///< Of a weight.
};

/// Copies of what an operator was given and gave.
struct Evidence {
  c10::OperatorHandle op;
  std::vector<c10::IValue> arguments;
  at::Tensor result;  ///< The first with a bad value.
  std::string source;
  std::vector<int64_t> batch;  ///< The shape of the model's input.
  bool is_time_major = false;  ///< An argument was made with its tokens first.
};

struct Trace {
  std::vector<Event> events;
  std::vector<Origin> origins;
  std::unordered_map<std::string, Evidence> evidence;  ///< By the event's key.

  /// The origins that may have reached the loss or, if that is finite, a gradient. Earliest first,
  /// and those that may be masks last.
  std::vector<int> suspects;
  bool loss_is_finite = true;
  /// The loss and the gradients, each with its event.
  std::vector<std::pair<int, at::Tensor>> results;
};

}  // namespace rlguard::explanation
