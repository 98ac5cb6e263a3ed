// Radius search. A screened one is screen.cu with its threshold known from the start:
//
//   1. Pack the queries for lower bounds, and turn the radius into each one's highest cost.
//   2. Tile loop over all rows: list those whose lower bound is within that.
//   3. Measure the listed rows directly, once to count them and once to write them.
//
// A direct one does step 3 on whole rows of the distance matrix. A few blocks share each query,
// since some have far more rows than others. Last, a block for each query sorts its rows.
#include "distances/api.h"
#include "exact/api.h"
#include "exact/radius.cuh"
#include "exact/screen_work.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxSortThreads = 1024;

__global__ void threshold_kernel(ScreenWork work, Metric metric, double radius, bool in_float64) {
  if (global_thread() < work.lists.queries)
    work.open_list(global_thread(), metric, radius, in_float64);
}

template <class Real>
__global__ __launch_bounds__(kThreads) void listed_kernel(RadiusSearch job, Screen screen,
                                                          CandidateLists lists, int splits) {
  const int query = blockIdx.x / splits, split = blockIdx.x % splits, size = lists.sizes[query];
  if (size > lists.capacity) {
    if (split == 0 && threadIdx.x == 0) job.counts[query] = -1;
    return;
  }
  const int share = ceil_div(size, splits), first = min(split * share, size);
  const Entry<float>* const list = lists.entries + int64_t{query} * lists.capacity + first;
  const Row<Real> point(job.queries, row_number(job.queries, query));
  const Collector<Real> out(job, query);
  for_each_in_teams(min(share, size - first), point.width(), [&](int i, int lanes, bool writes) {
    const int row = row_number(screen.rows, list[i].row);
    const Real distance = team_distance(screen.metric, point, Row<Real>(screen.rows, row), lanes);
    out.offer(writes, {distance, row});
  });
}

template <class Real>
__global__ __launch_bounds__(kThreads) void matrix_row_kernel(RadiusSearch job,
                                                              const Real* distances, int n_rows,
                                                              int splits) {
  const int query = blockIdx.x / splits;
  const Collector<Real> out(job, query);
  distances += int64_t{query} * n_rows;
  for (int64_t first = blockIdx.x % splits * kThreads; first < n_rows; first += splits * kThreads) {
    const int row = static_cast<int>(first) + threadIdx.x;
    out.offer(row < n_rows, {distances[min(row, n_rows - 1)], row});
  }
}

// Finite floats in the order of the rows.
__device__ float key_of(int row) {
  constexpr int kMiddle = 1 << 30;
  return row >= kMiddle ? __int_as_float(row - kMiddle) : -__int_as_float(kMiddle - row);
}

__device__ int row_of(float key) {
  return (1 << 30) + (key < 0 ? -__float_as_int(-key) : __float_as_int(key));
}

// Sorts by row, while the distances wait where the row numbers will go.
template <class Real>
__device__ void write_by_row(Entry<Real>* entries, int count, Answers out) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    out.indices[i] = __double_as_longlong(entries[i].value);
    entries[i] = {key_of(entries[i].row), i};
  }
  __syncthreads();
  sort_distinct(entries, count);
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    static_cast<Real*>(out.distances)[i] =
        static_cast<Real>(__longlong_as_double(out.indices[entries[i].row]));
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    out.indices[i] = row_of(static_cast<float>(entries[i].value));
}

template <class Real>
__global__ __launch_bounds__(kMaxSortThreads, 1) void sort_kernel(Runs runs, bool by_row,
                                                                  Answers result, int capacity) {
  const int query = runs.chosen ? runs.chosen[blockIdx.x] : blockIdx.x;
  const int64_t start = runs.starts[query];
  const int count = static_cast<int>(runs.starts[query + 1] - start);
  if (count == 0 || (!runs.chosen && count > capacity)) return;
  auto* entries = static_cast<Entry<Real>*>(runs.entries[query]);
  if (count <= capacity) {
    auto* const shared = reinterpret_cast<Entry<Real>*>(dynamic_shared());
    for (int i = threadIdx.x; i < count; i += blockDim.x) shared[i] = entries[i];
    entries = shared;
    __syncthreads();
  }
  const Answers own{static_cast<Real*>(result.distances) + start, result.indices + start};
  if (by_row) return write_by_row(entries, count, own);
  sort_distinct(entries, count);
  write_answer(entries, count, own, 0);
}

void clear_counts(const RadiusSearch& job, Stream stream) {
  fill_bytes(job.counts, 0, sizeof(int) * job.queries.count, stream);
}

}  // namespace

void screened_within(RadiusSearch job, Screen screen, ScreenPlan plan, int splits, void* workspace,
                     Stream stream) {
  const Matrix& queries = job.queries;
  ScreenedSearch search(workspace, screen, queries, plan);
  const ScreenWork& work = search.work;
  if (!job.runs) {
    pack_for(screen, queries, -1, work.queries, stream);
    launch<threshold_kernel>(grid_for(queries.count, kThreads), stream, work, screen.metric,
                             job.radius, real_type(queries.type) == Element::float64);
    search.scan(screen, plan.scan, stream);
  }
  clear_counts(job, stream);
  with_real(queries.type, [&](auto real) {
    launch<listed_kernel<decltype(real)>>({int64_t{queries.count} * splits, kThreads}, stream, job,
                                          screen, work.lists, splits);
  });
}

void direct_within(RadiusSearch job, Matrix rows, Formula formula, int splits, void* workspace,
                   Stream stream) {
  if (!job.runs) direct_distances(job.queries, rows, formula, {workspace, rows.count}, stream);
  clear_counts(job, stream);
  with_real(job.queries.type, [&](auto real) {
    using Real = decltype(real);
    launch<matrix_row_kernel<Real>>({int64_t{job.queries.count} * splits, kThreads}, stream, job,
                                    static_cast<const Real*>(workspace), rows.count, splits);
  });
}

void sort_runs(Runs runs, Element type, bool by_row, Answers result, SelectPlan plan,
               Stream stream) {
  with_real(type, [&](auto real) {
    using Real = decltype(real);
    launch<sort_kernel<Real>>(select_grid<Real>(runs.count, plan), stream, runs, by_row, result,
                              plan.capacity);
  });
}

}  // namespace gpuknn
