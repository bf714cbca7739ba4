// See cuda_backend.cpp.
#include "cuda/runtime.cu"  // NOLINT(bugprone-suspicious-include)
