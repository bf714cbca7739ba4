// The dense kernels for rows that are all float32.

#include "cuda/dense_kernel.cuh"

namespace rlguard::cuda {

AnyKernel dense_float_kernel(int formula) { return find_dense_kernel<4>(formula); }

}  // namespace rlguard::cuda
