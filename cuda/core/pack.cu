// Rounds rows and queries to fp16 in the tile loop's layout, with the columns of bound.cuh.
//
// Teams of four lanes read and write whole cache lines; when rows are few, wider teams finish
// sooner.
#include "core/packing.cuh"

namespace gpuknn {
namespace {

constexpr int kLanes = 4;

constexpr double kMaxBias = 0x1p29;
constexpr double kMinGain = 0x1p-17;  // keeps gain * kLowUnit a normal fp16 number
// Tensor cores may align a subnormal as if it were this large.
constexpr double kMinNormal = 0x1p-14;

// The relative error of a tensor-core sum, with room for the rounding of the norms in this file.
__device__ double sum_error(int steps) { return (steps + 1) * kStep * 0x1p-22; }

__device__ __half half_above(double value) { return __float2half_ru(__double2float_ru(value)); }

// Stores v = factor * (row - centre); zeros if the factor is 0.
template <class Real>
__device__ Rounded store_rounded(const Packing& job, const Row<Real>& row, bool centred,
                                 Real factor, int tile) {
  double square = 0, error = 0;
  const auto store = [&](int chunk, const Real(&values)[kChunk], const Real(&middle)[kChunk]) {
    Vector<__half> halves;
    float squares = 0, errors = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float value = factor == 0 ? 0 : static_cast<float>((values[i] - middle[i]) * factor);
      halves.at[i] = __float2half_rn(fminf(fmaxf(value, -65504.f), 65504.f));
      const float lost = value - __half2float(halves.at[i]);
      squares = fmaf(value, value, squares);
      errors = fmaf(lost, lost, errors);
    }
    square += squares, error += errors;
    job.at<__half>(chunk, tile) = halves;
  };
  job.for_each_chunk(row, centred, store);
  Rounded v = Rounded::of_team(square, error, job.lanes);
  v.norm += kMinNormal;
  __syncwarp();  // the bound columns overwrite zeros that another lane stored
  return v;
}

__device__ void store_bound_columns(const Packing& job, int tile,
                                    const __half (&columns)[kBoundColumns]) {
  Vector<__half>& last = job.at<__half>(2 * job.steps - 1, tile);
#pragma unroll
  for (int i = 0; i < kBoundColumns; ++i) last.at[kChunk - kBoundColumns + i] = columns[i];
}

template <class Real>
__global__ __launch_bounds__(kPackingThreads) void pack_rows_kernel(Packing job, int tile) {
  follow_earlier_kernel();
  const bool valid = job.is_valid();
  const Row<Real> row(job.source, job.number());
  const Rounded y = store_rounded<Real>(job, row, true, valid ? *job.scale : 0, tile);
  if (!job.is_leader()) return;

  const __half zero = __float2half_rn(0), infinity = __float2half_rn(kInfinity<float>);
  const __half unit = __float2half_rn(kHighUnit);
  const double half_square = job.half_square(row, y.square);
  if (!valid) return store_bound_columns(job, tile, {zero, infinity, zero, zero, zero, zero});
  if (!(half_square <= kMaxBias)) {  // too far out for fp16: its bounds are infinite
    return store_bound_columns(job, tile, {unit, zero, zero, infinity, zero, zero});
  }
  const double bias = job.metric == Metric::inner_product ? 0 : half_square;
  const __half high = __float2half_rn(static_cast<float>(bias / kHighUnit));
  const double rest = bias - double{__half2float(high)} * kHighUnit;
  const __half low = __float2half_rn(static_cast<float>(rest / kLowUnit));
  const double bias_error =
      fabs(rest - double{__half2float(low)} * kLowUnit) + sum_error(job.steps) * (bias + 1);
  store_bound_columns(job, tile,
                      {unit, high, low, half_above(bias_error / kLowUnit), half_above(y.norm),
                       half_above(y.error)});
}

template <class Real, bool IsFloat32>
__global__ __launch_bounds__(kPackingThreads) void pack_queries_kernel(Packing job, float caution,
                                                                       QueryBound* bounds) {
  fix_type<IsFloat32>(job.source);
  const bool valid = job.is_valid();
  const Row<Real> query(job.source, job.number());
  const bool centred = job.metric != Metric::inner_product;
  const double scale = *job.scale;

  // Most queries fit in the rows' own scale. If one in the warp does not, it gets its own.
  const bool usable = valid && !query.has_no_direction();
  double factor = centred && usable ? scale : 0;
  Rounded z{};
  for (bool fitted = !centred;; fitted = true) {
    if (fitted) {
      const double own = fitting_factor(job.extent(query, centred), query.width());
      if (!centred) factor = usable ? own : 0;
      if (!(z.norm <= 0x1p15)) factor = own < scale && own >= scale * kMinGain ? own : 0;
    }
    z = store_rounded<Real>(job, query, centred, -factor, kQueryTile);
    if (fitted || __all_sync(kAllLanes, z.norm <= 0x1p15)) break;
  }
  const double gain = centred ? factor / scale : 1;
  const QueryBound bound = job.bound_of(query, factor, z.square);
  if (!job.is_leader() || !valid) return;

  if (bounds) bounds[job.index()] = bound;
  const double lift = bounds ? 0 : z.norm * z.norm / gain * (0.51 / kHighUnit);
  if (factor == 0 || lift > 0x1p15) return;

  const double error = z.error + (sum_error(job.steps) + (centred ? 0 : bound.relative)) * z.norm;
  const auto cautious = [&](double value) {
    const __half magnitude = half_above(value * fabsf(caution));
    return caution < 0 ? __hneg(magnitude) : magnitude;
  };
  store_bound_columns(job, kQueryTile,
                      {half_above(lift), half_above(gain * kHighUnit), half_above(gain * kLowUnit),
                       cautious(gain * kLowUnit), cautious(error), cautious(z.norm)});
}

}  // namespace

size_t packed_rows_bytes(int count, int width) {
  return ceil_div<size_t>(count, kRowTile) * screen_steps(width) * step_bytes(kRowTile);
}

void pack_rows(Matrix rows, Metric metric, Frame frame, void* packed, Stream stream, int row_tile) {
  const Packing job(rows, {rows, metric, frame}, packed, kLanes);
  const Grid grid = job.grid(round_up<int64_t>(rows.count, row_tile));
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
  const Packing job(queries, screen, packed, kLanes);
  const Grid grid = job.grid(padded);
  with_float32_apart(queries.type, [&](auto real, auto is_float32) {
    launch<pack_queries_kernel<decltype(real), is_float32.value>>(grid, stream, job, caution,
                                                                  bounds);
  });
}

}  // namespace gpuknn
