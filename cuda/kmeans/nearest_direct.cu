// Each point's nearest centre by direct subtraction, for Euclidean rows up to 16 wide; and the
// distance to a centre that is already known, at any width.
//
// A thread holds a few points in registers, while the centres pass through shared memory. It keeps
// only which group of 16 centres is best, and looks into that group at the end.
#include "core/distance.cuh"
#include "kmeans/api.h"

namespace gpuknn {
namespace {

constexpr int kThreads = 128;
constexpr int kGroupSize = 16;
constexpr int kStageBytes = 16 << 10;

template <class Real, int Width>
constexpr int kPoints = Width * sizeof(Real) <= 16 ? 4 : 2;

template <class Real, int Width>
struct Point : Vector<Real, Width> {
  template <unsigned Types = kRealTypes<Real>>
  __device__ static Point of(const Matrix& matrix, int i) {
    const Row<Real> row(matrix, row_number(matrix, min(i, matrix.count - 1)));
    Real values[round_up(Width, 4)];
    row.template load_raw<Types>(values, 0);
    Point point;
#pragma unroll
    for (int f = 0; f < Width; ++f) point.at[f] = values[f];
    return point;
  }

  __device__ Real squared_gap(const Point& other) const {
    Real sum = 0;
#pragma unroll
    for (int f = 0; f < Width; ++f) sum = SquaredGap::add(sum, this->at[f], other.at[f]);
    return sum;
  }
};

template <class Real, int Width>
__global__ __launch_bounds__(kThreads) void nearest_direct_kernel(Nearest job, Real* distances) {
  using P = Point<Real, Width>;
  constexpr int kMine = kPoints<Real, Width>, kStage = kStageBytes / sizeof(P);
  __shared__ P stage[kStage];
  const int first_point = blockIdx.x * kThreads * kMine + threadIdx.x;
  P points[kMine];
  Real best[kMine];
  int best_group[kMine] = {};
#pragma unroll
  for (int p = 0; p < kMine; ++p) {
    points[p] = P::template of<kRowTypes<Real>>(job.points, first_point + p * kThreads);
    best[p] = kInfinity<Real>;
  }

  for (int first = 0; first < job.centres.count; first += kStage) {
    // The last group is filled up with copies of the last centre.
    const int count = min(kStage, round_up(job.centres.count - first, kGroupSize));
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += kThreads) stage[i] = P::of(job.centres, first + i);
    __syncthreads();
    for (int group = 0; group < count; group += kGroupSize) {
      Real lowest[kMine];
      for (Real& sum : lowest) sum = kInfinity<Real>;
#pragma unroll(Width <= 4 ? kGroupSize : 4)
      for (int i = 0; i < kGroupSize; ++i) {
        const P centre = stage[group + i];
#pragma unroll
        for (int p = 0; p < kMine; ++p) lowest[p] = fmin(lowest[p], points[p].squared_gap(centre));
      }
#pragma unroll
      for (int p = 0; p < kMine; ++p) {
        if (!(lowest[p] < best[p])) continue;
        // Two sums can have the same root, and then the earlier centre stays.
        const bool tied = job.metric == Metric::euclidean &&
                          lowest[p] > best[p] * (1 - 4 * std::numeric_limits<Real>::epsilon()) &&
                          sqrt(lowest[p]) == sqrt(best[p]);
        if (!tied) best_group[p] = first + group;
        best[p] = lowest[p];
      }
    }
  }

  bool unanswered = false;
#pragma unroll
  for (int p = 0; p < kMine; ++p) {
    if (first_point + p * kThreads >= job.points.count) break;
    const Real distance = distance_of(job.metric, best[p], false);
    const Real tied = best[p] * (1 + 4 * std::numeric_limits<Real>::epsilon());
    const auto centre_at = [&](int i) {
      return job.centres.count <= kStage ? stage[i] : P::of(job.centres, i);
    };
    // Each lane starts at another centre, since every group begins in the same bank.
    unsigned close = 0;
#pragma unroll 1
    for (int turn = 0; turn < kGroupSize; ++turn) {
      const int i = (threadIdx.x + turn) % kGroupSize;
      if (!(points[p].squared_gap(centre_at(best_group[p] + i)) > tied)) close |= 1u << i;
    }
    int64_t nearest = kUnanswered;
    for (; close != 0; close &= close - 1) {
      const int i = best_group[p] + __ffs(close) - 1;
      const P centre = centre_at(i);
      const Real sum = points[p].squared_gap(centre);
      if (distance_of(job.metric, sum, false) != distance) continue;
      bool differ = false;
      for (int f = 0; f < Width; ++f) differ |= points[p].at[f] != centre.at[f];
      if (!left_range(job.metric, sum, differ)) nearest = i;
      break;
    }
    const int number = row_number(job.points, first_point + p * kThreads);
    job.out[number] = nearest;
    if (distances) distances[number] = distance;
    unanswered |= nearest == kUnanswered;
  }
  if (__syncthreads_or(unanswered) && threadIdx.x == 0 && job.status) {
    job.status->has_unanswered = true;
  }
}

template <class Real, int Width = 2>
void start(Nearest job, void* distances, Stream stream) {
  if constexpr (Width * sizeof(Real) < 64) {
    if (job.points.width > Width) return start<Real, 2 * Width>(job, distances, stream);
  }
  const Grid grid{ceil_div(job.points.count, kThreads * kPoints<Real, Width>), kThreads};
  launch<nearest_direct_kernel<Real, Width>>(grid, stream, job, static_cast<Real*>(distances));
}

// A team of lanes for each point.
template <class Real, bool IsFloat32>
__global__ __launch_bounds__(kThreads) void known_distances_kernel(Nearest job, int lanes,
                                                                   Real* distances) {
  fix_type<IsFloat32>(job.points), fix_type<IsFloat32>(job.centres);
  const int64_t i = team_of(global_thread(), lanes);
  const int number = row_number(job.points, min(i, int64_t{job.points.count - 1}));
  const int64_t centre = max(job.out[number], int64_t{0});
  const Real distance =
      team_distance<Real>(job.metric, {job.points, number}, {job.centres, centre}, lanes);
  const bool writes = i < job.points.count && lane_in(lanes) == 0;
  if (writes) distances[number] = distance;
  const bool suspect = __any_sync(kAllLanes, writes && !(distance <= kMaxFinite<Real>));
  if (suspect && threadIdx.x % kWarp == 0 && job.status) job.status->has_unanswered = true;
}

}  // namespace

void nearest_direct(Nearest job, void* distances, Stream stream) {
  with_real(job.points.type, [&](auto real) { start<decltype(real)>(job, distances, stream); });
}

void nearest_distances(Nearest job, void* distances, Stream stream) {
  const int lanes = lanes_for(ceil_div(job.points.width, kRun));
  const Grid grid = grid_for(int64_t{job.points.count} * lanes, kThreads);
  with_float32_apart(job.points.type, [&](auto real, auto is_float32) {
    using Real = decltype(real);
    launch<known_distances_kernel<Real, is_float32.value>>(grid, stream, job, lanes,
                                                           static_cast<Real*>(distances));
  });
}

}  // namespace gpuknn
