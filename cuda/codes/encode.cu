// The two ends of encoding: residuals, cut into parts for the nearest-centre kernels, and the codes
// and norms that follow from their answers. Neighbouring lanes take neighbouring rows.
#include "codes/api.h"
#include "codes/codes.cuh"
#include "codes/residual.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;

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
    float values[8], centre[8];
    load_residual(quantiser, points, row, list, chunk, values, centre);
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
    float values[8], centre[8];
    load_residual(quantiser, points, row, out.labels[row], chunk, values, centre);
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
