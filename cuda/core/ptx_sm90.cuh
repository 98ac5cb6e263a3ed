// Hopper's inline PTX: transaction barriers, bulk copies, clusters and wgmma.
// Shared memory is named by 32-bit addresses (see shared_address).
#pragma once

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

// ---- wgmma --------------------------------------------------------------------------------------

// Lets wgmma read what this thread has written to shared memory.
__device__ inline void publish_stores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The low word of a descriptor for unswizzled core matrices that are `column_bytes` apart along the
// columns. Adding n moves it on by 16 n bytes. The high word puts them 128 bytes apart along the
// rows.
__device__ inline uint32_t describe(uint32_t address, int column_bytes) {
  return (address & 0x3ffff) >> 4 | column_bytes >> 4 << 16;
}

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

#define GPUKNN_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define GPUKNN_16(i) GPUKNN_4(i), GPUKNN_4(i + 4), GPUKNN_4(i + 8), GPUKNN_4(i + 12)
#define GPUKNN_64(i) GPUKNN_16(i), GPUKNN_16(i + 16), GPUKNN_16(i + 32), GPUKNN_16(i + 48)

// d (64 x 256) = a (64 x 16) times b (16 x 256), plus d if `accumulate`.
__device__ __forceinline__ void wgmma_64x256x16(float (&d)[128], uint32_t a, uint32_t b,
                                                int accumulate) {
  asm volatile(
      "{ .reg .pred keep;\n"
      ".reg .b64 a, b;\n"
      "mov.b64 a, {%128, 8};\n"
      "mov.b64 b, {%129, 8};\n"
      "setp.ne.b32 keep, %130, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, "
      "%19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, "
      "%36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, "
      "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69, "
      "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, "
      "%87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103, "
      "%104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, "
      "%118, %119, %120, %121, %122, %123, %124, %125, %126, %127 "
      "}, a, b, keep, 1, 1, 0, 0; }"
      : GPUKNN_64(0), GPUKNN_64(64)
      : "r"(a), "r"(b), "r"(accumulate));
}

// The same with 128 columns, in the half of d from First.
template <int First>
__device__ __forceinline__ void wgmma_64x128x16(float (&d)[128], uint32_t a, uint32_t b,
                                                int accumulate) {
  asm volatile(
      "{ .reg .pred keep;\n"
      ".reg .b64 a, b;\n"
      "mov.b64 a, {%64, 8};\n"
      "mov.b64 b, {%65, 8};\n"
      "setp.ne.b32 keep, %66, 0;\n"
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
      "}, a, b, keep, 1, 1, 0, 0; }"
      : GPUKNN_64(First)
      : "r"(a), "r"(b), "r"(accumulate));
}

// The same with 64 columns, in the first quarter of d.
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
      : GPUKNN_16(0), GPUKNN_16(16)
      : "r"(a), "r"(b), "r"(accumulate));
}

#undef GPUKNN_4
#undef GPUKNN_16
#undef GPUKNN_64

}  // namespace gpuknn::sm90
