// Writes the rows of compressed_rows.cuh, with a thread for each 32-bit word.
#include "graph/api.h"
#include "graph/compressed_rows.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;

__global__ __launch_bounds__(kThreads) void copy_kernel(CompressedRows copy, Coding coding,
                                                        int words, Matrix rows, const float* points,
                                                        Codes codes) {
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
  } else if (copy.kind == Compression::int8) {
    for (int i = 0; i < 4; ++i)
      bits |= (static_cast<int>(rintf(value(4 * word + i, 127))) & 255u) << 8 * i;
  } else if (word < words - 1) {
    bits = code_word(coding, codes.codes + row * coding.code_bytes, word);
  } else {
    bits = far ? -1 : codes.labels[row];
  }
  reinterpret_cast<uint32_t*>(copy.data)[int64_t{row_number(rows, row)} * words + word] = bits;
}

}  // namespace

int compressed_row_bytes(CompressedRows copy) {
  if (copy.kind == Compression::pq) return 4 * coding_of(copy.quantiser).words;
  return 16 * vectors_in(copy.kind, copy.quantiser.space.columns);
}

void compress_rows(CompressedRows copy, Matrix rows, const float* points, Codes codes,
                   Stream stream) {
  const int words = compressed_row_bytes(copy) / 4;
  launch<copy_kernel>(grid_for(int64_t{rows.count} * words, kThreads), stream, copy,
                      coding_of(copy.quantiser), words, rows, points, codes);
}

}  // namespace gpuknn
