// See cuda_backend.cpp.
#include "cuda/dense_half.cu"  // NOLINT(bugprone-suspicious-include)
