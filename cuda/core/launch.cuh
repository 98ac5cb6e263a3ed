// Every kernel launch and every dynamic shared-memory buffer goes through this file, so that the
// CPU emulator in tests/ can stand in for it.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

#include "core/error.cuh"
#include "core/grid.cuh"

namespace gpuknn {

// The block's dynamic shared memory, aligned to 128 bytes.
__device__ inline char* dynamic_shared() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

// Waits until the kernel before this one in the stream has ended, and lets the next one start
// early. Every thread of a kernel that starts early must call this before it touches global memory.
__device__ inline void follow_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// A fact about one kernel that is found out once on each card.
class OncePerCard {
 public:
  template <class Find>
  bool operator()(Find find) {
    int device;
    check(cudaGetDevice(&device));
    const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
    if (known_.load() & bit) return holds_.load() & bit;
    const bool holds = find(device);
    if (holds) holds_.fetch_or(bit);
    known_.fetch_or(bit);
    return holds;
  }

 private:
  std::atomic<uint64_t> known_{0}, holds_{0};
};

template <auto Kernel>
cudaFuncAttributes attributes_of() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, Kernel));
  return attributes;
}

// Lets Kernel use all the shared memory of the current card. The limit never depends on the input,
// so one call cannot change how a later one runs.
template <auto Kernel>
void allow_all_shared_memory() {
  static OncePerCard once;
  once([](int device) {
    int limit;
    check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
    limit -= static_cast<int>(attributes_of<Kernel>().sharedSizeBytes);
    check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
    return true;
  });
}

// The code decides, and not the card: one that runs older PTX has no wait in it.
template <auto Kernel>
bool can_start_early() {
  static OncePerCard once;
  return once([](int) { return attributes_of<Kernel>().ptxVersion >= 90; });
}

inline void start_kernel(const KernelCall& call, void* stream) {
  const Grid& grid = call.grid;
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = attributes;
  if (grid.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  if (grid.starts_early) {
    cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  check(cudaLaunchKernelExC(&config, call.kernel, call.arguments));
}

template <auto Kernel, class... Args>
void launch(Grid grid, void* stream, Args... args) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) check(cudaErrorInvalidConfiguration);
  if (grid.shared_bytes > 0) allow_all_shared_memory<Kernel>();
  grid.starts_early = grid.starts_early && can_start_early<Kernel>();
  start_with(Kernel, reinterpret_cast<const void*>(Kernel), grid, stream, args...);
}

// The card's clock, in nanoseconds.
__device__ inline uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

}  // namespace gpuknn
