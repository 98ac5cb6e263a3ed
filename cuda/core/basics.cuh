// Small helpers for sizes, warps and workspaces.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/api.h"
#include "core/launch.cuh"

namespace gpuknn {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = ~0u;

template <class Real>
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
template <class Real>
constexpr Real kMaxFinite = std::numeric_limits<Real>::max();

template <class Int>
__host__ __device__ constexpr Int ceil_div(Int a, int b) {
  return a / b + (a % b != 0);
}

template <class Int>
__host__ __device__ constexpr Int round_up(Int a, int b) {
  return ceil_div(a, b) * b;
}

// The fewest lanes, a power of two, that cover `items`; a whole warp at most.
__host__ __device__ constexpr int lanes_for(int items) {
  int lanes = 1;
  while (lanes < items && lanes < kWarp) lanes *= 2;
  return lanes;
}

// A thread's team among those of `lanes`, a power of two, and its lane there, with no division.
template <class Int>
__device__ Int team_of(Int thread, int lanes) {
  return thread >> (__ffs(lanes) - 1);
}

__device__ inline int lane_in(int lanes) { return threadIdx.x & (lanes - 1); }

// Enough blocks for this many threads.
inline Grid grid_for(int64_t threads, int block) { return {ceil_div(threads, block), block}; }

__device__ inline int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// Combines `value` over each aligned team of `lanes` lanes. The whole warp must call it.
template <class T, class Combine>
__device__ T team_reduce(T value, int lanes, Combine combine) {
  for (int step = lanes / 2; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

template <class T>
__device__ T team_sum(T value, int lanes = kWarp) {
  return team_reduce(value, lanes, [](T a, T b) { return a + b; });
}

template <class T>
__device__ T team_min(T value, int lanes = kWarp) {
  return team_reduce(value, lanes, [](T a, T b) { return b < a ? b : a; });
}

template <class T>
__device__ T team_max(T value, int lanes = kWarp) {
  return team_reduce(value, lanes, [](T a, T b) { return b > a ? b : a; });
}

// The sum over this lane and those below it.
template <class Int>
__device__ Int warp_inclusive_sum(Int value) {
  for (int step = 1; step < kWarp; step *= 2) {
    const Int below = __shfl_up_sync(kAllLanes, value, step);
    if (threadIdx.x % kWarp >= step) value += below;
  }
  return value;
}

// Gives each lane that has `wanted` its own number from the counter, with one atomic a warp.
__device__ inline int claim_slot(int* counter, bool wanted) {
  const int lane = threadIdx.x % kWarp;
  const unsigned wanting = __ballot_sync(kAllLanes, wanted);
  const int first = lane == 0 && wanting ? atomicAdd(counter, __popc(wanting)) : 0;
  return __shfl_sync(kAllLanes, first, 0) + __popc(wanting & ((1u << lane) - 1));
}

// The sum over a block of whole warps, in a fixed order, for every thread.
__device__ inline double block_sum(double value) {
  __shared__ double parts[kWarp];
  value = team_sum(value);
  __syncthreads();
  if (threadIdx.x % kWarp == 0) parts[threadIdx.x / kWarp] = value;
  __syncthreads();
  return team_sum(threadIdx.x % kWarp < blockDim.x / kWarp ? parts[threadIdx.x % kWarp] : 0);
}

// A bump allocator: cuts arrays out of the caller's memory. With a null base it only measures them.
class Arena {
 public:
  explicit Arena(void* base) : base_(reinterpret_cast<uintptr_t>(base)) {}

  template <class T>
  T* take(size_t count) {
    T* array = reinterpret_cast<T*>(base_ + bytes_);
    bytes_ += round_up(count * sizeof(T), 256);
    return array;
  }

  size_t bytes() const { return bytes_; }

 private:
  uintptr_t base_;
  size_t bytes_ = 0;
};

}  // namespace gpuknn
