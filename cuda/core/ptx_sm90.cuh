// Hopper's inline PTX: transaction barriers, bulk copies, clusters and wgmma.
// Shared memory is named by 32-bit addresses (see shared_address).
#pragma once

#include <type_traits>

#include "core/ptx.cuh"

namespace gpuknn::sm90 {

// ---- Barriers in shared memory ------------------------------------------------------------------

__device__ inline void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes initialised barriers visible to the copy engine and to the cluster.
__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Arrives, and keeps the phase open until `bytes` have been copied in.
__device__ inline void barrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ inline void barrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Counts as so many arrivals.
__device__ inline void barrier_arrive(uint32_t barrier, int count) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(count)
               : "memory");
}

// Arrives at the same barrier in block `rank` of the cluster.
__device__ inline void barrier_arrive_at(uint32_t barrier, int rank) {
  asm volatile(
      "{ .reg .b32 remote;\n"
      "mapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

// Waits for the end of the phase with this parity.
__device__ inline void barrier_wait(uint32_t barrier, int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// ---- Other synchronisation ----------------------------------------------------------------------

__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// A turn passes between two warpgroups through a named barrier: one gives it, the other waits.
__device__ inline void give_turn(int name) {
  asm volatile("bar.arrive %0, 256;" ::"r"(name) : "memory");
}

__device__ inline void wait_turn(int name) {
  asm volatile("bar.sync %0, 256;" ::"r"(name) : "memory");
}

template <int Count>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// ---- The copy engine (TMA) ----------------------------------------------------------------------

__device__ inline void bulk_copy(uint32_t to, const void* from, int bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// Likewise, for bytes that should not push others out of the L2 cache.
__device__ inline void bulk_copy_once(uint32_t to, const void* from, int bytes, uint32_t barrier) {
  asm volatile(
      "{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], policy;\n}" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// Copies to the same place, and signals the same barrier, in both blocks of a cluster of two.
__device__ inline void bulk_copy_to_pair(uint32_t to, const void* from, int bytes,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "h"(uint16_t{3})
      : "memory");
}

// ---- Copies by each thread ----------------------------------------------------------------------

// Starts a copy of 16 bytes from first + row * pitch, and has the L2 cache fetch all of their line.
// The address is formed here, or the compiler would keep a register pair for each row.
__device__ inline void copy_from_row(uint32_t to, const void* first, int row, int pitch) {
  asm volatile(
      "{ .reg .b64 from;\n"
      "mad.wide.u32 from, %2, %3, %1;\n"
      "cp.async.cg.shared.global.L2::128B [%0], [from], 16; }" ::"r"(to),
      "l"(first), "r"(row), "r"(pitch)
      : "memory");
}

// Arrives once this thread's copies have landed.
__device__ inline void barrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void wait_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// ---- wgmma --------------------------------------------------------------------------------------

// Lets wgmma read what this thread has written to shared memory, or has seen written.
__device__ inline void publish_stores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The low word of a descriptor for unswizzled core matrices that are `column_bytes` apart along the
// columns. Adding n moves it on by 16 n bytes. The high word puts them 128 bytes apart along the
// rows.
__device__ inline uint32_t describe(uint32_t address, int column_bytes) {
  return (address & 0x3ffff) >> 4 | column_bytes >> 4 << 16;
}

// The high words of descriptors: for those core matrices, and for rows of 64 bytes, in which each
// 16 are at their place XOR row / 2 % 4.
constexpr uint32_t kUnswizzled = 128 / 16, kSwizzled64 = 512 / 16 | 2u << 30;

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int Pending>
__device__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving uses of the accumulators across this point.
template <int Count>
__device__ __forceinline__ void pin(float (&d)[128]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

template <int Count>
__device__ __forceinline__ void pin(int (&d)[128]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(d[i])::"memory");
}

#define GPUKNN_4(as, i) as(d[i]), as(d[i + 1]), as(d[i + 2]), as(d[i + 3])
#define GPUKNN_16(as, i) \
  GPUKNN_4(as, i), GPUKNN_4(as, i + 4), GPUKNN_4(as, i + 8), GPUKNN_4(as, i + 12)
#define GPUKNN_64(as, i) \
  GPUKNN_16(as, i), GPUKNN_16(as, i + 16), GPUKNN_16(as, i + 32), GPUKNN_16(as, i + 48)

// clang-format off
#define GPUKNN_WGMMA_256(instruction, options, as, ...)                                           \
  asm volatile(                                                                                   \
      "{ .reg .pred keep;\n"                                                                      \
      ".reg .b64 a, b;\n"                                                                         \
      "mov.b64 a, {%128, %131};\n"                                                                \
      "mov.b64 b, {%129, %132};\n"                                                                \
      "setp.ne.b32 keep, %130, 0;\n"                                                              \
      "wgmma.mma_async.sync.aligned.m64n256" instruction " {"                                     \
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "     \
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, "     \
      "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, "     \
      "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, "     \
      "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, "     \
      "%87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, " \
      "%104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, "      \
      "%118, %119, %120, %121, %122, %123, %124, %125, %126, %127 "                               \
      "}, a, b, keep" options "; }"                                                               \
      : GPUKNN_64(as, 0), GPUKNN_64(as, 64)                                                       \
      : "r"(a), "r"(b), "r"(accumulate), __VA_ARGS__)
// clang-format on

// d (64 x 256) = a (64 x 16) times b (16 x 256), plus d if `accumulate`.
template <uint32_t LayoutOfA = kUnswizzled>
__device__ __forceinline__ void wgmma_64x256x16(float (&d)[128], uint32_t a, uint32_t b,
                                                int accumulate) {
  GPUKNN_WGMMA_256("k16.f32.f16.f16", ", 1, 1, 0, 0", "+f", "n"(LayoutOfA), "n"(kUnswizzled));
}

// The same for the operands of mma_integers.
template <OperandType Type>
__device__ __forceinline__ void wgmma_integers(int (&d)[128], uint32_t a, uint32_t b,
                                               uint32_t b_layout, int accumulate) {
  if constexpr (Type == OperandType::int8) {
    GPUKNN_WGMMA_256("k32.s32.s8.s8", "", "+r", "n"(kUnswizzled), "r"(b_layout));
  } else if constexpr (Type == OperandType::uint8) {
    GPUKNN_WGMMA_256("k32.s32.s8.u8", "", "+r", "n"(kUnswizzled), "r"(b_layout));
  } else {
    GPUKNN_WGMMA_256("k256.s32.b1.b1.and.popc", "", "+r", "n"(kUnswizzled), "r"(b_layout));
  }
}

// clang-format off
#define GPUKNN_WGMMA_128(instruction, options, as)                                        \
  asm volatile(                                                                           \
      "{ .reg .pred keep;\n"                                                              \
      ".reg .b64 a, b;\n"                                                                 \
      "mov.b64 a, {%64, 8};\n"                                                            \
      "mov.b64 b, {%65, 8};\n"                                                            \
      "setp.ne.b32 keep, %66, 0;\n"                                                       \
      "wgmma.mma_async.sync.aligned.m64n128" instruction " {"                             \
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "            \
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "  \
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "  \
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"    \
      "}, a, b, keep" options "; }"                                                       \
      : GPUKNN_64(as, First)                                                              \
      : "r"(a), "r"(b), "r"(accumulate))
// clang-format on

// As wgmma_64x256x16 with 128 columns, in the half of d from First. Integer sums are of int8.
template <int First, class Sum>
__device__ __forceinline__ void wgmma_half_tile(Sum (&d)[128], uint32_t a, uint32_t b,
                                                int accumulate) {
  if constexpr (std::is_same_v<Sum, int>) {
    GPUKNN_WGMMA_128("k32.s32.s8.s8", "", "+r");
  } else {
    GPUKNN_WGMMA_128("k16.f32.f16.f16", ", 1, 1, 0, 0", "+f");
  }
}

#undef GPUKNN_WGMMA_128

// As wgmma_64x256x16 with 64 columns, in the first quarter of d.
__device__ __forceinline__ void wgmma_64x64x16(float (&d)[128], uint32_t a, uint32_t b,
                                               int accumulate) {
  asm volatile(
      "{ .reg .pred keep;\n"
      ".reg .b64 a, b;\n"
      "mov.b64 a, {%32, 8};\n"
      "mov.b64 b, {%33, 8};\n"
      "setp.ne.b32 keep, %34, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
      "}, a, b, keep, 1, 1, 0, 0; }"
      : GPUKNN_16("+f", 0), GPUKNN_16("+f", 16)
      : "r"(a), "r"(b), "r"(accumulate));
}

#undef GPUKNN_4
#undef GPUKNN_16
#undef GPUKNN_64
#undef GPUKNN_WGMMA_256

}  // namespace gpuknn::sm90
