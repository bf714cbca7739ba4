// See cuda_backend.cpp.
#include "cuda/float64.cu"  // NOLINT(bugprone-suspicious-include)
