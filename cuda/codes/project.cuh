// Turns a row or a query into a point of a Space, before any rotation. A team of lanes takes it.
#pragma once

#include "codes/api.h"
#include "core/matrix.cuh"

namespace gpuknn {

constexpr float kMaxCoordinate = 0x1p40f;

__host__ __device__ inline int projecting_lanes(int columns) {
  return lanes_for(ceil_div(columns, 4));
}

// For row `index` of the view, if it has one. Whole warps call this.
template <class Stored, class Real>
__device__ __forceinline__ void project_row(const Space& space, const Matrix& rows, int64_t index,
                                            int lanes, float max_coordinate, float* points,
                                            QueryScale* scales, Status* status) {
  const int lane = threadIdx.x % lanes;
  const int64_t number = row_number(rows, min(index, int64_t{rows.count - 1}));
  const Stored* const stored = static_cast<const Stored*>(rows.data) + number * rows.width;
  const auto row = [&](int feature) { return widen<Real>(stored[feature]); };
  const double factor = rows.normalisers ? rows.normalisers[number].factor : 1;

  // Under inner product a query is not centred, and its length changes no ranking.
  const bool centred = !scales || space.metric != Metric::inner_product;
  double scale = space.scale, shift = 0, step = 1, own = 0;
  if (!centred) {
    Real largest = std::numeric_limits<Real>::min();
    for (int i = lane; i < rows.width; i += lanes) {
      largest = fmax(largest, fabs(row(i))), shift -= row(i) * space.mean[i];
    }
    scale = ldexp(1.0, -ilogb(fmin(team_max(largest, lanes), kMaxFinite<Real>)));
    shift = team_sum(shift, lanes);
    double mean = 0, product = 0;
    for (int i = lane; i < rows.width; i += lanes) {
      const double a = row(i) * scale, b = space.mean[i] * space.scale;
      own += a * a, mean += b * b, product += a * b;
    }
    own = fmax(team_sum(own, lanes), 0x1p-1000), mean = team_sum(mean, lanes);
    step += 2 * fmin(fmax(sqrt(mean) - team_sum(product, lanes) / sqrt(own), 0.0), 0x1p40);
  }
  if (index >= rows.count) return;
  if (scales && lane == 0)
    scales[index] = {1 / scale, shift, static_cast<float>(step), sqrtf(static_cast<float>(own))};

  bool nan = false, infinity = false;
#pragma unroll 4
  for (int column = lane; column < space.columns; column += lanes) {
    const int feature = space.features ? space.features[column] : column < rows.width ? column : -1;
    float point = 0;
    if (feature >= 0) {
      const Real value = row(feature);
      nan |= value != value, infinity |= fabs(value) > kMaxFinite<Real>;
      point = static_cast<float>(fma(double{value}, factor, centred ? -space.mean[feature] : 0) *
                                 scale);
    }
    points[index * space.columns + column] = fminf(fmaxf(point, -max_coordinate), max_coordinate);
  }
  if (nan) status->has_nan = true;
  if (infinity) status->has_infinity = true;
}

}  // namespace gpuknn
