#pragma once

#include "math/formula.h"

namespace rlguard::math {

/// Inputs: any one tensor. Gives nothing but the driver's own `valid` and health.
struct Screen : Formula {
  static constexpr int kInputs = 1;
  static constexpr bool kMapsEarly = true;
};

}  // namespace rlguard::math
