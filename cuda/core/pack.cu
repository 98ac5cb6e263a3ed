// Rounds rows and queries to fp16 in the tile loop's layout, with the columns of bound.cuh.
//
// A team of lanes takes a row, eight features a lane at a time. Teams of four read and write whole
// cache lines; when rows are few, wider teams finish sooner.
#include "core/bound.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 128;

constexpr double kMaxBias = 0x1p29;
constexpr double kMinGain = 0x1p-17;  // keeps gain * kLowUnit a normal fp16 number
// Tensor cores may align a subnormal as if it were this large.
constexpr double kMinNormal = 0x1p-14;

struct Packing {
  Matrix source;
  Matrix centre;
  const double* scale;
  Metric metric;
  Vector<__half>* packed;
  int steps, lanes;
};

// The relative error of a tensor-core sum, with room for the rounding of the norms in this file.
__device__ double sum_error(int steps) { return (steps + 1) * kStep * 0x1p-22; }

__device__ __half half_above(double value) { return __float2half_ru(__double2float_ru(value)); }

struct Rounded {
  double square;  // |v|^2, within 2^-20
  double norm;    // at least |v| and |fp16(v)|
  double error;   // at least |v - fp16(v)|
};

// Calls body(first, values) for this lane's groups of eight features, less the centre if asked.
template <class Real, class Body>
__device__ void for_each_eight(const Packing& job, const Row<Real>& row, bool centred, Body body) {
  const Row<Real> centre(job.centre, 0);
#pragma unroll 2
  for (int first = threadIdx.x % job.lanes * 8; first < job.steps * kStep; first += job.lanes * 8) {
    Real values[8], middle[8] = {};
    row.load(values, first);
    if (centred) centre.load(middle, first);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] -= middle[i];
    body(first, values);
  }
}

// Stores v = factor * (row - centre) as vector `index`; zeros if the factor is 0.
template <class Real>
__device__ Rounded store_rounded(const Packing& job, const Row<Real>& row, bool centred,
                                 Real factor, int64_t index, int tile) {
  double square = 0, error = 0;
  for_each_eight(job, row, centred, [&](int first, const Real(&values)[8]) {
    Vector<__half> halves;
    float squares = 0, errors = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = factor == 0 ? 0 : static_cast<float>(values[i] * factor);
      halves.at[i] = __float2half_rn(fminf(fmaxf(value, -65504.f), 65504.f));
      const float lost = value - __half2float(halves.at[i]);
      squares = fmaf(value, value, squares);
      errors = fmaf(lost, lost, errors);
    }
    square += squares, error += errors;
    job.packed[packed_index(index, first, tile, job.steps)] = halves;
  });
  square = team_sum(square, job.lanes);
  const double norm = sqrt(square) * (1 + 0x1p-19);
  // Centring rounded too, and so did the step from double to float.
  error = sqrt(team_sum(error, job.lanes)) * (1 + 0x1p-19) + norm * 0x1p-22 + 0x1p-50;
  __syncwarp();  // the bound columns overwrite zeros that another lane stored
  return {square, norm + error + kMinNormal, error};
}

__device__ void store_bound_columns(const Packing& job, int64_t index, int tile,
                                    const __half (&columns)[kBoundColumns]) {
  auto& last = job.packed[packed_index(index, job.steps * kStep - 8, tile, job.steps)];
#pragma unroll
  for (int i = 0; i < kBoundColumns; ++i) last.at[8 - kBoundColumns + i] = columns[i];
}

template <class Real>
__global__ __launch_bounds__(kThreads) void pack_rows_kernel(Packing job, int tile) {
  follow_earlier_kernel();
  const int64_t index = global_thread() / job.lanes;
  const bool valid = index < job.source.count;
  const Row<Real> row(job.source, row_number(job.source, valid ? index : 0));
  const double scale = *job.scale;
  const Rounded y = store_rounded<Real>(job, row, true, valid ? scale : 0, index, tile);
  if (threadIdx.x % job.lanes != 0) return;

  const __half zero = __float2half_rn(0), infinity = __float2half_rn(kInfinity<float>);
  const __half unit = __float2half_rn(kHighUnit);
  // A row with no direction is at distance 1, as if it were a unit vector along an axis of its own.
  const double half_square = (y.square + (row.has_no_direction() ? scale * scale : 0)) / 2;
  if (!valid)
    return store_bound_columns(job, index, tile, {zero, infinity, zero, zero, zero, zero});
  if (!(half_square <= kMaxBias)) {  // too far out for fp16: its bounds are infinite
    return store_bound_columns(job, index, tile, {unit, zero, zero, infinity, zero, zero});
  }
  const double bias = job.metric == Metric::inner_product ? 0 : half_square;
  const __half high = __float2half_rn(static_cast<float>(bias / kHighUnit));
  const double rest = bias - double{__half2float(high)} * kHighUnit;
  const __half low = __float2half_rn(static_cast<float>(rest / kLowUnit));
  const double bias_error =
      fabs(rest - double{__half2float(low)} * kLowUnit) + sum_error(job.steps) * (bias + 1);
  store_bound_columns(job, index, tile,
                      {unit, high, low, half_above(bias_error / kLowUnit), half_above(y.norm),
                       half_above(y.error)});
}

// The power of two that brings a vector with this largest magnitude to a norm of at most 2^14.
template <class Real>
__device__ double fitting_factor(Real largest, int width) {
  constexpr int kLimit = std::numeric_limits<Real>::max_exponent - 2;
  if (!(largest <= kMaxFinite<Real>)) return 0;
  const int exponent = largest > 0 ? 13 - ilogb(largest) - (ilogb(double(width)) + 2) / 2 : kLimit;
  return ldexp(1.0, max(-kLimit, min(exponent, kLimit)));
}

