// See cuda_backend.cpp.
#include "cuda/flags.cu"  // NOLINT(bugprone-suspicious-include)
