// What codegen/ says of an operator.
#pragma once

#include <ATen/core/Tensor.h>

#include <tuple>

namespace rlguard::ops {

struct Operator {
  const char* name;
  const char* arguments;
  const char* returns;
  int results;
  int health;  ///< Its place among the results, or -1.
  int policy;  ///< The place of `on_nonfinite` among the arguments, or -1.

  /// These four have a bit for each argument or result. An in-place operator does not return the
  /// tensor that it writes, since a compiler could not then functionalise it.
  unsigned written = 0;
  unsigned inputs = 0;   ///< Those that get a gradient; the first argument always does.
  unsigned outputs = 0;  ///< The differentiable results.
  unsigned saved = 0;    ///< The results that backward sees.

  bool reads_result = false;  ///< Backward sees the first output in place of the first argument.
  /// `differentiable_backward` gives the gradients in ATen operations, whose own derivatives then
  /// stand for the kernel's. Without it, a second derivative is refused.
  bool twice = false;
  bool random = false;

  /// As messages name it.
  constexpr std::string_view operation() const { return name + (name[0] == '_' ? 1 : 0); }
};

template <size_t, class T>
using Repeated = T;

template <size_t... K>
std::tuple<Repeated<K, at::Tensor>...> tuple_of(std::index_sequence<K...>);

/// One that was not asked for is undefined.
template <size_t kCount>
using Results = decltype(tuple_of(std::make_index_sequence<kCount>()));

}  // namespace rlguard::ops
