// See cuda_backend.cpp.
#include "cuda/tile_sampler.cu"  // NOLINT(bugprone-suspicious-include)