template <class Real>
__global__ __launch_bounds__(kThreads) void pack_queries_kernel(Packing job, float caution,
                                                                QueryBound* bounds) {
  const int index = global_thread() / job.lanes;
  const bool valid = index < job.source.count;
  const Row<Real> query(job.source, row_number(job.source, valid ? index : 0));
  const bool centred = job.metric != Metric::inner_product;
  const double scale = *job.scale;

  // Most queries fit in the rows' own scale. If one in the warp does not, it gets its own.
  const bool usable = valid && !query.has_no_direction();
  double factor = centred && usable ? scale : 0;
  Rounded z{};
  for (bool fitted = !centred;; fitted = true) {
    if (fitted) {
      Real largest = 0;
      for_each_eight(job, query, centred, [&](int, const Real(&values)[8]) {
#pragma unroll
        for (int i = 0; i < 8; ++i) largest = fmax(largest, fabs(values[i]));
      });
      const double own = fitting_factor(team_max(largest, job.lanes), query.width());
      if (!centred) factor = usable ? own : 0;
      if (!(z.norm <= 0x1p15)) factor = own < scale && own >= scale * kMinGain ? own : 0;
    }
    z = store_rounded<Real>(job, query, centred, -factor, index, kQueryTile);
    if (fitted || __all_sync(kAllLanes, z.norm <= 0x1p15)) break;
  }
  const double gain = centred ? factor / scale : 1;

  const double relative = direct_error<Real>(query.width());
  QueryBound bound{factor == 0 ? 0 : scale, gain / 2, -z.square / (2 * gain), 0, relative};
  bound.slack = -bound.offset * 0x1p-19;
  if (job.metric == Metric::cosine) {
    bound.gain = gain;
    // The rows were normalised in float for this copy, and will be in double for the distances.
    if (real_type(job.source.type) != job.centre.type)
      bound.slack += gain * scale * scale * 0x1p-19;
  } else if (job.metric == Metric::inner_product) {
    const Row<Real> centre(job.centre, 0);
    double dot = 0, magnitude = 0;
    for (int i = threadIdx.x % job.lanes; i < query.width(); i += job.lanes) {
      const double term = (query[i] * factor) * (centre[i] * scale);
      dot += term, magnitude += fabs(term);
    }
    const double underflow = query.width() * factor * std::numeric_limits<Real>::denorm_min();
    bound.root_gain = sqrt(factor) * sqrt(scale);
    bound.gain = 1;
    bound.offset = team_sum(dot, job.lanes);
    bound.slack = 2 * relative * team_sum(magnitude, job.lanes) + underflow * scale;
  }
  if (threadIdx.x % job.lanes != 0 || !valid) return;

  if (bounds) bounds[index] = bound;
  const double lift = bounds ? 0 : z.norm * z.norm / gain * (0.51 / kHighUnit);
  if (factor == 0 || lift > 0x1p15) return;

  const double error = z.error + (sum_error(job.steps) + (centred ? 0 : relative)) * z.norm;
  const auto cautious = [&](double value) {
    const __half magnitude = half_above(value * fabsf(caution));
    return caution < 0 ? __hneg(magnitude) : magnitude;
  };
  store_bound_columns(job, index, kQueryTile,
                      {half_above(lift), half_above(gain * kHighUnit), half_above(gain * kLowUnit),
                       cautious(gain * kLowUnit), cautious(error), cautious(z.norm)});
}

Packing describe(Matrix source, const Screen& screen, void* packed) {
  const int steps = screen_steps(source.width);
  const int lanes = lanes_for(std::min(2 * steps, source.count <= 8192 ? kWarp : 4));
  const Matrix centre =
      matrix_of(screen.frame.centre, 1, source.width, real_type(screen.rows.type));
  return {source, centre, screen.frame.scale, screen.metric, static_cast<Vector<__half>*>(packed),
          steps,  lanes};
}

}  // namespace

size_t packed_rows_bytes(int count, int width) {
  return ceil_div<size_t>(count, kRowTile) * screen_steps(width) * step_bytes(kRowTile);
}

void pack_rows(Matrix rows, Metric metric, Frame frame, void* packed, Stream stream, int row_tile) {
  const Packing job = describe(rows, {rows, metric, frame, packed}, packed);
  const Grid grid{round_up<int64_t>(rows.count, row_tile) * job.lanes / kThreads, kThreads};
  with_real(rows.type, [&](auto real) {
    launch<pack_rows_kernel<decltype(real)>>(early(grid), stream, job, row_tile);
  });
}

void pack_points(Matrix points, Metric metric, Frame frame, void* packed, Stream stream) {
  static_assert(kRowTile == 2 * kQueryTile, "padding to a row tile must suit a cluster too");
  pack_queries(points, round_up(points.count, kRowTile), {points, metric, frame}, -1, packed,
               nullptr, stream);
}

void pack_queries(Matrix queries, int padded, const Screen& screen, float caution, void* packed,
                  QueryBound* bounds, Stream stream) {
  const Packing job = describe(queries, screen, packed);
  const Grid grid{int64_t{padded} * job.lanes / kThreads, kThreads};
  with_real(queries.type, [&](auto real) {
    launch<pack_queries_kernel<decltype(real)>>(grid, stream, job, caution, bounds);
  });
}

}  // namespace gpuknn
