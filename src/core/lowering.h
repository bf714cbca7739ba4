#pragma once

#include "core/job.h"

namespace rlguard::ops {

kernels::DType dtype_of(const at::Tensor& tensor);

/// Fills in a launch's options, geometry and operands. False if the rows need more than
/// kernels::kMaxRowDims dimensions.
bool lower(const Job& job, kernels::Launch& launch);

}  // namespace rlguard::ops
