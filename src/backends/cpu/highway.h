// Opens the code of one instruction set, RLGUARD_TARGET; `HWY_AFTER_NAMESPACE()` closes it.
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
#include <hwy/detect_targets.h>

#ifndef RLGUARD_BASELINE
#define RLGUARD_HWY_baseline HWY_STATIC_TARGET
#else  // A build for one machine, such as that under the sanitizers.
#define RLGUARD_HWY_baseline RLGUARD_BASELINE
#endif
#define RLGUARD_HWY_sse4 HWY_SSE4
#define RLGUARD_HWY_avx2 HWY_AVX2
#define RLGUARD_HWY_avx512 HWY_AVX3
#define RLGUARD_PASTE(a, b) a##b
#define RLGUARD_HWY_TARGET(name) RLGUARD_PASTE(RLGUARD_HWY_, name)
#undef HWY_TARGET
#define HWY_TARGET RLGUARD_HWY_TARGET(RLGUARD_TARGET)

#include <hwy/highway.h>

// After highway.h.
#include <hwy/contrib/math/math-inl.h>

HWY_BEFORE_NAMESPACE();
