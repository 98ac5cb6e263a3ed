// Makes the operands and the terms of an IntegerProduct. doc/exactness.md derives the bound.
//
// A vector v of the frame is rounded to step * V, where V is int8 and the step is its own. Rows of
// 8-bit integers are taken as they are. Either way a product is off by at most
//
//   error(z) |y| + |z| error(y)  <=  share(y) + share(z),
//
// by the inequality of means. A row's share lowers its bias, and a query's raises its threshold.
#include "core/packing.cuh"
#include "core/screen.cuh"

namespace gpuknn {
namespace {

constexpr double kMaxNorm = 0x1p40;  // keeps every score far within a float's range

// The bound holds for any weights. It is tight for vectors whose error is this share of their norm.
constexpr double kRoundedWeight = 0.01, kExactWeight = 0x1p-14;
// What turning a sum into a score rounds, as a share of the terms' magnitudes.
constexpr double kScoringError = 0x1p-21;

// A vector's share of the bound. The weights are for its own rounding, and for the other side's.
__device__ double share_of_bound(const Rounded& v, double own, double other) {
  return (v.error * v.error / own + other * v.norm * v.norm) / 2;
}

struct Quantised : Rounded {
  float step;
  double centre_product;  // of step * V with the centre, in the rows' own scale
};

// Stores V for v = factor * (row - centre), or for factor * row.
template <bool WithCentreProduct, class Real>
__device__ Quantised store_int8(const Packing& job, const Row<Real>& row, bool centred, Real factor,
                                int tile) {
  constexpr float kShift = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const float extent = static_cast<float>(job.extent(row, centred) * factor);
  const bool is_usual = extent > 0x1p-60f && extent < kMaxNorm;
  const float step = is_usual ? extent / 127 : 0, inverse = is_usual ? 127 / extent : 0;
  double square = 0, error = 0, product = 0;
  const auto store = [&](int chunk, const Real(&values)[kChunk], const Real(&middle)[kChunk]) {
    Vector<int8_t, kChunk> codes;
    float squares = 0, errors = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const Real gap = WithCentreProduct && !centred ? values[i] : values[i] - middle[i];
      const float value = static_cast<float>(gap * factor);
      const float shifted = fmaf(value, inverse, kShift), code = shifted - kShift;
      const float lost = fmaf(code, -step, value);
      codes.at[i] = static_cast<int8_t>(__float_as_int(shifted));
      squares = fmaf(value, value, squares);
      errors = fmaf(lost, lost, errors);
      if constexpr (WithCentreProduct) product += double{code} * middle[i];
    }
    square += squares, error += errors;
    job.at<Vector<int8_t, kChunk>>(chunk / 2, tile).at[chunk % 2] = codes;
  };
  job.for_each_chunk(row, centred || WithCentreProduct, store);
  return {Rounded::of_team(square, error, job.lanes), step,
          WithCentreProduct ? step * team_sum(product, job.lanes) : 0};
}

__device__ void store_terms(const Packing& job, RowTerms* terms, float lower_bias, float bias,
                            float scale) {
  if (!job.is_leader()) return;
  RowTerms& tile = terms[job.index() / kRowTile];
  const int row = job.index() % kRowTile;
  RowTerms::at(tile.lower_biases, row) = job.is_valid() ? lower_bias : kInfinity<float>;
  RowTerms::at(tile.biases, row) = job.is_valid() ? bias : kInfinity<float>;
  RowTerms::at(tile.scales, row) = job.is_valid() ? scale : 0;
}

template <class Real>
__device__ void store_terms_of(const Packing& job, RowTerms* terms, const Row<Real>& row,
                               const Rounded& y, float scale, double weight) {
  const double half_square = job.half_square(row, y.square);
  if (!(y.norm <= kMaxNorm && half_square <= kMaxNorm * kMaxNorm))  // too far out to be ruled out
    return store_terms(job, terms, -kInfinity<float>, kInfinity<float>, 0);
  const double bias = job.metric == Metric::inner_product ? 0 : half_square;
  const double share = share_of_bound(y, weight, kRoundedWeight);
  store_terms(job, terms, __double2float_rd(bias - share - (bias + share) * 0x1p-18),
              static_cast<float>(bias), scale);
}

template <class Real>
__global__ __launch_bounds__(kPackingThreads) void round_rows_kernel(Packing job, RowTerms* terms) {
  follow_earlier_kernel();
  const Row<Real> row(job.source, job.number());
  Quantised y = store_int8<false, Real>(job, row, true, *job.scale, kRowTile);
  y.error += kScoringError * y.norm;
  store_terms_of(job, terms, row, y, y.step, kRoundedWeight);
}

// Copies a row's bytes, if there is a place for them, and returns how many bits are set in them.
__device__ int store_bytes(const Packing& job, int tile) {
  const char* const row = Row<float>(job.source, job.number()).bytes();
  int count = 0;
  for (int chunk = lane_in(job.lanes); chunk < 2 * job.steps; chunk += job.lanes) {
    const Vector<uint32_t> words = load_bytes(row, chunk * 16, row_bytes(job.source));
    for (const uint32_t word : words.at) count += __popc(word);
    if (job.packed) job.at<uint32_t>(chunk, tile) = words;
  }
  return team_sum(count, job.lanes);
}

__global__ __launch_bounds__(kPackingThreads) void copy_rows_kernel(Packing job) {
  follow_earlier_kernel();
  store_bytes(job, kRowTile);
}

// A row x of 8-bit integers is scale * x - centre in the frame. The second term is the query's.
__global__ __launch_bounds__(kPackingThreads) void byte_rows_kernel(Packing job, RowTerms* terms) {
  follow_earlier_kernel();
  if (job.packed) store_bytes(job, kRowTile);
  const Row<double> row(job.source, job.number());
  const double unit = *job.scale;
  double square = 0, raw = 0;
  job.for_each_chunk(row, true,
                     [&](int, const double (&values)[kChunk], const double (&middle)[kChunk]) {
#pragma unroll
                       for (int i = 0; i < kChunk; ++i) {
                         square = fma(values[i] - middle[i], values[i] - middle[i], square);
                         raw = fma(values[i], values[i], raw);
                       }
                     });
  Rounded y = Rounded::of_team(square * unit * unit, 0, job.lanes);
  y.error += kScoringError * sqrt(team_sum(raw, job.lanes)) * unit;
  const Normaliser* const normalisers = job.source.normalisers;
  const double scale = unit * (normalisers ? normalisers[job.number()].factor : 1);
  store_terms_of(job, terms, row, y, static_cast<float>(scale), kExactWeight);
}

__global__ __launch_bounds__(kPackingThreads) void bit_rows_kernel(Packing job, RowTerms* terms) {
  follow_earlier_kernel();
  const float bias = store_bytes(job, kRowTile) + tie_breaker(job.metric, job.number());
  store_terms(job, terms, bias, bias, 0);
}

// A block for each whole tile.
__global__ __launch_bounds__(kRowTile) void sort_tiles_kernel(const RowTerms* terms, int* ids) {
  __shared__ Entry<float> rows[kRowTile];
  ids += int64_t{blockIdx.x} * kRowTile;
  rows[threadIdx.x] = {RowTerms::at(terms[blockIdx.x].lower_biases, threadIdx.x), ids[threadIdx.x]};
  __syncthreads();
  block_sort(rows, kRowTile, kRowTile);
  ids[RowTerms::row_of(threadIdx.x / RowTerms::kEach, threadIdx.x % RowTerms::kEach)] =
      rows[threadIdx.x].row;
}

template <class Real>
__global__ __launch_bounds__(kPackingThreads) void round_queries_kernel(Packing job,
                                                                        bool are_rows_rounded,
                                                                        float* factors,
                                                                        QueryBound* bounds) {
  const Row<Real> query(job.source, job.number());
  const bool centred = job.metric != Metric::inner_product;
  const double unit = job.scale[0];
  double factor = centred ? unit : fitting_factor(job.extent(query, false), query.width());
  // Rows that are not rounded are integers, and so their queries are doubles.
  Quantised z = store_int8<sizeof(Real) == 8, Real>(job, query, centred, factor, kQueryTile);
  if (!centred &&
      z.step > 0) {  // Its length changes no ranking, and a row's makes the bound tight.
    const double gain = job.scale[1] / z.norm;
    const float step = static_cast<float>(z.step * gain);
    const double applied = double{step} / z.step;
    z = {{z.square * applied * applied, z.norm * applied, z.error * applied},
         step,
         z.centre_product * applied};
    factor *= applied;
  }
  const bool usable = !query.has_no_direction() && z.norm <= kMaxNorm &&
                      factor >= std::numeric_limits<double>::min() && factor <= kMaxFinite<double>;
  QueryBound bound = job.bound_of(query, usable ? factor : 0, z.square);
  if (!job.is_leader()) return;

  if (!centred) z.error += bound.relative * z.norm;
  bound.share = share_of_bound(z, kRoundedWeight, are_rows_rounded ? kRoundedWeight : kExactWeight);
  bound.error = z.error * z.norm * (are_rows_rounded ? 2 : 1);
  if (!are_rows_rounded) {
    bound.shift = -z.centre_product * unit;
    bound.slack += fabs(bound.shift) * 0x1p-30;
  }
  const bool has_scales = are_rows_rounded || job.metric == Metric::cosine;
  factors[job.index()] = usable ? static_cast<float>(-z.step * (has_scales ? 1 : unit)) : 0;
  if (job.is_valid()) bounds[job.index()] = bound;
}

__global__ __launch_bounds__(kPackingThreads) void bit_queries_kernel(Packing job, float* factors,
                                                                      QueryBound* bounds) {
  const int count = store_bytes(job, kQueryTile), width = job.source.width;
  if (!job.is_leader()) return;
  const bool is_ratio = job.metric == Metric::jaccard;
  factors[job.index()] = is_ratio ? count : -2;
  if (!job.is_valid()) return;
  bounds[job.index()] = is_ratio ? QueryBound{1, 1, 0, 0x1p-40, 0x1p-20}
                                 : QueryBound{1, job.metric == Metric::hamming ? width : 1.0,
                                              -1.0 * count, (width + 1) * 0x1p-22, 0x1p-50};
}

// A team reads its row twice, so few rows may be in flight, to stay in the cache.
int max_lanes(Matrix rows) { return row_bytes(rows) > 512 ? 16 : 4; }

void pack_integer_rows(const Screen& screen, const ScreenMemory& memory, Stream stream) {
  const Matrix& rows = screen.rows;
  RowTerms* const terms = memory.terms;
  const Packing job(rows, screen, memory.tiles, max_lanes(rows));
  const Grid grid = early(job.grid(round_up<int64_t>(rows.count, kRowTile)));
  if (screen.operand == OperandType::bits) return launch<bit_rows_kernel>(grid, stream, job, terms);
  if (screen.operand != OperandType::rounded)
    return launch<byte_rows_kernel>(grid, stream, job, terms);
  with_real(rows.type, [&](auto real) {
    launch<round_rows_kernel<decltype(real)>>(grid, stream, job, terms);
  });
}

}  // namespace

