// See ops/tensor_list.h. All the tensors are on one device.
#pragma once

#include "ops/tensor_list.h"

namespace rlguard::portable {

ops::Magnitudes survey(at::TensorList tensors);
void rescale(at::TensorList tensors, const at::Tensor& root);

}  // namespace rlguard::portable
