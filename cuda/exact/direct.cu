// Exact search that computes every distance: a tile of the matrix at a time, then a selection.
// It serves small problems, a k near the row count, and queries that fp16 cannot screen.
#include "core/matrix.cuh"
#include "core/select.cuh"
#include "distances/api.h"
#include "exact/api.h"

namespace gpuknn {
namespace {

// A block for each query merges its distances to `rows` with its answer for those `before` them.
template <class Real>
__global__ __launch_bounds__(512, 2) void merge_kernel(const Real* distances, int64_t stride,
                                                       Matrix rows, int before, Matrix queries,
                                                       Answers answers, SelectPlan plan,
                                                       void* spilled) {
  const int number = row_number(queries, blockIdx.x);
  const int64_t start = int64_t{number} * answers.k;
  const int earlier = min(before, answers.k);
  distances += blockIdx.x * stride;
  BlockTopK<Real> best(answers.k, plan, spilled);
  best.offer_all(earlier + rows.count, [&](int i) {
    if (i >= earlier) return Entry<Real>{distances[i - earlier], row_number(rows, i - earlier)};
    return Entry<Real>{static_cast<const Real*>(answers.distances)[start + i],
                       static_cast<int>(answers.indices[start + i])};
  });
  best.settle();
  best.write(answers, number);
}

// The same for k = 1, where a warp is enough.
template <class Real>
__global__ void nearest_kernel(const Real* distances, int64_t stride, Matrix rows, int before,
                               Matrix queries, Answers answers) {
  const int64_t query = global_thread() / kWarp;
  if (query >= queries.count) return;
  const int number = row_number(queries, query);
  Real& distance = static_cast<Real*>(answers.distances)[number];
  Entry<Real> best = Entry<Real>::last();
  if (before > 0) best = {distance, static_cast<int>(answers.indices[number])};
#pragma unroll 8
  for (int i = threadIdx.x % kWarp; i < rows.count; i += kWarp) {
    if (const Entry<Real> mine{distances[query * stride + i], row_number(rows, i)}; mine < best)
      best = mine;
  }
  best = warp_argmin(best);
  if (threadIdx.x % kWarp == 0) distance = best.value, answers.indices[number] = best.row;
}

struct Workspace {
  int64_t stride;
  void* distances;
  void* spilled;
  size_t bytes;

  Workspace(void* base, Matrix queries, int chunk, SelectPlan plan) {
    Arena arena(base);
    stride = round_up(chunk, 4);
    distances = arena.take<char>(stride * queries.count * real_size(queries.type));
    spilled = arena.take<char>(spilled_bytes(queries.count, plan, queries.type));
    bytes = arena.bytes();
  }
};

}  // namespace

size_t direct_search_bytes(Matrix queries, int chunk, SelectPlan plan) {
  return Workspace(nullptr, queries, chunk, plan).bytes;
}

void direct_search(Matrix rows, Formula formula, Matrix queries, Answers answers, int chunk,
                   SelectPlan plan, void* workspace, Stream stream) {
  const Workspace work(workspace, queries, chunk, plan);
  with_real(queries.type, [&](auto real) {
    using Real = decltype(real);
    Real* const distances = static_cast<Real*>(work.distances);
    Matrix part = rows;
    for (int before = 0; before < rows.count; before += part.count) {
      part.first = rows.first + before, part.count = std::min(chunk, rows.count - before);
      direct_distances(queries, part, formula, {distances, work.stride}, stream);
      if (answers.k == 1 && part.count <= 8192) {
        launch<nearest_kernel<Real>>({ceil_div(queries.count, 8), 8 * kWarp}, stream, distances,
                                     work.stride, part, before, queries, answers);
      } else {
        launch<merge_kernel<Real>>(select_grid<Real>(queries.count, plan), stream, distances,
                                   work.stride, part, before, queries, answers, plan, work.spilled);
      }
    }
  });
}

}  // namespace gpuknn
