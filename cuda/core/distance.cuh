// The distance that decides. Every kernel that computes one adds the same terms in the same order,
// so an answer has the same bits whichever route its query took:
//
//   a run      16 features, one after another;
//   a stretch  64 runs, one after another;
//   the sum    the stretches, one after another.
//
// No chain is long, so the sum is accurate at any width.
#pragma once

#include "core/bits.cuh"
#include "core/operators.cuh"
#include "core/sort.cuh"

namespace gpuknn {

constexpr int kRun = 16;
constexpr int kStretch = 64 * kRun;

// A bound on the relative rounding error of that sum and of what turns it into a distance.
template <class Real>
__host__ __device__ double direct_error(int width) {
  return (128 + width / kStretch) * (0.5 * std::numeric_limits<Real>::epsilon()) + width * 0x1p-52;
}

__host__ __device__ inline bool has_product_form(Metric metric) {
  return metric <= Metric::inner_product;
}

// A sum of squares below this may have lost terms to underflow.
template <class Real>
constexpr Real kSmallSum = sizeof(Real) == 4 ? 0x1p-100 : 0x1p-950;

// Rows without such a value differ by 0 or by enough for the square not to underflow.
template <class Real>
__device__ bool is_tiny(Real value) {
  return value != 0 && fabs(value) < static_cast<Real>(sizeof(Real) == 4 ? 0x1p-38 : 0x1p-450);
}

// Whether the sum over- or underflowed. `may_differ` is false if a sum of 0 means equal rows.
template <class Real>
__device__ bool left_range(Metric metric, Real sum, bool may_differ) {
  if (!(fabs(sum) <= kMaxFinite<Real>)) return true;
  const bool euclidean = metric == Metric::euclidean || metric == Metric::sqeuclidean;
  return euclidean && sum < kSmallSum<Real> && (sum > 0 || may_differ);
}

// The distance of a pair whose sum left the range of Real, from rescaled values. Slow and rare.
template <class Real, class Values>
__device__ Real rescaled_distance(Metric metric, Real failed_sum, const Values& a, const Values& b,
                                  int width) {
  const bool small = fabs(failed_sum) < 1;
  const double factor = sizeof(Real) == 4 ? 1 : small ? 0x1p600 : 0x1p-600;
  double sum = 0;
  for (int i = 0; i < width; ++i) {
    const double x = a[i], y = b[i];
    if (metric == Metric::inner_product) {
      sum = fma(-x * factor, y * factor, sum);
    } else {
      const double gap = small ? (x - y) * factor : x * factor - y * factor;
      sum = fma(gap, gap, sum);
    }
  }
  return static_cast<Real>(metric == Metric::euclidean ? sqrt(sum) / factor
                                                       : sum / factor / factor);
}

template <class Real>
__device__ __noinline__ Real rescaled_row_distance(Metric metric, Real failed_sum, Row<Real> a,
                                                   Row<Real> b) {
  return rescaled_distance(metric, failed_sum, a, b, a.width());
}

// The distance for a sum that stayed in range. Cosine is half the squared gap of unit vectors.
template <class Real>
__device__ Real distance_of(Metric metric, Real sum, bool no_direction) {
  if (metric == Metric::euclidean) return sqrt(sum);
  if (metric == Metric::cosine) return no_direction ? 1 : fmin(sum / 2, Real{2});
  return sum;
}

template <class Real>
__device__ Real finished_distance(Metric metric, Real sum, bool may_differ, const Row<Real>& a,
                                  const Row<Real>& b) {
  if (left_range(metric, sum, may_differ)) return rescaled_row_distance(metric, sum, a, b);
  return distance_of(metric, sum, a.has_no_direction() || b.has_no_direction());
}

// The distance between two rows, computed by a team of `lanes` lanes, a run each at a time, and
// returned to the team's first lane. The whole warp must call it, with rows of one width.
template <class Real>
__device__ Real team_distance(Metric metric, const Row<Real>& a, const Row<Real>& b, int lanes) {
  if (is_packed(a.type()))
    return team_bit_distance<Real>(metric, a.bytes(), b.bytes(), a.width(), lanes);
  const int lane = lane_in(lanes);
  Real sum = 0, stretch = 0;
  bool differ = false;
  for (int first = 0; first < a.width(); first += lanes * kRun) {
    Real x[kRun], y[kRun], run = 0;
    a.load(x, first + lane * kRun);
    b.load(y, first + lane * kRun);
    if (metric == Metric::inner_product) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) run = NegatedProduct::add(run, x[i], y[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        run = SquaredGap::add(run, x[i], y[i]);
        differ |= x[i] != y[i];
      }
    }
    if (first % kStretch == 0) sum += stretch, stretch = 0;
    for (int i = 0; i < lanes; ++i) stretch += __shfl_sync(kAllLanes, run, i, lanes);
  }
  sum += stretch;
  const unsigned team = (kAllLanes >> (kWarp - lanes)) << (threadIdx.x % kWarp - lane);
  differ = __ballot_sync(kAllLanes, differ) & team;
  return lane == 0 ? finished_distance(metric, sum, differ, a, b) : 0;
}

// Shares out `count` pairs of rows of this width among the block's teams, and calls
// body(pair, lanes, writes). Whole warps call it; `writes` holds in one lane for each pair.
template <class Body>
__device__ void for_each_in_teams(int count, int width, Body body) {
  const int lanes = lanes_for(ceil_div(width, kRun));
  const int team = team_of(threadIdx.x % kWarp, lanes);
  for (int i = team_of(threadIdx.x, lanes); i - team < count; i += team_of(blockDim.x, lanes)) {
    body(min(i, count - 1), lanes, i < count && lane_in(lanes) == 0);
  }
}

// Sets each entry's value to its row's distance from the query. Ends with a barrier.
template <class Real>
__device__ void measure_entries(Entry<Real>* entries, int count, Metric metric,
                                const Row<Real>& query, const Matrix& rows) {
  for_each_in_teams(count, query.width(), [&](int i, int lanes, bool writes) {
    const Real distance = team_distance(metric, query, Row<Real>(rows, entries[i].row), lanes);
    if (writes) entries[i].value = distance;
  });
  __syncthreads();
}

}  // namespace gpuknn
