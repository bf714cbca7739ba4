// What the rows of the table are made from.
#pragma once

#include <algorithm>

#include "laws/operation.h"
#include "rlguard/results.h"

namespace rlguard::test {

/// On this grid, which rounding to half precision keeps, no ratio comes near enough to a clip
/// bound for float32 and the reference to disagree about its side.
inline Argument log_probs(std::string name, bool differentiable) {
  return {.name = std::move(name),
          .differentiable = differentiable,
          .mean = -2,
          .spread = 0.4,
          .step = 1.0 / 1024};
}

inline Argument numbers(std::string name, bool differentiable = true) {
  return {.name = std::move(name),
          .differentiable = differentiable,
          .may_be_integer = true,
          .mean = 1.5,
          .spread = 3};
}

/// Some rows are greedy, but a lone temperature is not.
inline Argument temperatures(Argument::Extent extent) {
  return {.name = "temperature",
          .extent = extent,
          .differentiable = true,
          .may_be_integer = true,
          .mean = 1.3,
          .spread = extent == Argument::kScalar ? 0.05 : 1};
}

/// A copy that is no leaf and, unless its elements overlap, has the strides of the original.
inline at::Tensor writable(const at::Tensor& tensor) {
  if (std::ranges::count(tensor.strides(), 0) > 0) return tensor.clone();
  return tensor.new_empty_strided(tensor.sizes(), tensor.strides()).copy_(tensor);
}

inline Result result_of(const Guarded& out) {
  return {{{"value", out.value}}, out.valid, out.health};
}
inline Result result_of(const Reduced& out) { return {{{"value", out.value}}, {}, out.health}; }

template <class Options>
Options for_call(Options options, const Call& call) {
  options.on_nonfinite = call.policy;
  if constexpr (requires { options.offsets; }) options.offsets = call.offsets;
  if constexpr (requires { options.dim; }) {
    // Packed data has one dimension, and names its rows by -1.
    if (call.offsets && options.dim == 1) options.dim = -1;
  }
  return options;
}

/// The losses, advantages and rollout correction.
std::vector<Operation> step_rows();
std::vector<Operation> core_variations();
std::vector<Operation> density_rows();
std::vector<Operation> density_variations();
std::vector<Operation> vocabulary_rows();
std::vector<Operation> vocabulary_variations();

}  // namespace rlguard::test
