// Turns rows and queries into the points of a Space.
#include "codes/project.cuh"
#include "distances/api.h"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;

template <class Stored, class Real>
__global__ __launch_bounds__(kThreads) void project_kernel(Space space, Matrix rows, int lanes,
                                                           float max_coordinate, float* points,
                                                           QueryScale* scales, Status* status) {
  follow_earlier_kernel();
  project_row<Stored, Real>(space, rows, global_thread() / lanes, lanes, max_coordinate, points,
                            scales, status);
}

// Mixes points in place, as gpuknn/_engines/codes/mixing.py says. A warp takes a point, and a lane
// every 32nd column, which it keeps in shared memory if there is any.
__global__ __launch_bounds__(kThreads) void mix_kernel(Space space, int count, bool in_shared,
                                                       float* points) {
  follow_earlier_kernel();
  const int64_t row = global_thread() / kWarp;
  if (row >= count) return;
  const int lane = threadIdx.x % kWarp, groups = space.columns / kWarp;
  float* const point = points + row * space.columns + lane;
  float* const values = in_shared ? reinterpret_cast<float*>(dynamic_shared()) +
                                        threadIdx.x / kWarp * space.columns + lane
                                  : point;
  for (int round = 0; round < kMixingRounds; ++round) {
    const float* const from = round == 0 ? point : values;
    const float* const signs = space.signs + round * space.columns + lane;
#pragma unroll 4
    for (int at = 0; at < space.columns; at += kWarp) {
      float value = from[at] * signs[at];
#pragma unroll
      for (int step = 1; step < kWarp; step *= 2)
        value = fmaf(value, lane & step ? -1 : 1, __shfl_xor_sync(kAllLanes, value, step));
      values[at] = value * 0.17677669529663688f;  // 1 / sqrt(32)
    }
    const auto group = [&, start = round * groups / kMixingRounds](int i) -> float& {
      return values[(i + start - (i + start < groups ? 0 : groups)) * kWarp];
    };
    for (int step = 1; step < groups; step *= 2) {
      for (int high = step; high < groups; high = (high + 1) | step) {
        const float a = group(high - step), b = group(high);
        group(high - step) = (a + b) * 0.70710678118654752f;
        group(high) = (a - b) * 0.70710678118654752f;
      }
    }
  }
  for (int at = 0; in_shared && at < space.columns; at += kWarp) point[at] = values[at];
}

void mix(const Space& space, int count, float* points, Stream stream) {
  constexpr int kSharedBytes = 48 << 10;
  const size_t row_bytes = sizeof(float) * space.columns;
  const int fitting = static_cast<int>(std::min<size_t>(kSharedBytes / row_bytes, 4));
  const int warps = std::max(fitting, 1);
  launch<mix_kernel>(early({ceil_div(count, warps), warps * kWarp, fitting * row_bytes}), stream,
                     space, count, fitting > 0, points);
}

}  // namespace

void project(Space space, Matrix rows, float* points, float* scratch, QueryScale* scales,
             Status* status, Stream stream) {
  Space first = space;
  float max_coordinate = kMaxCoordinate;
  if (space.rotation) first.columns = space.width, first.features = nullptr;
  // Either can gather a row's whole length in one column.
  if (space.rotation || space.signs) max_coordinate /= 2 * sqrtf(space.width);
  const int lanes = projecting_lanes(first.columns);
  const Grid grid = grid_for(int64_t{rows.count} * lanes, kThreads);
  with_stored(rows.type, [&](auto stored, auto real) {
    launch<project_kernel<decltype(stored), decltype(real)>>(
        early(grid), stream, first, rows, lanes, max_coordinate, space.rotation ? scratch : points,
        scales, status);
  });
  if (space.signs) mix(space, rows.count, points, stream);
  if (!space.rotation) return;
  direct_distances(matrix_of(scratch, rows.count, space.width),
                   matrix_of(space.rotation, space.columns, space.width), {Metric::inner_product},
                   {points, space.columns}, stream);
}

}  // namespace gpuknn
