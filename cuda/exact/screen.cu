// Exact search in which products of fp16, int8 or bits discard the rows that cannot win.
//
//   1. Pack the queries.
//   2. Tile loop over a sample of the rows: upper bounds on their costs, or estimates.
//   3. A block for each query: take one of the lowest as its threshold.
//   4. Tile loop over all rows: list those whose lower bound is within the threshold.
//   5. A block for each query: decide among them by direct subtraction, and check that no row
//      outside the list could have won. If one could, report the query as unanswered.
//
// The threshold is a guess that only affects speed: step 5 proves each answer.
#include "exact/api.h"
#include "exact/screen_work.cuh"

namespace gpuknn {
namespace {

constexpr int kMaxThreads = 512;

__global__ __launch_bounds__(kMaxThreads) void threshold_kernel(ScreenWork work, int half_steps,
                                                                ScreenPlan plan) {
  follow_earlier_kernel();
  const int query = blockIdx.x;
  const float* const minima = work.minima + int64_t{query} * work.minima_per_query;
  BlockTopK<float> best(plan.rank, plan.threshold, work.spilled);
  best.bound_by_folds(plan.folds, work.minima_per_query, [&](int i) { return minima[i]; });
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
  __shared__ Entry<Real> waiting[kMaxThreads];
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
    if (count == 0 || (count + blockDim.x <= kMaxThreads && first + blockDim.x < size)) continue;
    measure(waiting, count, query, screen);
    for (int j = threadIdx.x; j - threadIdx.x < count; j += blockDim.x)
      best.offer(j < count, waiting[min(j, count - 1)]);
    limit = __double2float_ru(highest_cost());
    measured += count, count = 0;
  }
  if (best.size() > k) best.settle();
  return trusting || highest_cost() <= work.lists.thresholds[blockIdx.x];
}

template <class Real>
__global__ __launch_bounds__(kMaxThreads) void finish_kernel(ScreenWork work, Screen screen,
                                                             Matrix queries, Answers answers,
                                                             SelectPlan plan, bool trusting,
                                                             Status* status) {
  follow_earlier_kernel();
  const int number = row_number(queries, blockIdx.x);
  BlockTopK<Real> best(answers.k, plan, work.spilled);
  if (decide(best, answers.k, Row<Real>(queries, number), screen, work, trusting)) {
    best.write(answers, number);
  } else {
    leave_unanswered(answers, number, status);
  }
}

}  // namespace

void ScreenedSearch::scan(const Screen& screen, const TilePlan& plan, Stream stream) {
  if (!screen.is_sorted || screen.mask)
    return passes.run<AppendPassing>(work.queries, row_tiles, true, plan, work.lists, stream);
  CandidateLists lists = work.lists;
  lists.terms = ScreenMemory(screen).terms, lists.factors = work.queries.factors;
  passes.run<AppendPassingOf<UnscoredSums>>(work.queries, row_tiles, true, plan, lists, stream);
}

size_t screened_search_bytes(Screen screen, Matrix queries, ScreenPlan plan) {
  return ScreenedSearch(nullptr, screen, queries, plan).arena.bytes();
}

void screened_search(Screen screen, Matrix queries, Answers answers, ScreenPlan plan,
                     void* workspace, Status* status, Stream stream, int* listed) {
  ScreenedSearch search(workspace, screen, queries, plan);
  const ScreenWork& work = search.work;
  pack_for(screen, queries, plan.caution, work.queries, stream);
  search.passes.run<StoreMinima>(work.queries, plan.sample_tiles, false, plan.sample,
                                 {work.minima, queries.count, plan.sample_tiles,
                                  work.minima_per_query, plan.sample_group == kGroup, screen.mask},
                                 stream);
  const int half_steps = screen.operand == OperandType::float16 ? screen_steps(queries.width) : 0;
  launch<threshold_kernel>(early(select_grid<float>(queries.count, plan.threshold)), stream, work,
                           half_steps, plan);

  search.scan(screen, plan.scan, stream);
  if (listed) return copy_bytes(work.lists.sizes, listed, sizeof(int) * queries.count, stream);
  with_real(queries.type, [&](auto real) {
    using Real = decltype(real);
    launch<finish_kernel<Real>>(early(select_grid<Real>(queries.count, plan.finish)), stream, work,
                                screen, queries, answers, plan.finish, plan.trusting, status);
  });
}

}  // namespace gpuknn
