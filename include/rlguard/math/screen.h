#pragma once

#include "rlguard/math/formula.h"

namespace rlguard::math {

/// Inputs: any tensors. Gives nothing but the driver's own `valid` and health.
struct Screen : Formula {
  static constexpr int kInputs = 8;
  static constexpr bool kMapsEarly = true;
};

}  // namespace rlguard::math
