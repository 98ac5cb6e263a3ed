// What packing to fp16 (pack.cu) and to integers (pack_integers.cu) share. A team of lanes takes a
// row, and each lane a chunk of its features at a time.
#pragma once

#include "core/bound.cuh"

namespace gpuknn {

constexpr int kPackingThreads = 128;
constexpr int kChunk = 8;  // With longer ones, the L1 cache would set the pace.

struct Packing {
  Matrix source;
  Matrix centre;
  const double* scale;  // as in a Frame
  Metric metric;
  void* packed;
  int steps, chunks, lanes;

  Packing(Matrix source, const Screen& screen, void* packed, int max_lanes)
      : source(source),
        centre(matrix_of(screen.frame.centre, 1, source.width, real_type(screen.rows.type))),
        scale(screen.frame.scale),
        metric(screen.metric),
        packed(packed),
        steps(screen_steps(source.width, screen.operand)),
        chunks(steps * (screen.operand == OperandType::float16 ? 2 : 4)),
        lanes(lanes_for(std::min(2 * steps, source.count <= 8192 ? kWarp : max_lanes))) {}

  // For this many rows, with those that pad the last tile.
  Grid grid(int64_t padded) const { return {padded * lanes / kPackingThreads, kPackingThreads}; }

  __device__ int64_t index() const { return team_of(global_thread(), lanes); }
  __device__ bool is_valid() const { return index() < source.count; }
  __device__ bool is_leader() const { return lane_in(lanes) == 0; }
  __device__ int number() const { return row_number(source, is_valid() ? index() : 0); }

  // Where this row's 16 bytes number `i` go.
  template <class T>
  __device__ Vector<T>& at(int i, int tile) const {
    return static_cast<Vector<T>*>(packed)[packed_index(index(), 8 * i, tile, steps)];
  }

  // Calls body(chunk, values, middle) for this lane's chunks. `middle` has those of
  // the centre, or zeros.
  template <class Real, class Body>
  __device__ void for_each_chunk(const Row<Real>& row, bool with_centre, Body body) const {
    const Row<Real> middle_row(centre, 0);
#pragma unroll 2
    for (int chunk = lane_in(lanes); chunk < chunks; chunk += lanes) {
      Real values[kChunk], middle[kChunk] = {};
      row.load(values, chunk * kChunk);
      if (with_centre) middle_row.template load<kRealTypes<Real>>(middle, chunk * kChunk);
      body(chunk, values, middle);
    }
  }

  // The largest magnitude in a row, less the centre if asked.
  template <class Real>
  __device__ Real extent(const Row<Real>& row, bool centred) const {
    Real largest = 0;
    for_each_chunk(row, centred,
                   [&](int, const Real(&values)[kChunk], const Real(&middle)[kChunk]) {
#pragma unroll
                     for (int i = 0; i < kChunk; ++i)
                       largest = fmax(largest, fabs(values[i] - middle[i]));
                   });
    return team_max(largest, lanes);
  }

  // Half the squared norm of a row in the frame. A row with no direction is at distance 1, as if it
  // were a unit vector along an axis of its own.
  template <class Real>
  __device__ double half_square(const Row<Real>& row, double square) const {
    return (square + (row.has_no_direction() ? *scale * *scale : 0)) / 2;
  }

  // For a query that became a vector of this squared norm, by this factor; 0 if it is unusable.
  template <class Real>
  __device__ QueryBound bound_of(const Row<Real>& query, double factor, double square) const {
    const double unit = *scale, relative = direct_error<Real>(query.width());
    if (metric != Metric::inner_product) {
      const double gain = factor / unit, offset = -square / (2 * gain);
      QueryBound bound{factor == 0 ? 0 : unit, gain / 2, offset, -offset * 0x1p-19, relative};
      if (metric != Metric::cosine) return bound;
      bound.gain = gain;
      if (real_type(source.type) != centre.type) bound.allow_for_wider_normalising();
      return bound;
    }
    const Row<Real> middle(centre, 0);
    double dot = 0, magnitude = 0;
    for (int i = lane_in(lanes); i < query.width(); i += lanes) {
      const double term = (query[i] * factor) * (middle[i] * unit);
      dot += term, magnitude += fabs(term);
    }
    const double underflow = query.width() * factor * std::numeric_limits<Real>::denorm_min();
    return {sqrt(factor) * sqrt(unit), 1, team_sum(dot, lanes),
            2 * relative * team_sum(magnitude, lanes) + underflow * unit, relative};
  }
};

// A vector v, and v' that stands for it.
struct Rounded {
  double square;  // |v|^2, within 2^-20
  double norm;    // at least |v| and |v'|
  double error;   // at least |v - v'|

  // From a lane's sums of v^2 and of (v - v')^2.
  __device__ static Rounded of_team(double square, double error, int lanes) {
    square = team_sum(square, lanes);
    const double norm = sqrt(square) * (1 + 0x1p-19);
    // Centring rounded too, and so did the step from double to float.
    error = sqrt(team_sum(error, lanes)) * (1 + 0x1p-19) + norm * 0x1p-22 + 0x1p-50;
    return {square, norm + error, error};
  }
};

// The power of two that brings a vector with this largest magnitude to a norm of at most 2^14.
template <class Real>
__device__ double fitting_factor(Real largest, int width) {
  constexpr int kLimit = std::numeric_limits<Real>::max_exponent - 2;
  if (!(largest <= kMaxFinite<Real>)) return 0;
  const int exponent = largest > 0 ? 13 - ilogb(largest) - (ilogb(double(width)) + 2) / 2 : kLimit;
  return ldexp(1.0, max(-kLimit, min(exponent, kLimit)));
}

}  // namespace gpuknn
