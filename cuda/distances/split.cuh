// The operands of a distance matrix on the tensor cores. doc/precision.md explains them.
//
// Each row is centred, and scaled by its own power of two to a norm under 2^12. One product takes
// that in fp16. A split product writes it as an integer `high` plus a remainder `low`, and lays
// three products end to end:
//
//   query   high   low    high
//   row     low    whole  high
//
// Tensor cores truncate as they add, which makes long sums drift. Here the large terms are integers
// whose sums stay under 2^24, so they add exactly at any width.
#pragma once

#include "core/elements.cuh"
#include "core/tile.cuh"

namespace gpuknn {

// A squared distance from the split product is off by up to about this share of the squared norms.
constexpr float kExpandedError = 5e-7f;

__host__ __device__ constexpr int product_steps(int width, bool split) {
  return ceil_div((split ? 3 : 1) * round_up(width, 8), kStep);
}

// Rows are packed in an order that gives each lane of an epilogue four neighbouring columns: score
// i, in groups of four, is of column i / 4 * 16 + lane % 4 * 4 + i % 4 of the tile.
__device__ inline int column_at(int position) {
  return position / 16 * 16 + position / 2 % 4 * 4 + position / 8 % 2 * 2 + position % 2;
}

struct Operand {
  Matrix source;
  int tile, padded;
  char* packed;
  float* squares;  // each row's part of the distance; NaN if the tensor cores cannot take the row
  float* units;    // what a packed 1 stands for
};

// Room for the rows, padded to a multiple.
inline Operand take_operand(Arena& arena, Matrix source, bool split, int tile, int multiple) {
  const int padded = round_up(source.count, multiple);
  const size_t row_bytes = size_t{2} * kStep * product_steps(source.width, split);
  return {source,
          tile,
          padded,
          arena.take<char>(padded * row_bytes),
          arena.take<float>(padded),
          arena.take<float>(padded)};
}

// The squares or units of a lane's four neighbouring columns.
__device__ inline Vector<float> load_four(const float* values) {
  const float4 loaded = __ldg(reinterpret_cast<const float4*>(values));
  return {{loaded.x, loaded.y, loaded.z, loaded.w}};
}

// `centre` has no data if the metric allows no centring. A row that the tensor cores cannot take
// raises has_unanswered. With `in_float64`, rows are rounded to float only once they are
// normalised and centred. (split.cu)
void pack_operands(Operand queries, Operand rows, Matrix centre, Metric metric, bool split,
                   Status* status, Stream stream, bool in_float64 = false);

}  // namespace gpuknn
