// Stands in for the CUDA kernels in a build without them.
#include "backends/common/backend.h"

const rlguard::kernels::Backend* rlguard::kernels::cuda_backend() { return nullptr; }
