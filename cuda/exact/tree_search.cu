// Exact search in the tree of tree.cuh: a block of one warp for each query.
//
// The warp measures the 32 children of a node at once, enters the nearest that could still hold a
// winner, and comes back for the next. Rounding is monotonic, so the computed distance to a box is
// never more than that to a row in it, and no margin is needed.
#include "core/distance.cuh"
#include "core/select.cuh"
#include "exact/api.h"
#include "exact/radius.cuh"
#include "exact/tree.cuh"

namespace gpuknn {
namespace {

template <class Real>
__device__ void load_corner(Real (&values)[kTreeWidth], const Matrix& corners, int node) {
  with_element<kRealTypes<Real>>(corners.type, [&](auto stored, auto) {
    const auto corner =
        static_cast<const Vector<decltype(stored), kTreeWidth>*>(corners.data)[node];
#pragma unroll
    for (int f = 0; f < kTreeWidth; ++f) values[f] = corner.at[f];
  });
}

// What no row under this node comes before; at level 0, the row's own entry.
template <class Real>
__device__ Entry<Real> measure(const Level& level, int node, const Real (&query)[kTreeWidth],
                               Metric metric) {
  if (node >= level.low.count) return Entry<Real>::last();
  Real nearest[kTreeWidth], high[kTreeWidth], sum = 0;
  load_corner(nearest, level.low, node), load_corner(high, level.high, node);
  const int row = level.first_row[node];
  bool differ = false;
#pragma unroll
  for (int f = 0; f < kTreeWidth; ++f) {
    nearest[f] = fmin(fmax(query[f], nearest[f]), high[f]);
    sum = SquaredGap::add(sum, query[f], nearest[f]);
    differ |= query[f] != nearest[f];
  }
  if (row == INT_MAX) return Entry<Real>::last();
  return {left_range(metric, sum, differ)
              ? rescaled_distance(metric, sum, query, nearest, kTreeWidth)
              : distance_of(metric, sum, false),
          row};
}

template <class Real>
__global__ __launch_bounds__(kWarp) void tree_search_kernel(const __grid_constant__ Tree tree,
                                                            Metric metric, Matrix queries,
                                                            Answers answers, SelectPlan plan,
                                                            Status* status) {
  __shared__ Entry<Real> children[kMaxLevels][kWarp];  // each lane uses its own column
  const int lane = threadIdx.x, number = row_number(queries, blockIdx.x);
  Real query[kTreeWidth];
  Row<Real>(queries, number).load(query, 0);
  bool is_finite = true;
  for (const Real value : query) is_finite &= fabs(value) <= kMaxFinite<Real>;
  if (!is_finite) return leave_unanswered(answers, number, status);
  BlockTopK<Real> best(answers.k, plan, nullptr);

  int level = tree.top, parent = 0;
  for (bool entering = true; level <= tree.top;) {
    Entry<Real>& child = children[level][lane];
    if (entering) child = measure(tree.levels[level], parent * kWarp + lane, query, metric);
    const bool open = child < best.bound();
    if (level == 0) best.offer(open, child);
    entering = level > 0 && __any_sync(kAllLanes, open);
    if (entering) {
      const Real nearest = team_min(open ? child.value : kInfinity<Real>);
      const int row = team_min(open && child.value == nearest ? child.row : INT_MAX);
      const int chosen = __ffs(__ballot_sync(kAllLanes, child.row == row)) - 1;
      if (lane == chosen) child = Entry<Real>::last();
      parent = parent * kWarp + chosen, --level;
    } else {
      parent /= kWarp, ++level;
    }
  }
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
          measure(tree.levels[level], parent * kWarp + threadIdx.x, query, metric);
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
