#pragma once

#include "rlguard/types.h"

namespace rlguard {

/// `logits / temperature` along the last dimension, such that the softmax of every row is a
/// distribution and a banned token (-inf) stays banned. The temperature is a number or one value
/// per row; a finite one <= 0 means greedy. `valid` and `health` count rows.
RLGUARD_API Guarded apply_temperature(const at::Tensor& logits, const NumberOrTensor& temperature,
                                      const GuardOptions& options = {});

/// The same in place: `value` is `logits`.
RLGUARD_API Guarded apply_temperature_(const at::Tensor& logits, const NumberOrTensor& temperature,
                                       const GuardOptions& options = {});

}  // namespace rlguard
