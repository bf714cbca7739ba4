// The CUDA back end, unchanged, compiled for the host against the headers in include/.
#include "cuda/backend.cu"  // NOLINT(bugprone-suspicious-include)
