// Puts an operator into the dispatcher.
#pragma once

#include <torch/library.h>

#include "runtime/operator.h"

namespace rlguard::ops {

/// Each makes a kernel, since a registration uses one up. Those that are not needed are null.
struct Kernels {
  using Make = torch::CppFunction (*)();
  Make device = nullptr, autograd = nullptr, in_place = nullptr;
  Make backward = nullptr, backward_autograd = nullptr;
};

/// Its arguments are `needs`, the incoming gradients, the saved results and the forward arguments.
std::string backward_name(const Operator& op);

void define(torch::Library& library, const Operator& op, const Kernels& kernels);

c10::OperatorHandle find_operator(const std::string& name);

}  // namespace rlguard::ops
