// How the public functions reach their operators: always through the dispatcher.
#pragma once

#include <ATen/core/ivalue.h>

#include <vector>

#include "rlguard/types.h"

namespace rlguard::api {

/// Calls `rlguard::name` with all of its arguments, in the schema's order.
std::vector<at::Tensor> call(const char* name, const char* overload,
                             std::vector<c10::IValue> arguments);

inline std::vector<at::Tensor> call(const char* name, std::vector<c10::IValue> arguments) {
  return call(name, "", std::move(arguments));
}

/// None for a missing or undefined tensor.
inline c10::IValue optional(const std::optional<at::Tensor>& tensor) {
  return tensor.has_value() && tensor->defined() ? c10::IValue(*tensor) : c10::IValue();
}

/// A number becomes a 0-dim tensor that does not widen the result for `data`.
inline c10::IValue as_tensor(const NumberOrTensor& value, const at::Tensor& data) {
  const std::optional<double> number = value.number();
  if (!number || !data.defined()) return optional(value.tensor());
  return data.new_full({}, *number, data.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
}

inline Guarded guarded(const std::vector<at::Tensor>& results) {
  return {results[0], results[1], Health(results[2])};
}

inline Reduced reduced(const std::vector<at::Tensor>& results) {
  return {results[0], Health(results[1])};
}

}  // namespace rlguard::api
