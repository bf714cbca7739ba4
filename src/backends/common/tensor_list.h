// The operands of the kernels that work on many tensors at once.
#pragma once

#include <span>

#include "backends/common/dtype.h"
#include "rlguard/math/magnitudes.h"

namespace rlguard::kernels {

/// Elements with no gaps between them.
struct Flat {
  void* data;
  int64_t count;
  DType dtype;
};

struct NormScan {
  std::span<const Flat> tensors;
  math::Magnitudes* results;  ///< One for each, on their device.
};

/// Applies math::rescaled in place. A root of 1 touches nothing.
struct Rescaling {
  std::span<const Flat> tensors;
  const double* root;  ///< On their device.
};

}  // namespace rlguard::kernels
