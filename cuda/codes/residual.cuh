// What every codec's encoding reads and writes.
#pragma once

#include "codes/layout.cuh"
#include "core/matrix.cuh"

namespace gpuknn {

// Eight columns of a row's residual, and of its list's centre.
__device__ inline void load_residual(const Quantiser& quantiser, const float* points, int64_t row,
                                     int list, int chunk, float (&values)[8], float (&centre)[8]) {
  const int columns = quantiser.space.columns;
  Row<float>(matrix_of(points, 0, columns), row).load_raw(values, 8 * chunk);
  Row<float>(matrix_of(quantiser.centres, 0, columns), list).load_raw(centre, 8 * chunk);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = clamped((values[i] - centre[i]) * quantiser.gain);
}

__device__ inline float stored_norm(const Quantiser& quantiser, const Matrix& rows, int row,
                                    float square) {
  if (quantiser.space.metric == Metric::inner_product) return 0;
  if (!has_no_direction(rows, row)) return square;
  const double unit = quantiser.gain * quantiser.space.scale;
  return static_cast<float>(fmin(square + unit * unit, 0x1p100));
}

}  // namespace gpuknn
