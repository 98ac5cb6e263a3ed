// The steps of a screened search that take a block for each query: 3 and 5 in screen.cu.
#pragma once

#include "exact/screen_work.cuh"

namespace gpuknn {

constexpr int kMaxDecidingThreads = 512;

// Takes the threshold from the query's minima, and empties its list. The first thread stores both.
template <class MinimumAt>
__device__ void set_threshold(const ScreenWork& work, int half_steps, const ScreenPlan& plan,
                              int count, MinimumAt minimum_at) {
  const int query = blockIdx.x;
  BlockTopK<float> best(plan.rank, plan.threshold, work.spilled);
  best.bound_by_folds(plan.folds, count, minimum_at);
  if (threadIdx.x != 0) return;
  const QueryBound bound = work.queries.bounds[query];
  // The padding rows score infinity, and must not pass.
  const float threshold = fminf(
      __double2float_ru(bound.with_margin(best.bound().value, plan.caution)), kMaxFinite<float>);
  work.lists.thresholds[query] =
      bound.root_gain > 0 ? threshold : std::numeric_limits<float>::quiet_NaN();
  work.lists.sizes[query] = 0;
  if (half_steps > 0)
    turn_to_lower_bounds(work.queries.packed, query, half_steps, plan.trusting ? 1 : plan.caution);
}

// Turns each entry's packed position into its row number, and its value into the distance.
template <class Real>
__device__ void measure(Entry<Real>* entries, int count, const Row<Real>& query,
                        const Screen& screen) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    entries[i].row = row_number(screen.rows, entries[i].row);
  }
  __syncthreads();
  measure_entries(entries, count, screen.metric, query, screen.rows);
}

// Leaves the query's k nearest rows in `best`, and returns whether that is proven.
template <class Real>
__device__ bool decide(BlockTopK<Real>& best, int k, const Row<Real>& query, const Screen& screen,
                       const ScreenWork& work, bool trusting) {
  __shared__ Entry<Real> waiting[kMaxDecidingThreads];
  __shared__ int tail;
  const int size = work.lists.sizes[blockIdx.x];
  if (size < k || size > work.lists.capacity) return false;
  const Entry<float>* const list = work.lists.entries + int64_t{blockIdx.x} * work.lists.capacity;
  const auto listed = [&](int i) {
    const Entry<float> entry = list[i];
    return Entry<Real>{entry.value, entry.row};
  };
  const QueryBound bound = work.queries.bounds[blockIdx.x];
  const auto highest_cost = [&] { return bound.highest_cost(screen.metric, best.bound()); };

  // The k lowest scores are nearly the answer, and their distances rule out most of the others.
  // Rows too far out for their operand type score minus infinity, which says nothing about them.
  const auto is_outlier = [](Entry<Real> entry) { return entry.value == -kInfinity<Real>; };
  best.offer_all(size, [&](int i) {
    const Entry<Real> entry = listed(i);
    return is_outlier(entry) ? Entry<Real>::last() : entry;
  });
  best.settle();
  if (best.size() < k) return false;
  const Entry<Real> last_measured = best.bound();
  if (threadIdx.x == 0) tail = 0;
  measure(best.entries(), k, query, screen);
  best.settle();

  float limit = __double2float_ru(highest_cost());
  int measured = 0, count = 0;
  for (int first = 0; first < size; first += blockDim.x) {
    const int i = first + threadIdx.x;
    const Entry<Real> entry = i < size ? listed(i) : last_measured;
    const bool can_win =
        is_outlier(entry) || (!trusting && last_measured < entry && entry.value <= limit);
    if (can_win) waiting[atomicAdd(&tail, 1) - measured] = entry;
    count += __syncthreads_count(can_win);
    // A round of measuring takes as long for one row as for many, so they wait while there is room.
    if (count == 0 || (count + blockDim.x <= kMaxDecidingThreads && first + blockDim.x < size))
      continue;
    measure(waiting, count, query, screen);
    for (int j = threadIdx.x; j - threadIdx.x < count; j += blockDim.x)
      best.offer(j < count, waiting[min(j, count - 1)]);
    limit = __double2float_ru(highest_cost());
    measured += count, count = 0;
  }
  if (best.size() > k) best.settle();
  return trusting || highest_cost() <= work.lists.thresholds[blockIdx.x];
}

}  // namespace gpuknn
