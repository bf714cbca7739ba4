// Labelling, adding and printing health tensors.
#pragma once

#include <string>

#include "ops/job.h"

namespace rlguard::ops {

kernels::Label label_of(const Job& job, bool counts_rows);

/// Adds the counts and keeps the earlier culprit.
at::Tensor add_healths(const at::Tensor& earlier, const at::Tensor& later);

/// Waits for the device.
std::string describe(const at::Tensor& health);

}  // namespace rlguard::ops
