// Stands in for CUDA's header of this name.
#pragma once

#include <c10/util/BFloat16.h>

using __nv_bfloat16 = c10::BFloat16;

inline float __bfloat162float(__nv_bfloat16 x) { return x; }
inline __nv_bfloat16 __float2bfloat16_rn(float x) { return x; }
inline __nv_bfloat16 __ushort_as_bfloat16(unsigned short bits) {
  return {bits, __nv_bfloat16::from_bits()};
}
inline unsigned short __bfloat16_as_ushort(__nv_bfloat16 x) { return x.x; }

struct __nv_bfloat162_raw {
  unsigned short x, y;
};
inline __nv_bfloat162_raw __floats2bfloat162_rn(float x, float y) {
  return {__nv_bfloat16(x).x, __nv_bfloat16(y).x};
}
