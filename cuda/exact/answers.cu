// Drops a query's own row from its answer, and merges two answers.
#include "core/matrix.cuh"
#include "exact/api.h"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;

// A warp for each query.
template <class Real>
__global__ void drop_self_kernel(Answers from, Answers to, Matrix queries, Dropped job) {
  if (global_thread() / kWarp >= queries.count) return;
  const int64_t query = row_number(queries, global_thread() / kWarp);
  const int64_t row = job.hidden ? job.hidden[query] : job.own ? job.own[query] : job.first + query;
  int dropped = -1;
  for (int i = threadIdx.x % kWarp; i < from.k; i += kWarp) {
    if (from.indices[query * from.k + i] == row) dropped = i;
  }
  dropped = team_max(dropped);
  const Real* const distances = static_cast<const Real*>(from.distances) + query * from.k;
  if (dropped < 0) dropped = !job.hidden && row >= 0 && distances[0] == distances[to.k] ? 0 : to.k;
  for (int i = threadIdx.x % kWarp; i < to.k; i += kWarp) {
    const int source = i + (i >= dropped);
    to.indices[query * to.k + i] = from.indices[query * from.k + source];
    static_cast<Real*>(to.distances)[query * to.k + i] = distances[source];
  }
}

// A thread for each entry of the result, which finds how many before it came from the first answer.
template <class Real>
__global__ void merge_kernel(Answers first, Answers second, int64_t offset, Answers to,
                             Matrix queries) {
  if (global_thread() / to.k >= queries.count) return;
  const int64_t query = row_number(queries, global_thread() / to.k);
  const int place = global_thread() % to.k;
  const auto distance = [&](const Answers& from, int i) {
    return static_cast<const Real*>(from.distances)[query * from.k + i];
  };
  const auto row = [&](const Answers& from, int i) { return from.indices[query * from.k + i]; };
  const auto precedes = [&](int i, int j) {
    const Real a = distance(first, i), b = distance(second, j);
    return a < b || (a == b && row(first, i) < row(second, j) + offset);
  };
  Real& out = static_cast<Real*>(to.distances)[query * to.k + place];
  int64_t& number = to.indices[query * to.k + place];
  if (place - first.k >= second.k) {
    out = kInfinity<Real>, number = -1;
    return;
  }
  int i = max(0, place - second.k);
  for (int high = min(place, first.k); i < high;) {
    const int middle = i + (high - i) / 2;
    precedes(middle, place - 1 - middle) ? i = middle + 1 : high = middle;
  }
  if (const int j = place - i; j == second.k || (i < first.k && precedes(i, j))) {
    out = distance(first, i), number = row(first, i);
  } else {
    out = distance(second, j), number = row(second, j) + offset;
  }
}

}  // namespace

void drop_self(Answers from, Answers to, Matrix queries, Dropped dropped, Stream stream) {
  const Grid grid = grid_for(int64_t{queries.count} * kWarp, kThreads);
  with_real(queries.type, [&](auto real) {
    launch<drop_self_kernel<decltype(real)>>(grid, stream, from, to, queries, dropped);
  });
}

void merge_answers(Answers first, Answers second, int64_t offset, Answers to, Matrix queries,
                   Stream stream) {
  const Grid grid = grid_for(int64_t{queries.count} * to.k, kThreads);
  with_real(queries.type, [&](auto real) {
    launch<merge_kernel<decltype(real)>>(grid, stream, first, second, offset, to, queries);
  });
}

}  // namespace gpuknn
