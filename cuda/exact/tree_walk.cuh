// How a block of one warp searches the tree of tree.cuh.
//
// The warp measures the 32 children of a node at once, enters the nearest that could still hold a
// winner, and comes back for the next. Rounding is monotonic, so the computed distance to a box is
// never more than that to a row in it, and no margin is needed.
#pragma once

#include "core/distance.cuh"
#include "exact/tree.cuh"

namespace gpuknn {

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
__device__ Entry<Real> measure_node(const Level& level, int node, const Real (&query)[kTreeWidth],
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

// measure(level, node) is as measure_node, and bound() is what a winner must come before. The whole
// warp calls offer(is_before_bound, entry) with the rows of each leaf.
template <class Real, class Measure, class Bound, class Offer>
__device__ void walk_nearest_first(const Tree& tree, Measure measure, Bound bound, Offer offer) {
  __shared__ Entry<Real> children[kMaxLevels][kWarp];  // each lane uses its own column
  const int lane = threadIdx.x;
  int level = tree.top, parent = 0;
  for (bool entering = true; level <= tree.top;) {
    Entry<Real>& child = children[level][lane];
    if (entering) child = measure(level, parent * kWarp + lane);
    const bool open = child < bound();
    if (level == 0) offer(open, child);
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
}

}  // namespace gpuknn
