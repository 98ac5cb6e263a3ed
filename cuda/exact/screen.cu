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
#include "exact/decide.cuh"

namespace gpuknn {
namespace {

__global__ __launch_bounds__(kMaxDecidingThreads) void threshold_kernel(ScreenWork work,
                                                                        int half_steps,
                                                                        ScreenPlan plan) {
  follow_earlier_kernel();
  const float* const minima = work.minima + int64_t{blockIdx.x} * work.minima_per_query;
  set_threshold(work, half_steps, plan, work.minima_per_query, [&](int i) { return minima[i]; });
}

template <class Real>
__global__ __launch_bounds__(kMaxDecidingThreads) void finish_kernel(ScreenWork work, Screen screen,
                                                                     Matrix queries,
                                                                     Answers answers,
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

void ScreenedSearch::guess_thresholds(const Screen& screen, Matrix queries, const ScreenPlan& plan,
                                      Stream stream) {
  pack_for(screen, queries, plan.caution, work.queries, stream);
  passes.run<StoreMinima>(work.queries, plan.sample_tiles, false, plan.sample,
                          {work.minima, queries.count, plan.sample_tiles, work.minima_per_query,
                           plan.sample_group == kGroup, screen.mask},
                          stream);
  const int half_steps = screen.operand == OperandType::float16 ? screen_steps(queries.width) : 0;
  launch<threshold_kernel>(early(select_grid<float>(queries.count, plan.threshold)), stream, work,
                           half_steps, plan);
}

void ScreenedSearch::scan(const Screen& screen, const TilePlan& plan, Stream stream) {
  if (!screen.is_sorted || screen.mask)
    return passes.run<AppendPassing>(work.queries, row_tiles, true, plan, work.lists, stream);
  CandidateLists lists = work.lists;
  lists.terms = ScreenMemory(screen).terms, lists.factors = work.queries.factors;
  passes.run<AppendPassingOf<UnscoredSums>>(work.queries, row_tiles, true, plan, lists, stream);
}

void ScreenedSearch::finish(const Screen& screen, Matrix queries, Answers answers,
                            const ScreenPlan& plan, Status* status, Stream stream) const {
  with_real(queries.type, [&](auto real) {
    using Real = decltype(real);
    launch<finish_kernel<Real>>(early(select_grid<Real>(queries.count, plan.finish)), stream, work,
                                screen, queries, answers, plan.finish, plan.trusting, status);
  });
}

size_t screened_search_bytes(Screen screen, Matrix queries, ScreenPlan plan) {
  return ScreenedSearch(nullptr, screen, queries, plan).arena.bytes();
}

void screened_search(Screen screen, Matrix queries, Answers answers, ScreenPlan plan,
                     void* workspace, Status* status, Stream stream, int* listed) {
  ScreenedSearch search(workspace, screen, queries, plan);
  search.guess_thresholds(screen, queries, plan, stream);
  search.scan(screen, plan.scan, stream);
  if (listed)
    return copy_bytes(search.work.lists.sizes, listed, sizeof(int) * queries.count, stream);
  search.finish(screen, queries, answers, plan, status, stream);
}

}  // namespace gpuknn
