// What turns each row into a unit vector, or into a distribution. A team of lanes takes a row, and
// works in double, relative to the row's largest magnitude so that nothing overflows. Its products
// are never fused with a sum, which the compiler might do for one stored type and not another.
#pragma once

#include "core/matrix.cuh"

namespace gpuknn {

__host__ __device__ inline int normalising_lanes(int width) {
  return lanes_for(ceil_div(width, 4));
}

// For row `index` of the view, if it has one. Whole warps call this.
template <class Real>
__device__ __forceinline__ void find_normaliser(const Matrix& matrix, int64_t index,
                                                Normalising kind, int lanes, Normaliser* out,
                                                Status* status) {
  const int number = row_number(matrix, index < matrix.count ? index : 0);
  const Row<Real> row(matrix, number);
  const auto sum_of = [&](auto term) {
    double sum = 0;
    for (int i = threadIdx.x % lanes; i < matrix.width; i += lanes) sum += term(row[i]);
    return team_sum(sum, lanes);
  };
  const auto inverse = [](double size) {
    return size >= std::numeric_limits<Real>::min() ? 1 / size : 0;
  };

  Real low = row[0], high = low;
  for (int i = threadIdx.x % lanes; i < matrix.width; i += lanes) {
    low = fmin(low, row[i]), high = fmax(high, row[i]);
  }
  low = team_min(low, lanes), high = team_max(high, lanes);
  double mean = 0;
  if (kind == Normalising::centred_unit) {  // exact for a constant row
    const double share = 1.0 / matrix.width;
    mean = low + sum_of([&](double value) { return fma(value, share, __dmul_rn(-low, share)); });
    if (low == high) mean = low;
  }
  const double shrink = inverse(fmax(high - mean, mean - low));
  const bool sums = kind == Normalising::unit_sum;
  const double sum = sum_of([&](double value) {
    const double part = __dmul_rn(value - mean, shrink);
    return sums ? part : __dmul_rn(part, part);
  });
  if (index >= matrix.count || threadIdx.x % lanes != 0) return;
  out[number] = {mean, shrink > 0 ? shrink / (sums ? sum : sqrt(sum)) : 0};
  if (sums && low < 0 && !status->has_negative) status->has_negative = true;
}

}  // namespace gpuknn
