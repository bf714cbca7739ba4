// See cuda_backend.cpp.
#include "cuda/dense_float.cu"  // NOLINT(bugprone-suspicious-include)
