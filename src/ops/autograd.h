#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "ops/operator.h"

namespace rlguard::ops {

/// The name of an operator's backward operator, with the same overload.
std::string backward_name(const std::string& name);

/// The Autograd kernel of every operator. `definition` must live for ever.
void call_with_autograd(const Operator& definition, const c10::OperatorHandle& op,
                        torch::jit::Stack* stack);

/// The same for the backward operator of one whose derivative is `differentiable`.
void call_backward_with_autograd(const Operator& definition, const c10::OperatorHandle& op,
                                 torch::jit::Stack* stack);

}  // namespace rlguard::ops
