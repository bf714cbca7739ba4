// Sampling from long contiguous rows of float32 or half precision.
#pragma once

#include "backends/common/backend.h"

namespace rlguard::cuda {

/// False, with nothing done, for any other launch.
bool draw_by_tiles(const kernels::Launch& launch, kernels::Services& services);

}  // namespace rlguard::cuda
