#pragma once

#include "rlguard/math/shapes.h"

namespace rlguard::math {

/// Inputs: any tensors. Gives nothing but the driver's own `valid` and health.
struct Screen : Map {
  static constexpr int kInputs = 8;
};

}  // namespace rlguard::math

namespace rlguard::formulas {
using screen = math::FormulaList<math::Screen>;
}
