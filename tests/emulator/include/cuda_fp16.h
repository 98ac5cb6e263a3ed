// Stands in for CUDA's half-precision storage types and conversions.
#pragma once

#include "cuda_runtime.h"

struct __half {
  uint16_t bits;
};

struct alignas(4) __half2 {
  __half x, y;
};

inline unsigned short __half_as_ushort(__half x) { return x.bits; }
inline __half __ushort_as_half(unsigned short bits) { return {bits}; }
inline __half __hneg(__half x) { return __ushort_as_half(x.bits ^ 0x8000); }
inline float __half2float(__half x) { return emulator::half_to_float(x.bits); }
inline __half __float2half_rn(float x) { return {emulator::round_to_half(x, rint)}; }
inline __half __float2half_ru(float x) { return {emulator::round_to_half(x, ceil)}; }
inline __half __float2half_rd(float x) { return {emulator::round_to_half(x, floor)}; }
