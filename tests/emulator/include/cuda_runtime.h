// Stands in for CUDA's keywords, vector types, intrinsics and stream calls.
#pragma once

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include <type_traits>

#include "emulator.h"

#define __global__ static  // or AddressSanitizer does not guard a template's `__shared__` arrays
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static  // one block runs at a time

// Streams: all work is done by the time the call returns.

using cudaStream_t = struct CUstream_st*;
enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorInvalidConfiguration,
  cudaErrorNotReady
};
enum cudaMemcpyKind {
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault
};

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorName(cudaError_t) { return "cudaError"; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }
constexpr unsigned cudaStreamNonBlocking = 1;
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return *stream = nullptr, cudaSuccess;
}
inline cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }

using cudaEvent_t = void*;
constexpr unsigned cudaEventDisableTiming = 2;
inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t*, unsigned) { return cudaSuccess; }
inline cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
inline cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }

inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t) {
  memset(to, byte, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t) {
  memcpy(to, from, bytes);
  return cudaSuccess;
}

// Vectors, aligned as on the GPU so that the sanitizer sees a misaligned access.

#define EMULATOR_VECTOR2(name, T)      \
  struct alignas(2 * sizeof(T)) name { \
    T x, y;                            \
  };                                   \
  inline name make_##name(T x, T y) { return {x, y}; }
#define EMULATOR_VECTOR4(name, T)      \
  struct alignas(4 * sizeof(T)) name { \
    T x, y, z, w;                      \
  };                                   \
  inline name make_##name(T x, T y, T z, T w) { return {x, y, z, w}; }

EMULATOR_VECTOR2(float2, float)
EMULATOR_VECTOR2(double2, double)
EMULATOR_VECTOR2(int2, int)
EMULATOR_VECTOR2(uint2, unsigned)
EMULATOR_VECTOR4(float4, float)
EMULATOR_VECTOR4(int4, int)
EMULATOR_VECTOR4(uint4, unsigned)

namespace emulator {

template <class To, class From>
inline To bit_cast(From from) {
  To to{};
  memcpy(static_cast<void*>(&to), &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

// A parameter that converts to T and takes no part in deducing it.
template <class T>
using Same = std::common_type_t<T>;

inline int lane() { return threadIdx.x % 32; }

// A source outside the caller's group of `width` lanes gives the caller its own value.
template <class T>
__attribute__((always_inline)) inline T shuffle_within(unsigned mask, T value, int source,
                                                       int width, Site site) {
  static_assert(sizeof(T) <= 8);
  if ((source & -width) != (lane() & -width)) source = lane();
  return bit_cast<T>(shuffle(mask, bit_cast<uint64_t>(value), source, site));
}

}  // namespace emulator

// Barriers, votes and shuffles.

inline void __syncthreads(emulator::Site site = {}) { emulator::sync_block(false, site); }
inline int __syncthreads_count(int vote, emulator::Site site = {}) {
  return emulator::sync_block(vote, site);
}
inline int __syncthreads_or(int vote, emulator::Site site = {}) {
  return emulator::sync_block(vote, site) > 0;
}
inline void __syncwarp(unsigned mask = ~0u, emulator::Site site = {}) {
  emulator::sync_warp(mask, site);
}
inline void __threadfence() {}
inline void __threadfence_system() {}

inline unsigned __ballot_sync(unsigned mask, int vote, emulator::Site site = {}) {
  return emulator::warp_or(mask, unsigned{vote != 0} << emulator::lane(), site);
}
inline int __any_sync(unsigned mask, int vote, emulator::Site site = {}) {
  return __ballot_sync(mask, vote, site) != 0;
}
inline int __all_sync(unsigned mask, int vote, emulator::Site site = {}) {
  return __ballot_sync(mask, !vote, site) == 0;
}

#define EMULATOR_SHUFFLE(name, source)                                                        \
  template <class T>                                                                          \
  __attribute__((always_inline)) inline T name(unsigned mask, T value, int n, int width = 32, \
                                               emulator::Site site = {}) {                    \
    const int lane = emulator::lane();                                                        \
    return emulator::shuffle_within(mask, value, source, width, site);                        \
  }

EMULATOR_SHUFFLE(__shfl_sync, (lane & -width) | (n & (width - 1)))
EMULATOR_SHUFFLE(__shfl_xor_sync, lane ^ n)
EMULATOR_SHUFFLE(__shfl_up_sync, lane - n)
EMULATOR_SHUFFLE(__shfl_down_sync, lane + n)

// Arithmetic.

template <class A, class B, class T = std::common_type_t<A, B>>
inline T min(A a, B b) {
  return a != a || T(b) < T(a) ? b : a;  // a NaN loses, as in fmin
}
template <class A, class B, class T = std::common_type_t<A, B>>
inline T max(A a, B b) {
  return a != a || T(b) > T(a) ? b : a;
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(uint64_t x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return static_cast<unsigned>((uint64_t{high} << 32 | low) >> shift % 32);
}
inline int __dp4a(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
  return sum;
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += uint8_t(a >> shift) * uint8_t(b >> shift);
  return sum;
}
inline unsigned __vabsdiffu4(unsigned a, unsigned b) {
  unsigned gaps = 0;
  for (int shift = 0; shift < 32; shift += 8)
    gaps |= unsigned(std::abs(uint8_t(a >> shift) - uint8_t(b >> shift))) << shift;
  return gaps;
}
inline int __dp2a_lo(int a, int b, int sum) {
  return sum + int16_t(a) * int8_t(b) + int16_t(a >> 16) * int8_t(b >> 8);
}
inline int __dp2a_hi(int a, int b, int sum) { return __dp2a_lo(a, b >> 16, sum); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }

inline unsigned __float_as_uint(float x) { return emulator::bit_cast<unsigned>(x); }
inline int __float_as_int(float x) { return emulator::bit_cast<int>(x); }
inline float __uint_as_float(unsigned x) { return emulator::bit_cast<float>(x); }
inline float __int_as_float(int x) { return emulator::bit_cast<float>(x); }
inline long long __double_as_longlong(double x) { return emulator::bit_cast<long long>(x); }
inline double __longlong_as_double(long long x) { return emulator::bit_cast<double>(x); }

inline float __fmul_rn(float a, float b) { return a * b; }
inline float __frcp_rn(float a) { return 1 / a; }
inline float __fdividef(float a, float b) { return a / b; }
inline double sinpi(double x) { return static_cast<double>(sinl(x * M_PIl)); }
inline double cospi(double x) { return static_cast<double>(cosl(x * M_PIl)); }
inline void sincospi(double x, double* sine, double* cosine) {
  *sine = sinpi(x), *cosine = cospi(x);
}
inline float rsqrtf(float a) { return 1 / sqrtf(a); }
#define __powf(a, b) exp2f((b) * log2f(a))  // glibc declares these two names itself
#define __logf(a) logf(a)
inline double __dmul_rn(double a, double b) { return a * b; }
inline float __double2float_ru(double x) {
  const float nearest = x;
  return nearest < x ? nextafterf(nearest, INFINITY) : nearest;
}
inline float __double2float_rd(double x) { return -__double2float_ru(-x); }

// Memory. Threads switch only where they wait, so plain updates are atomic.

template <class T>
T __ldg(const T* from) {
  return *from;
}
template <class T>
T __ldcg(const T* from) {
  return *from;
}
template <class T>
void __stcs(T* to, emulator::Same<T> value) {
  *to = value;
}

#define EMULATOR_ATOMIC(name, updated)     \
  template <class T>                       \
  T name(T* at, emulator::Same<T> value) { \
    const T old = *at;                     \
    *at = updated;                         \
    return old;                            \
  }

EMULATOR_ATOMIC(atomicAdd, old + value)
EMULATOR_ATOMIC(atomicOr, old | value)
EMULATOR_ATOMIC(atomicMin, min(old, value))
EMULATOR_ATOMIC(atomicMax, max(old, value))
EMULATOR_ATOMIC(atomicExch, value)

inline int atomicCAS(int* at, int expected, int value) {
  return atomicExch(at, *at == expected ? value : *at);
}
