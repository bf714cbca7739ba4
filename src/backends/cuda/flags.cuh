// Looks at a launch's masks and episode flags before its first kernel.
#pragma once

#include "backends/common/backend.h"
#include "backends/cuda/progress.cuh"

namespace rlguard::cuda {

void check_flags(const kernels::Launch& launch, Progress* progress, void* stream);

}  // namespace rlguard::cuda
