// The two ends of encoding: residuals, cut into parts for the nearest-centre kernels, and the codes
// and norms that follow from their answers. Neighbouring lanes take neighbouring rows.
#include "codes/api.h"
#include "codes/codes.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;

// Eight columns of a row's residual.
__device__ void load_residual(const Quantiser& quantiser, const float* points, int64_t row,
                              int list, int chunk, float (&values)[8]) {
  const int columns = quantiser.space.columns;
  float centre[8];
  Row<float>(matrix_of(points, 0, columns), row).load_raw(values, 8 * chunk);
  Row<float>(matrix_of(quantiser.centres, 0, columns), list).load_raw(centre, 8 * chunk);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = clamped((values[i] - centre[i]) * quantiser.gain);
}

// A block takes 32 rows, and each of its warps every eighth chunk.
template <int Width>
__global__ __launch_bounds__(kThreads) void parts_kernel(Quantiser quantiser, const float* points,
                                                         const int* labels, int count, float* out) {
  using Slice = Vector<float, Width>;
  const int row = blockIdx.x * kWarp + threadIdx.x % kWarp, slices = quantiser.part_width / Width;
  if (row >= count) return;
  const int list = labels[row];
  for (int chunk = threadIdx.x / kWarp; chunk < quantiser.space.columns / 8;
       chunk += kThreads / kWarp) {
    float values[8];
    load_residual(quantiser, points, row, list, chunk, values);
#pragma unroll
    for (int i = 0; i < 8 / Width; ++i) {
      const int slice = chunk * (8 / Width) + i, part = Width == 8 ? slice / slices : slice;
      if (part >= quantiser.parts) break;
      Slice mine;
#pragma unroll
      for (int j = 0; j < Width; ++j) mine.at[j] = values[i * Width + j];
      reinterpret_cast<Slice*>(
          out)[(int64_t{part} * count + row) * slices + slice - part * slices] = mine;
    }
  }
}

__device__ float stored_norm(const Quantiser& quantiser, const Matrix& rows, int row,
                             float square) {
  if (quantiser.space.metric == Metric::inner_product) return 0;
  if (!has_no_direction(rows, row)) return square;
  const double unit = quantiser.gain * quantiser.space.scale;
  return static_cast<float>(fmin(square + unit * unit, 0x1p100));
}

// A thread for each row.
__global__ __launch_bounds__(kThreads) void product_codes_kernel(Quantiser quantiser, Coding coding,
                                                                 Matrix rows,
                                                                 const int64_t* nearest,
                                                                 Codes out) {
  const int64_t row = global_thread();
  if (row >= out.count) return;
  const int bits = coding.bits, slice = min(quantiser.part_width, 8);
  const int flushed = coding.code_bytes % 4 == 0 ? 32 : 8;
  uint8_t* to = out.codes + row * coding.code_bytes;
  uint64_t waiting = 0;
  int n_waiting = 0;
  float square = 0;
#pragma unroll 4
  for (int part = 0; part < quantiser.parts; ++part) {
    const int code = static_cast<int>(__ldg(nearest + part * out.count + row)) & ((1 << bits) - 1);
    for (int i = 0; i < coding.part_chunks; ++i) {
      const __half* const codeword =
          static_cast<const __half*>(quantiser.books) +
          ((int64_t{part * coding.part_chunks + i} << bits) + code) * slice;
      for (int j = 0; j < slice; ++j)
        square = fmaf(__half2float(codeword[j]), __half2float(codeword[j]), square);
    }
    waiting |= static_cast<uint64_t>(code) << n_waiting, n_waiting += bits;
    if (n_waiting < flushed && part + 1 < quantiser.parts) continue;
    do {
      if (flushed == 8)
        *to = static_cast<uint8_t>(waiting);
      else
        *reinterpret_cast<uint32_t*>(to) = static_cast<uint32_t>(waiting);
      to += flushed / 8, waiting >>= flushed, n_waiting -= flushed;
    } while (n_waiting > 0 && part + 1 == quantiser.parts);
  }
  out.norms[row] = stored_norm(quantiser, rows, row, square);
}

