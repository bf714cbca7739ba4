// Says in plain words why an operator gave a bad value.
#pragma once

#include "explain/trace.h"

namespace rlguard::explanation {

struct Cause {
  std::string what, cure;
};

bool is_softmax(std::string_view operation);
bool is_product(std::string_view operation);

/// `call` has a bad result. In the backward pass, `forward` is the call that it differentiates, if
/// that is known.
Cause cause_of(const Evidence& call, bool is_backward, const Evidence* forward);

std::string dtype_name(at::ScalarType dtype);

}  // namespace rlguard::explanation
