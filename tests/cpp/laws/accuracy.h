// The worst errors that the law tests met. With RLGUARD_ACCURACY set, they are printed at the end.
#pragma once

#include "laws/oracle.h"

namespace rlguard::test {

/// Only float32 results are noted, and only where no subnormal's rounding is most of the bound.
void note_errors(const Operation& operation, bool is_gradient, const at::Tensor& actual,
                 const ExpectedTensor& expected);

}  // namespace rlguard::test
