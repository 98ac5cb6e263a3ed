// The inline PTX that runs on every supported card. Hopper's own instructions are in ptx_sm90.cuh.
#pragma once

#include <cstdint>

#include "core/api.h"

namespace gpuknn {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The bitwise OR of `bits` over the warp.
__device__ inline uint32_t warp_or(uint32_t bits) {
#if __CUDA_ARCH__ >= 800
  return __reduce_or_sync(~0u, bits);
#else
  for (int step = 16; step > 0; step /= 2) bits |= __shfl_xor_sync(~0u, bits, step);
  return bits;
#endif
}

// __syncthreads for one half of a block of 256 threads. Both halves make the same calls.
__device__ inline void sync_half_block() {
  asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory");
}

// Asks for a cache line of global memory to be brought into the L2 cache.
__device__ inline void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Likewise, into this multiprocessor's L1 cache.
__device__ inline void prefetch_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Within 2^-23, in one instruction. Subnormals count as 0.
__device__ inline float approximate_sqrt(float value) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Likewise.
__device__ inline float approximate_inverse(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Within 2^-22, for a normal number.
__device__ inline float approximate_inverse_sqrt(float value) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Loads four 8 x 8 matrices of halves. Lane i names row i % 8 of matrix i / 8.
__device__ inline void load_matrices(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

// c (16 x 8, four floats a lane) += a (16 x 16) times b (16 x 8).
__device__ inline void mma_16x8x16(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};\n"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}

#if __CUDA_ARCH__ >= 800
#define GPUKNN_INTEGER_MMA(shape, types)                                 \
  asm("mma.sync.aligned.m16n8" shape ".row.col.s32." types               \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#else  // Turing takes a quarter at a time.
#define GPUKNN_INTEGER_MMA(shape, types)                                               \
  for (int i = 0; i < 4; ++i)                                                          \
  asm("mma.sync.aligned.m8n8k16.row.col.s32." types " {%0, %1}, {%2}, {%3}, {%0, %1};" \
      : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1])                                     \
      : "r"(a[i]), "r"(i < 2 ? b0 : b1))
#endif

// The same registers as 32 bytes a vector: int8 in a and int8 or uint8 in b, or bits in both, whose
// product is the count of those that are set in both.
template <OperandType Type>
__device__ void mma_integers(int* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  if constexpr (Type == OperandType::int8) {
    GPUKNN_INTEGER_MMA("k32", "s8.s8.s32");
  } else if constexpr (Type == OperandType::uint8) {
    GPUKNN_INTEGER_MMA("k32", "s8.u8.s32");
  } else {
#if __CUDA_ARCH__ >= 800
    GPUKNN_INTEGER_MMA("k256", "b1.b1.s32.and.popc");
#else  // Turing has no AND, so each bit of a byte takes its turn as an int8.
#pragma unroll 1
    for (int shift = 0; shift < 8; ++shift) {
      const auto bit = [&](uint32_t word) { return word >> shift & 0x01010101; };
      mma_integers<OperandType::int8>(c, {bit(a[0]), bit(a[1]), bit(a[2]), bit(a[3])}, bit(b0),
                                      bit(b1));
    }
#endif
  }
}

#undef GPUKNN_INTEGER_MMA

// Starts a 16-byte copy from global to shared memory. Turing has no cp.async and copies at once.
__device__ inline void copy_async(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
#else
  *static_cast<uint4*>(to) = *static_cast<const uint4*>(from);
#endif
}

// The same, with no branch.
__device__ inline void copy_async_if(bool is_wanted, void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
          shared_address(to)),
      "l"(from), "r"(int{is_wanted})
      : "memory");
#else
  if (is_wanted) copy_async(to, from);
#endif
}

// Closes the group of copies that this thread has started since the last call.
__device__ inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most Pending of this thread's groups are still in flight.
template <int Pending>
__device__ inline void wait_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

}  // namespace gpuknn
