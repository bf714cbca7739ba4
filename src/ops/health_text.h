// What a health tensor needs in order to be printed, and the printing.
#pragma once

#include <string>

#include "ops/job.h"

namespace rlguard::ops {

kernels::Label label_of(const Job& job, bool counts_rows);

/// Waits for the device.
std::string describe(const at::Tensor& health);

}  // namespace rlguard::ops