// A team of lanes for each row.
__global__ __launch_bounds__(kThreads) void flat_codes_kernel(Quantiser quantiser, Matrix rows,
                                                              const float* points, int lanes,
                                                              Codes out) {
  const int64_t row = global_thread() / lanes;
  const int chunks = row < out.count ? quantiser.space.columns / 8 : 0;
  float square = 0;
  for (int chunk = threadIdx.x % lanes; chunk < chunks; chunk += lanes) {
    float values[8];
    load_residual(quantiser, points, row, out.labels[row], chunk, values);
    Vector<__half> halves;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      halves.at[i] = __float2half_rn(values[i]);
      square = fmaf(__half2float(halves.at[i]), __half2float(halves.at[i]), square);
    }
    if (!quantiser.in_place)
      reinterpret_cast<Vector<__half>*>(out.codes)[row * chunks + chunk] = halves;
  }
  square = team_sum(square, lanes);
  if (row >= out.count || threadIdx.x % lanes != 0) return;
  out.norms[row] = stored_norm(quantiser, rows, row, square);
  if (!quantiser.in_place) return;
  const double factor = rows.normalisers ? rows.normalisers[row_number(rows, row)].factor : 1;
  reinterpret_cast<Factor*>(out.codes)[row] =
      Factor::of(factor * quantiser.space.scale * quantiser.gain, square);
}

// The integer on the grid of these bits that is nearest to a value.
class ScalarGrid {
 public:
  __device__ explicit ScalarGrid(int bits)
      : spacing_(256 >> bits), offset_(0x80 >> bits), inverse_(1 / spacing_) {}

  __device__ float operator()(float value) const {
    const float steps = (fminf(fmaxf(value, offset_ - 128), 128 - spacing_ + offset_) - offset_);
    return fmaf(fmaf(steps, inverse_, 0x1.8p23f) - 0x1.8p23f, spacing_, offset_);
  }

 private:
  float spacing_, offset_, inverse_;
};

// A team of lanes for each row, and a step for each lane at a time. ScalarCodec.encode, in
// gpuknn/_engines/codes/scalar.py, says how the grid is chosen.
__global__ __launch_bounds__(kThreads) void scalar_codes_kernel(Quantiser quantiser, Coding coding,
                                                                Matrix rows, const float* points,
                                                                int lanes, Codes out) {
  constexpr int kTries = 8;
  const int64_t row = team_of(global_thread(), lanes);
  const int steps = row < out.count ? coding.steps() : 0, lane = lane_in(lanes);
  const int list = steps ? out.labels[row] : 0, bits = coding.bits;
  const auto for_each_value = [&](int step, auto body) {
#pragma unroll
    for (int chunk = 0; chunk < kScalarStep / 8; ++chunk) {
      float values[8];
      load_residual(quantiser, points, row, list, step * (kScalarStep / 8) + chunk, values);
#pragma unroll
      for (int i = 0; i < 8; ++i) body(8 * chunk + i, values[i]);
    }
  };
  float square = 0, largest = 0;
  for (int step = lane; step < steps; step += lanes) {
    for_each_value(step, [&](int, float value) {
      square = fmaf(value, value, square), largest = fmaxf(largest, fabsf(value));
    });
  }
  square = team_sum(square, lanes), largest = team_max(largest, lanes);
  const float usual = (1.3f + bits / 3.f) * sqrtf(square / quantiser.space.columns);
  const float reach = fmaxf(fminf(usual, largest), 0x1p-40f), spread = 0.16f * exp2f(-bits / 2.f);
  const auto scale_of = [&](int i) { return 128 / (reach * (1 + (i - 3.5f) * spread)); };

  // Errors are summed, and not products, which would all be the same to within float32's rounding.
  const ScalarGrid grid(bits);
  float scales[kTries], errors[kTries] = {}, along[kTries] = {};
#pragma unroll
  for (int i = 0; i < kTries; ++i) scales[i] = scale_of(i);
  for (int step = lane; step < steps; step += lanes) {
    for_each_value(step, [&](int, float value) {
#pragma unroll
      for (int i = 0; i < kTries; ++i) {
        const float error = fmaf(-value, scales[i], grid(value * scales[i]));
        errors[i] = fmaf(error, error, errors[i]), along[i] = fmaf(error, value, along[i]);
      }
    });
  }
  float scale = scales[0], factor = 0, lowest = kInfinity<float>;
#pragma unroll
  for (int i = 0; i < kTries; ++i) {
    const float shift = team_sum(along[i], lanes) / square, unit = 1 / (scales[i] + shift);
    const float across = (team_sum(errors[i], lanes) - shift * shift * square) * unit * unit;
    if (across < lowest && unit > 0) lowest = across, scale = scales[i], factor = unit;
  }

  uint32_t* const words = reinterpret_cast<uint32_t*>(out.codes + row * coding.code_bytes);
  for (int step = lane; step < steps; step += lanes) {
    uint32_t integers[8] = {};
    for_each_value(step, [&](int i, float value) {
      integers[i / 4] |= (__float_as_uint(grid(value * scale) + 0x1.8p23f) & 0xff) << i % 4 * 8;
    });
    with_bits(bits, [&](auto count) {
      uint32_t stored[count] = {};
      for_each_field<count>([&](int word, int to, int i, int from, uint32_t mask) {
        stored[word] |= (integers[i] >> from & mask) << to;
      });
#pragma unroll
      for (int i = 0; i < count; ++i) words[step * count + i] = stored[i];
    });
  }
  if (steps == 0 || lane != 0) return;
  words[coding.words - 2] = __float_as_uint(factor);
  out.norms[row] = stored_norm(quantiser, rows, row, square);
}

