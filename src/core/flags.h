// Refuses what is given as a mask or as episode flags, but is none.
#pragma once

#include <ATen/core/Tensor.h>

namespace rlguard::ops {

/// Bool: where a tensor is negative, fractional or not finite.
at::Tensor non_flags(const at::Tensor& flags);

/// Throws a ValueError that says what to pass. It waits for the tensor's device. `argument` is one
/// of a kernels::Culprit's.
void refuse_non_flags(std::string_view operation, const at::Tensor& flags, int argument);

/// What a wrong call of this kind must do instead, such as "mask must hold ...".
const char* flags_rule(int argument);

/// Without the dimensions that are expanded, and contiguous.
at::Tensor own_elements(const at::Tensor& tensor);

}  // namespace rlguard::ops
