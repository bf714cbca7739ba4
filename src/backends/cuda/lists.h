// Scanning and rescaling many tensors, with a launch or two for each 160 of them.
#pragma once

#include "backends/common/backend.h"

namespace rlguard::cuda {

void scan_norms(const kernels::NormScan& list, kernels::Services& services);
void summarize(const kernels::Summary& summary, kernels::Services& services);
void rescale(const kernels::Rescaling& list, kernels::Services& services);

}  // namespace rlguard::cuda
