// The error bound of the 16-bit product. doc/exactness.md derives it.
//
// The last six columns of each packed vector make the product itself a bound on the cost
// gain * |y|^2 / 2 - z.y, where y is a row and z a query in the frame:
//
//   row     1      high part of |y|^2/2   low part   its error   |y|        rounding error of y
//   query   lift   gain                   gain       +- gain     +- error   +- |z|
//
// With the plus signs a score is at least the true cost; with the minus signs at most. The lift is
// 0 in a search. For the nearest centre it is above |z|^2 / (2 gain), which makes costs positive.
#pragma once

#include "core/distance.cuh"
#include "core/tile.cuh"

namespace gpuknn {

constexpr int kBoundColumns = 6;
constexpr int kErrorColumns = 3;
// The lift and the two parts of |y|^2 / 2 are stored divided by these, to fit fp16's range.
constexpr float kHighUnit = 0x1p14f, kLowUnit = 0x1p3f;

__host__ __device__ constexpr int screen_steps(int width,
                                               OperandType operand = OperandType::float16) {
  return operand == OperandType::float16 ? ceil_div(width + kBoundColumns, kStep)
         : operand == OperandType::bits  ? ceil_div(width, 8 * step_bytes(1))
                                         : ceil_div(width, step_bytes(1));
}

// Counts of bits often tie. A row's cost gets this fraction, which rises with its number, so that a
// threshold can fall among the rows at one distance.
__device__ inline float tie_breaker(Metric metric, int row) {
  if (metric != Metric::hamming && metric != Metric::bitwise_hamming) return 0;
  return (__float_as_int(row + 1.f) - __float_as_int(1)) * 0x1p-29f;  // about log2(row + 1) / 64
}

// How one query's distances relate to its costs.
struct QueryBound {
  double root_gain;  // 0 if the query cannot be screened
  double gain, offset;
  double slack;     // the error of the offset
  double relative;  // the error of a distance computed directly
  // Integer products leave these to the threshold.
  double shift = 0;  // what is added to every score
  double share = 0;  // the query's share of the error bound
  double error = 0;  // the whole bound, for a row like the query

  // What a distance adds to a cost, before the gain.
  __device__ static double part_of(Metric metric, double distance, double root_gain) {
    return metric == Metric::euclidean ? (distance * root_gain) * (distance * root_gain)
           : metric == Metric::jaccard ? distance / (2 - fmin(distance, 1.0))
                                       : distance * root_gain * root_gain;
  }

  // For unit rows that were normalised in float for the screen, and will be in double for
  // distances.
  __device__ void allow_for_wider_normalising() { slack += gain * root_gain * root_gain * 0x1p-19; }

  // No row that comes before this one, or is this one, has a higher lower bound.
  template <class Real>
  __device__ double highest_cost(Metric metric, Entry<Real> last) const {
    const double reach =
        double{fmax(last.value, -kMaxFinite<Real>)} + 2.0 * std::numeric_limits<Real>::denorm_min();
    const double part = part_of(metric, reach, root_gain);
    return gain * (part + fabs(part) * relative) + offset + slack + shift + share +
           tie_breaker(metric, last.row);
  }

  // The same for every row within a radius.
  __device__ double highest_cost(Metric metric, double radius, bool in_float64) const {
    return in_float64 ? highest_cost(metric, Entry<double>{radius, INT_MAX})
                      : highest_cost(metric, Entry<float>{static_cast<float>(radius), INT_MAX});
  }

  // The inverse, in fp16 and for distances that are not negative: no row whose lower bound is at
  // least this score has a lower part, or is nearer.
  __device__ double least_part(double score) const {
    return fmax(score - offset - 2 * slack, 0.0) / gain * (1 - 2 * relative);
  }

  __device__ double least_distance(Metric metric, double score) const {
    const double part = least_part(score);
    return (metric == Metric::euclidean ? sqrt(part) : part / root_gain) / root_gain;
  }

  // A threshold above highest_cost for any row whose score is at most this. The score is an upper
  // bound, or else an estimate that is off by no more than `caution` times the bound.
  __device__ double with_margin(double score, float caution) const {
    return score + 4 * (relative * fabs(score - shift - offset) + slack) + share + caution * error;
  }
};

// The last columns of a packed row or query, read back.
class BoundColumns {
 public:
  BoundColumns() = default;
  __device__ BoundColumns(const void* packed, int64_t index, int tile, int steps) {
    const int64_t place = packed_index(index, steps * kStep - 8, tile, steps);
    for (int i = 0; i < 3; ++i) pairs_[i] = static_cast<const uint32_t*>(packed)[4 * place + 1 + i];
  }

  // Of a query; 0 if it cannot be screened.
  __device__ float gain() const { return column(1) / kHighUnit; }
  __device__ float lift() const { return column(0) * kHighUnit; }
  // What adding the lift can change a score by. It enters in the last step only.
  __device__ float lift_error() const { return (lift() + 1) * 0x1p-17f; }
  // The magnitude of error column i.
  __device__ float error(int i) const { return fabsf(column(kBoundColumns - kErrorColumns + i)); }

 private:
  __device__ float column(int i) const {
    return __half2float(__ushort_as_half(static_cast<uint16_t>(pairs_[i / 2] >> i % 2 * 16)));
  }

  uint32_t pairs_[kBoundColumns / 2];
};

// Packs queries, with zero rows up to `padded`. `caution` multiplies their error columns: 1 gives
// upper bounds, -1 lower bounds, and less than 1 estimates. Without `bounds`, they are lifted.
// (pack.cu)
void pack_queries(Matrix queries, int padded, const Screen& screen, float caution, void* packed,
                  QueryBound* bounds, Stream stream);

// Makes a query that was packed with this caution give true lower bounds.
__device__ inline void turn_to_lower_bounds(void* packed, int query, int steps, float caution) {
  auto& last = static_cast<Vector<__half>*>(
      packed)[packed_index(query, steps * kStep - 8, kQueryTile, steps)];
  for (int i = 8 - kErrorColumns; i < 8; ++i) {
    last.at[i] = __float2half_rn(-__half2float(last.at[i]) / caution);  // exact
  }
}

}  // namespace gpuknn