template <int Width = 1>
void start_parts(Quantiser quantiser, const float* points, const int* labels, int count, float* out,
                 Stream stream) {
  if constexpr (Width < 8) {
    if (quantiser.part_width > Width)
      return start_parts<2 * Width>(quantiser, points, labels, count, out, stream);
  }
  launch<parts_kernel<Width>>({ceil_div(count, kWarp), kThreads}, stream, quantiser, points, labels,
                              count, out);
}

}  // namespace

int code_bytes(Quantiser quantiser) { return coding_of(quantiser).code_bytes; }

void residual_parts(Quantiser quantiser, const float* points, const int* labels, int count,
                    float* parts, Stream stream) {
  start_parts(quantiser, points, labels, count, parts, stream);
}

void ProductCodec::encode(const Quantiser& quantiser, Matrix rows, const float*,
                          const int64_t* nearest, Codes out, Stream stream) {
  launch<product_codes_kernel>(grid_for(out.count, kThreads), stream, quantiser, layout(quantiser),
                               rows, nearest, out);
}

void FlatCodec::encode(const Quantiser& quantiser, Matrix rows, const float* points, const int64_t*,
                       Codes out, Stream stream) {
  const int lanes = lanes_for(layout(quantiser).chunks);
  launch<flat_codes_kernel>(grid_for(out.count * lanes, kThreads), stream, quantiser, rows, points,
                            lanes, out);
}

void ScalarCodec::encode(const Quantiser& quantiser, Matrix rows, const float* points,
                         const int64_t*, Codes out, Stream stream) {
  const Coding coding = layout(quantiser);
  const int lanes = lanes_for(coding.steps());
  launch<scalar_codes_kernel>(grid_for(out.count * lanes, kThreads), stream, quantiser, coding,
                              rows, points, lanes, out);
}

void InPlaceCodec::encode(const Quantiser& quantiser, Matrix rows, const float* points,
                          const int64_t* nearest, Codes out, Stream stream) {
  FlatCodec::encode(quantiser, rows, points, nearest, out, stream);
}

void write_codes(Quantiser quantiser, Matrix rows, const float* points, const int64_t* nearest,
                 Codes out, Stream stream) {
  with_codec(quantiser,
             [&](auto codec) { codec.encode(quantiser, rows, points, nearest, out, stream); });
}

}  // namespace gpuknn
