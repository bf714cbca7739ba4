// Stands in for CUDA's header of this name.
#pragma once

#include <c10/util/Half.h>

using __half = c10::Half;

inline float __half2float(__half x) { return x; }
inline __half __float2half_rn(float x) { return x; }
inline __half __ushort_as_half(unsigned short bits) { return {bits, __half::from_bits()}; }
inline unsigned short __half_as_ushort(__half x) { return x.x; }

struct __half2_raw {
  unsigned short x, y;
};
inline __half2_raw __floats2half2_rn(float x, float y) { return {__half(x).x, __half(y).x}; }
