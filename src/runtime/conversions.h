// From the types of the public calls to those of the schemas.
#pragma once

#include "rlguard/types.h"

namespace rlguard::ops {

/// A number becomes a 0-dim tensor that does not widen the result for `data`.
inline std::optional<at::Tensor> as_tensor(const NumberOrTensor& value, const at::Tensor& data) {
  const std::optional<double> number = value.number();
  if (!number || !data.defined()) return value.tensor();
  return data.new_full({}, *number, data.scalar_type() == at::kDouble ? at::kDouble : at::kFloat);
}

template <class T>
std::optional<std::vector<T>> as_list(const std::optional<std::pair<T, T>>& pair) {
  if (!pair) return std::nullopt;
  return std::vector{pair->first, pair->second};
}

inline std::vector<std::string> names_of(const std::vector<RejectionRule>& rules) {
  std::vector<std::string> names;
  names.reserve(rules.size());
  for (const RejectionRule& rule : rules) names.push_back(rule.name);
  return names;
}

/// The low bound of a rule that gives none. The Python package passes it too.
inline constexpr double kNoLowBound = -1;

inline std::vector<double> bounds_of(const std::vector<RejectionRule>& rules) {
  std::vector<double> bounds;
  for (const RejectionRule& rule : rules)
    bounds.insert(bounds.end(), {rule.low.value_or(kNoLowBound), rule.high});
  return bounds;
}

}  // namespace rlguard::ops
