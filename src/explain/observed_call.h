#pragma once

#include "explain/observer.h"

namespace rlguard::explanation {

struct Observer::Operator {
  c10::OperatorHandle handle;
  std::string name;
  bool is_composite;  ///< The operators that it calls are observed in its place.
  bool gives_values;  ///< Not a view, nor memory that has yet to be filled.
  bool is_literal;    ///< Its argument was just filled from Python's numbers.

  explicit Operator(const c10::OperatorHandle& op)
      : handle(op),
        name(op.schema().name()),
        is_composite(op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
                     !op.hasKernelForDispatchKey(c10::DispatchKey::CPU)),
        is_literal(name == "aten::lift_fresh") {
    const auto is_view = [](const c10::Argument& result) {
      return result.alias_info() != nullptr && !result.alias_info()->isWrite();
    };
    gives_values =
        is_literal || !(std::ranges::any_of(op.schema().returns(), is_view) ||
                        op.hasTag(at::Tag::inplace_view) || name == "aten::_unsafe_view" ||
                        name.starts_with("aten::empty") || name.starts_with("aten::new_empty"));
  }
};

struct Observer::Call : at::ObserverContext {
  const Operator* op = nullptr;  ///< Null for an autograd node.
  int event = -1;
  std::vector<at::Tensor> read, written;
  std::vector<std::pair<Origins, Summary>> overwritten;  ///< The bad values that `written` held.
  Summary constants;
  bool is_in_function = !c10::GradMode::is_enabled();  ///< As in a custom autograd function.
};

}  // namespace rlguard::explanation
