// Selection by (value, row), for any k.
#pragma once

#include "core/elements.cuh"
#include "core/sort.cuh"

namespace gpuknn {

// A block writes the start of a query's answer.
template <class Real>
__device__ void write_answer(const Entry<Real>* entries, int count, Answers answers, int query) {
  const int64_t start = int64_t{query} * answers.k;
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    static_cast<Real*>(answers.distances)[start + i] = entries[i].value;
    answers.indices[start + i] = entries[i].row;
  }
}

__device__ inline void leave_unanswered(Answers answers, int query, Status* status,
                                        int64_t mark = kUnanswered) {
  if (threadIdx.x != 0) return;
  answers.indices[int64_t{query} * answers.k] = mark;
  status->has_unanswered = true;
}

// The k smallest of the entries that a block offers. Those that beat the bound collect in a buffer;
// when it is full it is sorted and cut to k, which tightens the bound. All threads call every
// method. A kernel has one BlockTopK at a time.
template <class Real>
class BlockTopK {
 public:
  // `spilled` holds the buffers of all blocks, if the plan keeps them out of shared memory.
  __device__ BlockTopK(int k, SelectPlan plan, void* spilled)
      : entries_(plan.in_shared
                     ? reinterpret_cast<Entry<Real>*>(dynamic_shared())
                     : static_cast<Entry<Real>*>(spilled) + int64_t{blockIdx.x} * plan.capacity),
        k_(k),
        full_(plan.capacity - blockDim.x) {
    clear();
  }

  __device__ Entry<Real>* entries() const { return entries_; }
  __device__ int size() const { return size_; }

  // Only entries before this can still be among the best.
  __device__ Entry<Real> bound() const { return bound_; }

  __device__ void offer(bool valid, Entry<Real> entry) {
    const bool passes = valid && entry < bound_;
    if (passes) entries_[atomicAdd(&tail(), 1)] = entry;
    size_ += __syncthreads_count(passes);
    if (size_ > full_) settle();
  }

  // Offers entry_at(0) to entry_at(count - 1), several loads at a time.
  template <class EntryAt>
  __device__ void offer_all(int count, EntryAt entry_at) {
    constexpr int kLoads = 4;
    for (int64_t first = 0; first < count; first += kLoads * blockDim.x) {
      Entry<Real> loaded[kLoads];
      bool any = false;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int64_t at = first + i * blockDim.x + threadIdx.x;
        loaded[i] = at < count ? entry_at(static_cast<int>(at)) : Entry<Real>::last();
        any |= loaded[i] < bound_;
      }
      if (!__syncthreads_or(any)) continue;
#pragma unroll 1
      for (int i = 0; i < kLoads; ++i) {
        offer(true, loaded[0]);
#pragma unroll
        for (int j = 1; j < kLoads; ++j) loaded[j - 1] = loaded[j];  // keeps them in registers
      }
    }
  }

  // The same when empty, if all that pass are likely to fit: with no barriers in between.
  template <class EntryAt>
  __device__ void offer_few(int count, EntryAt entry_at) {
    constexpr int kLoads = 4;
    for (int first = threadIdx.x; first < count; first += kLoads * blockDim.x) {
      Entry<Real> loaded[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int at = first + i * blockDim.x;
        loaded[i] = at < count ? entry_at(at) : Entry<Real>::last();
      }
#pragma unroll
      for (const Entry<Real>& entry : loaded) {
        if (!(entry < bound_)) continue;
        if (const int at = atomicAdd(&tail(), 1); at < full_) entries_[at] = entry;
      }
    }
    __syncthreads();
    size_ = tail();
    __syncthreads();
    if (size_ <= full_) return;
    clear();
    for (int first = 0; first < count; first += blockDim.x) {
      offer(first + threadIdx.x < count, entry_at(min(first + int(threadIdx.x), count - 1)));
    }
  }

  // When empty, tightens the bound to a value that k of value_at(0) to value_at(count - 1) reach:
  // the k-th lowest of their minima in `folds` folds. That takes one short sort.
  template <class ValueAt>
  __device__ void bound_by_folds(int folds, int count, ValueAt value_at) {
    int lanes = 1;
    while (lanes < kWarp && 2 * int64_t{lanes} * folds <= blockDim.x) lanes *= 2;
    for (int first = 0; first < folds; first += team_of(blockDim.x, lanes)) {
      const int fold = first + team_of(threadIdx.x, lanes), lane = lane_in(lanes);
      Real lowest = kInfinity<Real>;
#pragma unroll 8
      for (int i = fold + lane * folds; i < (fold < folds ? count : 0); i += lanes * folds) {
        lowest = fmin(lowest, static_cast<Real>(value_at(i)));
      }
      lowest = team_min(lowest, lanes);
      offer(fold < folds && lane == 0, {lowest, fold});
    }
    settle();
    bound_.row = INT_MAX;
    clear();
  }

  // Leaves the best k so far in order at the start of entries().
  __device__ void settle() {
    sort_distinct(entries_, size_);
    if (size_ >= k_) size_ = k_, bound_ = entries_[k_ - 1];
    if (threadIdx.x == 0) tail() = size_;
    __syncthreads();
  }

  // Drops all but the first of the settled entries. Nothing may be offered afterwards.
  __device__ void keep(int count) { size_ = count; }

  // Writes the first of the settled entries as the answer to a query.
  __device__ void write(Answers answers, int query) const {
    write_answer(entries_, min(size_, answers.k), answers, query);
  }

 private:
  __device__ void clear() {
    size_ = 0;
    if (threadIdx.x == 0) tail() = 0;
    __syncthreads();
  }

  __device__ static int& tail() {
    __shared__ int tail;
    return tail;
  }

  Entry<Real>* entries_;
  int k_, full_, size_ = 0;
  Entry<Real> bound_ = Entry<Real>::last();
};

// The launch of a kernel in which each block keeps a BlockTopK<Real>.
template <class Real>
Grid select_grid(int blocks, SelectPlan plan) {
  return {blocks, plan.threads, plan.in_shared ? plan.capacity * sizeof(Entry<Real>) : 0};
}

inline size_t spilled_bytes(int blocks, SelectPlan plan, Element type = Element::float32) {
  const size_t entry = with_real(type, [](auto real) { return sizeof(Entry<decltype(real)>); });
  return plan.in_shared ? 0 : entry * plan.capacity * blocks;
}

}  // namespace gpuknn