size_t screen_bytes(Screen screen) { return ScreenMemory(screen).bytes; }

void pack_screen(Screen screen, Stream stream) {
  const ScreenMemory memory(screen);
  if (screen.operand == OperandType::float16)
    return pack_rows(screen.rows, screen.metric, screen.frame, memory.tiles, stream);
  pack_integer_rows(screen, memory, stream);
}

void sort_tiles(Screen screen, Stream stream) {
  launch<sort_tiles_kernel>({screen.rows.count / kRowTile, kRowTile}, stream,
                            ScreenMemory(screen).terms,
                            const_cast<int*>(screen.rows.ids) + screen.rows.first);
}

void copy_into_tiles(const Screen& screen, void* tiles, Stream stream) {
  const Packing job(screen.rows, screen, tiles, 4);
  launch<copy_rows_kernel>(early(job.grid(round_up<int64_t>(screen.rows.count, kRowTile))), stream,
                           job);
}

void pack_integer_queries(const Screen& screen, Matrix queries, const PackedQueries& to,
                          Stream stream) {
  const Packing job(queries, screen, to.packed, max_lanes(queries));
  const Grid grid = job.grid(to.padded);
  if (screen.operand == OperandType::bits)
    return launch<bit_queries_kernel>(grid, stream, job, to.factors, to.bounds);
  with_real(queries.type, [&](auto real) {
    launch<round_queries_kernel<decltype(real)>>(
        grid, stream, job, screen.operand == OperandType::rounded, to.factors, to.bounds);
  });
}

}  // namespace gpuknn
