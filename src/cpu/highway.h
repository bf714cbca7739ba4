// Opens the code of one instruction set, RLGUARD_HWY_TARGET; `HWY_AFTER_NAMESPACE()` closes it.
//
// Include this first. The instruction set is switched on by function attributes, after the standard
// headers, so that no inline function that other files share is compiled for it. Formulas come
// after, and are only instantiated for this target's own lane types.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#define HWY_DISABLE_PCLMUL_AES
#ifdef RLGUARD_HWY_TARGET
#include <hwy/detect_targets.h>
#undef HWY_TARGET
#define HWY_TARGET RLGUARD_HWY_TARGET
#endif

#include <hwy/highway.h>

// After highway.h.
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
