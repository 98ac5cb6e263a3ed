// The k nearest rows of every row, from half of the products. It is screen.cu in another order:
//
//   1. Steps 1 to 3 for all the rows give each one a reach: the distance of its threshold.
//   2. The caller packs the rows by descending reach, and takes them as queries in batches.
//   3. A batch scans only the rows from its own first one on. A later row reaches no further than
//      the query, so the query's list has every pair that either needs. It hands the later row's
//      pairs to that row's inbox.
//   4. A query's inbox joins its list, and step 5 decides and proves the answer.
//
// A query whose list overflows hands nothing over. It is "owed": every later batch scans it too.
#include "exact/api.h"
#include "exact/screen_work.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;

__global__ void reach_kernel(ScreenWork work, Matrix queries, Metric metric, double* reaches) {
  const int query = static_cast<int>(global_thread());
  if (query >= queries.count) return;
  const QueryBound bound = work.queries.bounds[query];
  reaches[row_number(queries, query)] =
      bound.root_gain > 0 ? bound.least_distance(metric, work.lists.thresholds[query]) : 0;
}

struct Batch {
  int first;    // the position of its first query
  int scanned;  // and that of the first row that it scans
  bool in_float64;
};

__global__ void open_lists_kernel(ScreenWork work, SelfJoin job, Batch batch) {
  const int query = static_cast<int>(global_thread());
  if (query < work.lists.queries)
    work.open_list(query, job.screen.metric, job.reaches[batch.first + query], batch.in_float64);
}

// A warp for each query. An inbox holds lower bounds on QueryBound::part_of, which is the same from
// both ends of a pair, with positions in the second copy of the order.
__global__ void exchange_kernel(ScreenWork work, SelfJoin job, Batch batch) {
  const int query = static_cast<int>(global_thread() / kWarp), lane = threadIdx.x % kWarp;
  const CandidateLists& lists = work.lists;
  if (query >= lists.queries) return;
  const Matrix& rows = job.screen.rows;
  const int position = batch.first + query, size = lists.sizes[query];
  if (size > lists.capacity) {
    if (lane == 0) job.owed[1 + atomicAdd(job.owed, 1)] = rows.ids[position];
    return;
  }
  const QueryBound bound = work.queries.bounds[query];
  const auto cost_of = [&](int at) {
    return bound.highest_cost(job.screen.metric, job.reaches[at], batch.in_float64);
  };
  const auto inbox_of = [&](int at) {
    return static_cast<Entry<float>*>(job.inboxes) + int64_t{at} * job.capacity;
  };
  Entry<float>* const list = lists.entries + int64_t{query} * lists.capacity;
  for (int i = lane; i < size; i += kWarp) {
    const int other = batch.scanned + list[i].row;
    if (other < batch.first + lists.queries || !(list[i].value <= cost_of(other))) continue;
    if (const int at = atomicAdd(job.sizes + other, 1); at < job.capacity)
      inbox_of(other)[at] = {__double2float_rd(bound.least_part(list[i].value)), position};
  }

  const int received = job.sizes[position];
  const bool fits = received <= min(job.capacity, lists.capacity - size);
  for (int i = lane; fits && i < received; i += kWarp) {
    const Entry<float> entry = inbox_of(position)[i];
    list[size + i] = {__double2float_rd(bound.gain * entry.value + bound.offset),
                      rows.count + entry.row - batch.scanned};
  }
  __syncwarp();
  if (lane != 0) return;
  lists.sizes[query] = fits ? size + received : lists.capacity + 1;
  // The inbox is complete only within the reach, so the proof must stay inside that.
  lists.thresholds[query] = nextafterf(__double2float_rd(cost_of(position)), -kInfinity<float>);
}

// The tiles from a position on, as a screen of `count` rows.
Screen part_of(Screen screen, int position, int count) {
  screen.packed =
      static_cast<char*>(screen.packed) + packed_rows_bytes(position, screen.rows.width);
  screen.rows.first = position, screen.rows.count = count;
  return screen;
}

}  // namespace

void guess_reaches(Screen screen, Matrix queries, ScreenPlan plan, double* reaches, void* workspace,
                   Stream stream) {
  ScreenedSearch search(workspace, screen, queries, plan);
  search.guess_thresholds(screen, queries, plan, stream);
  launch<reach_kernel>(grid_for(queries.count, kThreads), stream, search.work, queries,
                       screen.metric, reaches);
}

void join_batch(SelfJoin job, int first, int n_owed, Answers answers, ScreenPlan plan,
                void* workspace, Status* status, Stream stream) {
  const Matrix& rows = job.screen.rows;
  // The owed rows take the place of the last ones that are done with.
  const Batch batch{first, first - round_up(n_owed, kRowTile),
                    real_type(rows.type) == Element::float64};
  if (n_owed > 0) {
    copy_bytes(job.owed + 1, const_cast<int*>(rows.ids) + batch.scanned, sizeof(int) * n_owed,
               stream);
    pack_screen(part_of(job.screen, batch.scanned, n_owed), stream);
  }
  const Screen screen = part_of(job.screen, batch.scanned, rows.count - batch.scanned);
  const Matrix queries = part_of(job.screen, first, std::min(plan.batch, rows.count - first)).rows;
  ScreenedSearch search(workspace, screen, queries, plan);
  pack_for(screen, queries, -1, search.work.queries, stream);
  launch<open_lists_kernel>(grid_for(queries.count, kThreads), stream, search.work, job, batch);
  search.scan(screen, plan.scan, stream);
  launch<exchange_kernel>(grid_for(int64_t{queries.count} * kWarp, kThreads), stream, search.work,
                          job, batch);
  search.finish(screen, queries, answers, plan, status, stream);
}

}  // namespace gpuknn
