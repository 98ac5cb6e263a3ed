// Lists of scalar codes as a source for the tile loops. Codes are decoded to int8, and so are
// multiplied at twice the rate of other lists. The factors and norms are applied to the sums.
#pragma once

#include "core/tile_integers.cuh"
#include "ivf/list_source.cuh"

namespace gpuknn {

struct ScalarListSource : ListSource {
  const float* factors;  // for each slot
  int stage_steps;
};

template <class Body>
__device__ __forceinline__ void with_instruction(const ScalarListSource&, Body body) {
  body(std::integral_constant<OperandType, OperandType::int8>{});
}

// Writes some steps of a row into a stage.
template <int Bits>
__device__ __forceinline__ void decode_steps(const uint32_t* words, int height, int steps,
                                             uint4* out) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step, words += Bits * height, out += 2 * kRowTile) {
    uint32_t integers[8];
    decode_step<Bits>(words, height, integers);
    out[0] = make_uint4(integers[0], integers[1], integers[2], integers[3]);
    out[kRowTile] = make_uint4(integers[4], integers[5], integers[6], integers[7]);
  }
}

// For the portable loop, each thread decodes a row from global memory.
template <int Rows>
__device__ void fetch_rows(const ScalarListSource& source, const ListItem& item, int tile, int step,
                           int steps, char* to) {
  static_assert(Rows == kConsumerWarps * kWarp);
  const int height = item.rows_in(tile);
  if (threadIdx.x >= height) return;
  with_bits(source.coding.bits, [&](auto bits) {
    decode_steps<bits>(source.words_of(item, tile) + step * bits * height + threadIdx.x, height,
                       steps, reinterpret_cast<uint4*>(to) + threadIdx.x);
  });
}

// The operand trait of these lists: see Operands in core/tile.cuh.
template <>
class Operands<ScalarListSource> : IntegerSums {
 public:
  __device__ explicit Operands(const ScalarListSource& source) : source_(source) {}
  __device__ void begin(int query) { load_factors(source_.factors, query); }

  template <class Multiply>
  __device__ __forceinline__ void score(Scores& scores, const ListItem& item, int tile,
                                        Multiply multiply) const {
    const bool busy = item.has_queries(warp_);
    const int height = item.rows_in(tile);
    const float* const factors = reinterpret_cast<const float*>(source_.words_of(item, tile)) +
                                 (source_.coding.words - 2) * height;
    RowTerms::Held biases, scales;  // They arrive during the products.
#pragma unroll
    for (int i = 0; i < RowTerms::kEach; i += 2) {
      using Pair = Vector<float, 2>;
      const int row = RowTerms::row_of(threadIdx.x % kWarp, i);
      Pair factor{}, norm{{kInfinity<float>, kInfinity<float>}};
      if (busy && row < height) {
        factor = *reinterpret_cast<const Pair*>(factors + row);
        norm = *reinterpret_cast<const Pair*>(factors + height + row);
      }
#pragma unroll
      for (int j = 0; j < 2; ++j) scales.at[i + j] = factor.at[j], biases.at[i + j] = norm.at[j];
    }
    add_up(scores, multiply, [&](Sums& sums) {
      if (!busy) return;
#pragma unroll
      for (float& bias : biases.at) bias /= 2;
      finish<Scoring::scaled>(sums, biases, scales);
    });
  }

 private:
  const ScalarListSource& source_;
  const int warp_ = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);  // known to be uniform
};

}  // namespace gpuknn
