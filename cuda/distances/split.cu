// Packs both operands of split.cuh in one launch.
//
// A block takes a few rows, with neighbouring threads on neighbouring rows so that their stores
// join up. It reads them twice, for their norms and then to round them; wide rows get many threads
// each, so that the second reading finds them in the cache.
#include "core/matrix.cuh"
#include "distances/api.h"
#include "distances/split.cuh"

namespace gpuknn {
namespace {

constexpr int kMaxThreads = 512;
constexpr float kMaxNorm = 3480;  // times itself, and times the largest dither, under 2^24

struct Job {
  Operand sides[2];  // the queries, then the rows
  Matrix centre;
  Status* status;
  float gain;  // of a squared norm, in the distance
  int rows_per_block, steps;
};

// Rounding errors average out only if they are unrelated, which those of a constant or binary row
// are not. So a feature is multiplied by this on one side, and divided by it on the other.
// Two terms give it a triangular density, under which the remainders average to zero as well.
__device__ float dither(unsigned feature) {
  return __uint_as_float(0x3f800000 + (feature * 0xc13fa9a9u >> 13) +
                         (feature * 0x91e10da5u >> 13));
}

// The sum over the threads that share this thread's row.
__device__ double row_sum(double value, int rows_per_block) {
  __shared__ double parts[kMaxThreads];
  for (int step = rows_per_block; step < kWarp; step *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, step);
  }
  parts[threadIdx.x] = value;
  __syncthreads();
  double sum = 0;
  for (int i = threadIdx.x % rows_per_block; i < blockDim.x; i += max(rows_per_block, kWarp)) {
    sum += parts[i];
  }
  return sum;
}

template <class Real, bool Split>
__global__ __launch_bounds__(kMaxThreads, 2) void operands_kernel(const __grid_constant__ Job job) {
  follow_earlier_kernel();
  const int query_blocks = job.sides[0].padded / job.rows_per_block;
  const bool is_row = blockIdx.x >= query_blocks;
  const Operand& side = job.sides[is_row];
  const int position =
      (blockIdx.x - is_row * query_blocks) * job.rows_per_block + threadIdx.x % job.rows_per_block;
  const int index = is_row ? column_at(position) : position;
  const bool valid = index < side.source.count;
  const Row<Real> row(side.source, row_number(side.source, valid ? index : 0));
  const Element centre_type = sizeof(Real) == 8 ? job.centre.type : Element::float32;
  const Row<Real> centre(matrix_of(job.centre.data, 1, row.width(), centre_type), 0);
  const int lane = threadIdx.x / job.rows_per_block, length = round_up(row.width(), 8);
  const auto for_each_eight = [&](auto body) {
    for (int first = 8 * lane; first < length; first += 8 * (blockDim.x / job.rows_per_block)) {
      Real values[8], middle[8] = {};
      float centred[8];
      row.load_raw(values, first);
      if (job.centre.data) centre.load_raw(middle, first);
      row.normalise(values, first);
#pragma unroll
      for (int i = 0; i < 8; ++i) centred[i] = static_cast<float>(values[i] - middle[i]);
      body(first, centred);
    }
  };

  double square = 0;
  for_each_eight([&](int, const float (&values)[8]) {
#pragma unroll
    for (const double value : values) square = fma(value, value, square);
  });
  square = row_sum(square, job.rows_per_block);
  const bool in_range = square == 0 || (square > 0x1p-100 && square < 0x1p120);
  const bool usable = valid && in_range && !row.has_no_direction();
  // The exponent bits alone: the largest power of two that keeps the norm within its limit.
  const float max_scale = kMaxNorm * rsqrtf(static_cast<float>(square));
  const float scale =
      usable && square > 0 ? __uint_as_float(__float_as_uint(max_scale) & 0x7f800000) : 0;
  if (lane == 0) {
    const float refused = valid ? std::numeric_limits<float>::quiet_NaN() : 0;
    side.squares[index] = usable ? static_cast<float>(square) * job.gain : refused;
    side.units[index] = scale > 0 ? 1 / scale : 0;
  }

  if (__any_sync(kAllLanes, valid && !usable) && threadIdx.x % kWarp == 0 && lane == 0 &&
      job.status) {
    job.status->has_unanswered = true;
    __threadfence_system();  // the host reads it on a signal from the next kernel
  }

  const int tile = side.tile;
  auto* const packed =
      reinterpret_cast<Vector<__half>*>(side.packed) + packed_index(position, 0, tile, job.steps);
  const auto store = [&](int column, const Vector<__half>& eight) {
    packed[int64_t{column / 8} * tile] = eight;
  };
  for_each_eight([&](int first, const float (&values)[8]) {
    Vector<__half> whole, high, low;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float value = scale > 0 ? values[i] : 0, w = dither(first + i);
      const float factor = !Split ? scale : scale * (is_row ? w : __frcp_rn(w));
      whole.at[i] = __float2half_rn(value * factor);
      high.at[i] = __float2half_rn(rintf(value * factor));
      low.at[i] = __float2half_rn(fmaf(value, factor, -__half2float(high.at[i])));
    }
    if (!Split) return store(first, whole);
    if (is_row) {
      store(first, low), store(first + length, whole);
    } else {
      store(first, high), store(first + length, low);
    }
    store(first + 2 * length, high);
  });
  if (lane == 0 && length % kStep != 0) store((Split ? 3 : 1) * length, {});
}

}  // namespace

void pack_operands(Operand queries, Operand rows, Matrix centre, Metric metric, bool split,
                   Status* status, Stream stream, bool in_float64) {
  const int width = rows.source.width;
  int lanes = 2;  // they depend on the width alone, and so does the order of a norm's sum
  while (lanes < kMaxThreads / 2 && 16 * lanes < width) lanes *= 2;
  const int threads = std::max(256, 2 * lanes);
  const float gain = metric == Metric::inner_product ? 0 : metric == Metric::cosine ? 0.5f : 1;
  const Job job{
      {queries, rows}, centre, status, gain, threads / lanes, product_steps(width, split)};
  const Grid grid{(int64_t{queries.padded} + rows.padded) / job.rows_per_block, threads};
  with_real(in_float64 ? Element::float64 : Element::float32, [&](auto real) {
    split ? launch<operands_kernel<decltype(real), true>>(early(grid), stream, job)
          : launch<operands_kernel<decltype(real), false>>(early(grid), stream, job);
  });
}

}  // namespace gpuknn
