// Every kernel launch and every dynamic shared-memory buffer goes through this file, so that the
// CPU emulator in tests/ can stand in for it.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

#include "common/error.cuh"

namespace gpuknn {

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  int cluster = 1;
};

// The block's dynamic shared memory, aligned to 128 bytes.
__device__ inline char* dynamic_shared() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

// Lets Kernel use all the shared memory of the current card. The limit never depends on the input,
// so one call cannot change how a later one runs.
template <auto Kernel>
void allow_all_shared_memory() {
  static std::atomic<uint64_t> done{0};  // one bit a device
  int device, limit;
  check(cudaGetDevice(&device));
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (done.load() & bit) return;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, Kernel));
  check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  check(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             limit - static_cast<int>(attributes.sharedSizeBytes)));
  done.fetch_or(bit);
}

template <auto Kernel, class... Args>
void launch(Grid grid, void* stream, Args... args) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) check(cudaErrorInvalidConfiguration);
  if (grid.shared_bytes > 0) allow_all_shared_memory<Kernel>();
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = &cluster;
  config.numAttrs = grid.cluster > 1;
  check(cudaLaunchKernelEx(&config, Kernel, args...));
}

}  // namespace gpuknn
