// Exact search in the tree of tree.cuh: a block of one warp for each query.
#include "core/select.cuh"
#include "exact/api.h"
#include "exact/radius.cuh"
#include "exact/tree_walk.cuh"

namespace gpuknn {
namespace {

template <class Real>
__global__ __launch_bounds__(kWarp) void tree_search_kernel(const __grid_constant__ Tree tree,
                                                            Metric metric, Matrix queries,
                                                            Answers answers, SelectPlan plan,
                                                            Status* status) {
  const int number = row_number(queries, blockIdx.x);
  Real query[kTreeWidth];
  Row<Real>(queries, number).load(query, 0);
  bool is_finite = true;
  for (const Real value : query) is_finite &= fabs(value) <= kMaxFinite<Real>;
  if (!is_finite) return leave_unanswered(answers, number, status);
  BlockTopK<Real> best(answers.k, plan, nullptr);

  walk_nearest_first<Real>(
      tree,
      [&](int level, int node) { return measure_node(tree.levels[level], node, query, metric); },
      [&] { return best.bound(); },
      [&](bool is_open, Entry<Real> entry) { best.offer(is_open, entry); });
  best.settle();
  best.write(answers, number);
}

// With a fixed radius, the order of the children does not matter.
template <class Real>
__global__ __launch_bounds__(kWarp) void tree_within_kernel(const __grid_constant__ Tree tree,
                                                            Metric metric, RadiusSearch job) {
  Real query[kTreeWidth];
  Row<Real>(job.queries, row_number(job.queries, blockIdx.x)).load(query, 0);
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  __syncwarp();
  const Collector<Real> out(job, blockIdx.x, &count);
  uint32_t waiting = 0;  // bit l: this lane's child at level l is still to be entered
  int level = tree.top, parent = 0;
  for (bool entering = true; level <= tree.top;) {
    if (entering) {
      const Entry<Real> child =
          measure_node(tree.levels[level], parent * kWarp + threadIdx.x, query, metric);
      if (level == 0) out.offer(true, child);
      waiting |= uint32_t{level > 0 && out.reaches(child)} << level;
    }
    const int chosen = __ffs(__ballot_sync(kAllLanes, waiting >> level & 1)) - 1;
    if (threadIdx.x == chosen) waiting ^= 1u << level;
    entering = chosen >= 0;
    parent = entering ? parent * kWarp + chosen : parent / kWarp;
    level += entering ? -1 : 1;
  }
  if (threadIdx.x == 0) job.counts[blockIdx.x] = count;
}

}  // namespace

void tree_within(RadiusSearch job, Matrix rows, void* tree, Metric metric, Stream stream) {
  with_real(job.queries.type, [&](auto real) {
    launch<tree_within_kernel<decltype(real)>>({job.queries.count, kWarp}, stream, Tree(tree, rows),
                                               metric, job);
  });
}

void tree_search(Matrix rows, void* tree, Metric metric, Matrix queries, Answers answers,
                 SelectPlan plan, Status* status, Stream stream) {
  with_real(queries.type, [&](auto real) {
    using Real = decltype(real);
    launch<tree_search_kernel<Real>>(select_grid<Real>(queries.count, plan), stream,
                                     Tree(tree, rows), metric, queries, answers, plan, status);
  });
}

}  // namespace gpuknn
