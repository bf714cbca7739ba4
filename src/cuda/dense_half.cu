// The dense kernels for rows that are partly or wholly half precision.

#include "cuda/dense_kernel.cuh"

namespace rlguard::cuda {

AnyKernel dense_half_kernel(int formula) { return find_dense_kernel<8>(formula); }

}  // namespace rlguard::cuda
