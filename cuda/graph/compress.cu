// Writes the rows of compressed_rows.cuh, with a thread for each 32-bit word, and those of
// product_rows.cuh, with a team of lanes for each row.
#include "graph/api.h"
#include "graph/product_rows.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;
constexpr int kCodingLanes = 8;

__global__ __launch_bounds__(kThreads) void copy_kernel(CompressedRows copy, int words, Matrix rows,
                                                        const float* points) {
  const int64_t row = global_thread() / words;
  if (row >= rows.count) return;
  const int word = global_thread() - row * words, columns = copy.quantiser.space.columns;
  const bool far = has_no_direction(rows, row);
  const auto value = [&](int column, float max_value) {
    if (column >= columns) return 0.f;
    return far ? max_value
               : fminf(fmaxf(points[row * columns + column] * copy.quantiser.gain, -max_value),
                       max_value);
  };
  uint32_t bits = 0;
  if (copy.kind == Compression::fp16) {
    bits = chunk_of(__float2half_rn(value(2 * word, 65504)),
                    __float2half_rn(value(2 * word + 1, 65504)))
               .x;
  } else {
    for (int i = 0; i < 4; ++i)
      bits |= (static_cast<int>(rintf(value(4 * word + i, 127))) & 255u) << 8 * i;
  }
  reinterpret_cast<uint32_t*>(copy.data)[int64_t{row_number(rows, row)} * words + word] = bits;
}

__global__ __launch_bounds__(kThreads) void code_kernel(CompressedRows copy, int vectors,
                                                        Matrix rows, const float* points,
                                                        const int64_t* labels) {
  __shared__ Vector<float> codewords[kCodewords];
  __shared__ float half_squares[kCodewords];
  static_assert(kThreads == kCodewords);
  half_squares[threadIdx.x] = 0;
  for (int i = 0; i < 4; ++i) {
    const float value = static_cast<int8_t>(copy.codewords[threadIdx.x] >> 8 * i);
    codewords[threadIdx.x].at[i] = value, half_squares[threadIdx.x] += value * value / 2;
  }
  __syncthreads();

  const Quantiser& quantiser = copy.quantiser;
  const int64_t team = global_thread() / kCodingLanes, row = min(team, int64_t{rows.count - 1});
  const int lane = lane_in(kCodingLanes), columns = quantiser.space.columns;
  const float* const point = points + row * columns;
  const float* const centre = quantiser.centres + labels[row] * columns;
  float square = 0;
  for (int i = lane; i < columns; i += kCodingLanes)
    square = fmaf(point[i] - centre[i], point[i] - centre[i], square);
  const float gain = copy.coded_length * rsqrtf(fmaxf(team_sum(square, kCodingLanes), 0x1p-100f));

  char* const out = copy.data + int64_t{row_number(rows, row)} * copied_bytes(copy.kind, vectors);
  float along = 0, with_centre = 0, own = 0;  // the codewords' products
  for (int part = lane; part < 8 * vectors; part += kCodingLanes) {
    float residual[4] = {}, middle[4] = {};
    const int width = part < quantiser.parts ? quantiser.part_width : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i >= width) continue;
      middle[i] = centre[part * width + i];
      residual[i] = gain * (point[part * width + i] - middle[i]);
    }
    const auto times = [](const Vector<float> word, const float (&values)[4], float sum) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sum = fmaf(word.at[i], values[i], sum);
      return sum;
    };
    int code = 0;
    float best = -kInfinity<float>;
#pragma unroll 8
    for (int i = 0; i < kCodewords; ++i) {
      const float score = times(codewords[i], residual, -half_squares[i]);
      if (score > best) best = score, code = i;
    }
    if (team == row) out[part] = static_cast<char>(code);
    along = times(codewords[code], residual, along);
    with_centre = times(codewords[code], middle, with_centre);
    own += width ? 2 * half_squares[code] : 0;
  }
  along = team_sum(along, kCodingLanes), own = team_sum(own, kCodingLanes);
  with_centre = team_sum(with_centre, kCodingLanes);
  if (team != row || lane > 0) return;
  // The scale that leaves the least error.
  const uint32_t bits = (__float_as_uint(along / gain / fmaxf(own, 1)) + 0x8000) & 0xFFFF0000;
  const float scale = __uint_as_float(bits), offset = scale * fmaf(scale, own, 2 * with_centre);
  reinterpret_cast<CodedRow*>(out)[vectors] = {bits | static_cast<uint32_t>(labels[row]),
                                               has_no_direction(rows, row) ? 0x1p110f
                                               : quantiser.space.metric == Metric::inner_product
                                                   ? 0
                                                   : offset};
}

int vectors_of(const CompressedRows& copy) {
  return vectors_in(copy.kind, copy.quantiser.space.columns, copy.quantiser.parts);
}

}  // namespace

int compressed_row_bytes(CompressedRows copy) { return copied_bytes(copy.kind, vectors_of(copy)); }

void compress_rows(CompressedRows copy, Matrix rows, const float* points, const int64_t* labels,
                   Stream stream) {
  if (copy.kind == Compression::pq) {
    return launch<code_kernel>(grid_for(int64_t{rows.count} * kCodingLanes, kThreads), stream, copy,
                               vectors_of(copy), rows, points, labels);
  }
  const int words = compressed_row_bytes(copy) / 4;
  launch<copy_kernel>(grid_for(int64_t{rows.count} * words, kThreads), stream, copy, words, rows,
                      points);
}

}  // namespace gpuknn
