// For kernels in which only some rows need work: a block lists those of its own, and shares them
// out.
#pragma once

#include "common/basics.cuh"

namespace gpuknn {

constexpr int kGatherThreads = 256;
constexpr int kMostGathered = 4 * kGatherThreads;

// Long stretches fill more teams; short ones fill more multiprocessors.
__host__ __device__ inline int rows_per_gather(int count) {
  return count > (1 << 18) ? kMostGathered : kGatherThreads;
}

inline Grid gather_grid(int count) {
  return {ceil_div(count, rows_per_gather(count)), kGatherThreads};
}

// Lists, in no fixed order, the rows i of this block for which wanted(i, load(i)). Returns how
// many.
template <class Load, class Wanted>
__device__ int gather_rows(int count, int (&list)[kMostGathered], Load load, Wanted wanted) {
  __shared__ int size;
  if (threadIdx.x == 0) size = 0;
  const int first = blockIdx.x * rows_per_gather(count);
  const int last = min(first + rows_per_gather(count), count);
  decltype(load(0)) loaded[kMostGathered / kGatherThreads];
#pragma unroll
  for (int j = 0; j < kMostGathered / kGatherThreads; ++j) {
    loaded[j] = load(min(first + j * kGatherThreads + int(threadIdx.x), last - 1));
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kMostGathered / kGatherThreads; ++j) {
    const int i = first + j * kGatherThreads + threadIdx.x;
    if (i < last && wanted(i, loaded[j])) list[atomicAdd(&size, 1)] = i;
  }
  __syncthreads();
  return size;
}

}  // namespace gpuknn
