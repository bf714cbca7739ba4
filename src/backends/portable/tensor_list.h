// See runtime/tensor_list.h. All the tensors are on one device.
#pragma once

#include "core/magnitudes.h"

namespace rlguard::portable {

ops::Magnitudes scan_norms(at::TensorList tensors);
void rescale(at::TensorList tensors, const at::Tensor& root);

}  // namespace rlguard::portable
