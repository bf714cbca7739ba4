// Looks at a launch's masks and episode flags before its first kernel.
#pragma once

#include "cuda/progress.cuh"
#include "kernels/backend.h"

namespace rlguard::cuda {

void check_flags(const kernels::Launch& launch, Progress* progress, void* stream);

}  // namespace rlguard::cuda
