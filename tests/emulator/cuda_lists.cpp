// See cuda_backend.cpp.
#include "cuda/lists.cu"  // NOLINT(bugprone-suspicious-include)
