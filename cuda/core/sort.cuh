// Sorting by (value, row), with a bitonic network whose comparators all point the same way, so that
// the size need not be a power of two. The first stage of each merge mirrors the upper half.
//
// Stages within 64 entries run in a warp's registers; wider ones go through memory.
#pragma once

#include <climits>

#include "core/basics.cuh"

namespace gpuknn {

template <class Real>
struct alignas(2 * sizeof(Real)) Entry {
  Real value;
  int row;

  // Comes after every real entry, even one at an infinite distance.
  __device__ static Entry last() { return {kInfinity<Real>, INT_MAX}; }

  __device__ bool operator<(const Entry& other) const {
    return (value < other.value) | ((value == other.value) & (row < other.row));
  }
};

// One comparator. Entries past `size` behave as Entry::last().
template <class Real, class Index>
__device__ void compare_and_swap(Entry<Real>* entries, Index size, Index pair, Index stride,
                                 bool mirror) {
  const Index low = 2 * pair - (pair & (stride - 1));
  const Index high = low ^ (mirror ? 2 * stride - 1 : stride);
  if (high >= size) return;
  const Entry<Real> a = entries[low], b = entries[high];
  if (b < a) entries[low] = b, entries[high] = a;
}

// The lower or the higher of `mine` and what lane ^ mask offers.
template <class Real>
__device__ Entry<Real> exchange(Entry<Real> mine, Entry<Real> offered, int mask, bool lower) {
  const Entry<Real> other{__shfl_xor_sync(kAllLanes, offered.value, mask),
                          __shfl_xor_sync(kAllLanes, offered.row, mask)};
  return (other < mine) == lower ? other : mine;
}

// The first of the warp's entries, for every lane.
template <class Real>
__device__ Entry<Real> warp_argmin(Entry<Real> mine) {
  for (int mask = kWarp / 2; mask > 0; mask /= 2) mine = exchange(mine, mine, mask, true);
  return mine;
}

// Sorts each aligned 64 entries or, if they are `bitonic` already, only merges them.
template <class Real>
__device__ void sort_in_warps(Entry<Real>* entries, unsigned size, bool bitonic) {
  const int lane = threadIdx.x % kWarp;
  for (unsigned i = 2 * threadIdx.x - lane; i - lane < size; i += 2 * blockDim.x) {
    Entry<Real> a = i < size ? entries[i] : Entry<Real>::last();
    Entry<Real> b = i + kWarp < size ? entries[i + kWarp] : Entry<Real>::last();
    const auto merge = [&](int stride, bool mirror) {
#pragma unroll
      for (; stride > 0; stride /= 2, mirror = false) {
        const int mask = mirror ? 2 * stride - 1 : stride;
        a = exchange(a, a, mask, !(lane & stride));
        b = exchange(b, b, mask, !(lane & stride));
      }
    };
    if (!bitonic) {
#pragma unroll
      for (int half = 1; half < kWarp; half *= 2) merge(half, true);
    }
    const int across = bitonic ? 0 : kWarp - 1;
    const Entry<Real> low = exchange(a, b, across, true);
    b = exchange(b, a, across, false), a = low;
    merge(kWarp / 2, false);
    if (i < size) entries[i] = a;
    if (i + kWarp < size) entries[i + kWarp] = b;
  }
  __syncthreads();
}

// The stages of a merge from `stride`, at least 64, down to 1. Ends with a barrier.
template <class Real>
__device__ void block_merge(Entry<Real>* entries, unsigned size, unsigned stride, bool mirror) {
  for (; stride > kWarp; stride /= 2, mirror = false) {
    for (unsigned pair = threadIdx.x; 2 * pair < size + stride; pair += blockDim.x) {
      compare_and_swap(entries, size, pair, stride, mirror);
    }
    __syncthreads();
  }
  sort_in_warps(entries, size, true);
}

// Sorts each aligned `segment` of entries: a power of two from 64, or else all of them.
template <class Real>
__device__ __noinline__ void block_sort(Entry<Real>* entries, unsigned size, unsigned segment) {
  sort_in_warps(entries, size, false);
  for (unsigned half = 2 * kWarp; half < segment; half *= 2) block_merge(entries, size, half, true);
}

// Sorts entries that all differ. A few are placed by counting those before each, which is about as
// many instructions as the network takes, but they do not wait for each other. Ends with a barrier.
template <class Real>
__device__ __noinline__ void sort_distinct(Entry<Real>* entries, int size) {
  if (size > min(128, blockDim.x)) return block_sort(entries, size, size);
  const int shift = blockDim.x >= 8 * size   ? 3
                    : blockDim.x >= 4 * size ? 2
                                             : blockDim.x >= 2 * size;
  const int mine = threadIdx.x >> shift, lanes = 1 << shift, lane = threadIdx.x & (lanes - 1);
  const Entry<Real> entry = mine < size ? entries[mine] : Entry<Real>::last();
  int rank = 0;
#pragma unroll 4
  for (int i = lane; i < (mine < size ? size : 0); i += lanes) rank += entries[i] < entry;
  rank = team_sum(rank, lanes);
  __syncthreads();
  if (mine < size && lane == 0) entries[rank] = entry;
  __syncthreads();
}

}  // namespace gpuknn
