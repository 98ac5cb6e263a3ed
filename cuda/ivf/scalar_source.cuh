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

// A row's score is bias + scale * the query's factor * their sum.
struct alignas(8) ScalarTerms {
  float bias, scale;
};

// Those of a tile's rows, which the thread that decodes a row leaves in shared memory. They are
// read after the tile's stages have been released, so there is room for a tile more than those.
__device__ inline ScalarTerms* terms_of(const ListItem& item, int tile) {
  constexpr int kMaxStages = 4;  // the plan must agree
  __shared__ __align__(16) ScalarTerms terms[kMaxStages + 1][kRowTile];
  return terms[item.turn_of(tile) % (kMaxStages + 1)];
}

// `words` are those of a row after its last step.
__device__ inline ScalarTerms read_terms(const uint32_t* words, int height, bool stored) {
  if (!stored) return {kInfinity<float>, 0};
  return {__uint_as_float(words[height]) / 2, __uint_as_float(words[0])};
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
__device__ __forceinline__ void fetch_rows(const ScalarListSource& source, const ListItem& item,
                                           int tile, int step, int steps, char* to) {
  const int height = item.rows_in(tile);
  const uint32_t* const words = source.words_of(item, tile) + threadIdx.x;
  source.prefetch(item, tile, (step + steps) * source.coding.bits, steps * source.coding.bits + 2);
  if (step == 0) {
    terms_of(item, tile)[threadIdx.x] =
        read_terms(words + (source.coding.words - 2) * height, height,
                   threadIdx.x < height && source.allows(tile, threadIdx.x));
  }
  if (threadIdx.x >= height) return;
  with_bits(source.coding.bits, [&](auto bits) {
    decode_steps<bits>(words + step * bits * height, height, steps,
                       reinterpret_cast<uint4*>(to) + threadIdx.x);
  });
}

// The operand trait of these lists: see Operands in core/tile.cuh.
template <>
class Operands<ScalarListSource> : IntegerSums {
 public:
  __device__ explicit Operands(const ScalarListSource& source) : source_(source) {}
  __device__ void begin(int query) { load_factors(source_.factors, query); }

  template <class Multiply>
  __device__ __forceinline__ void score(Scores& scores, const ListItem& item, int tile, bool busy,
                                        Multiply multiply) const {
    add_up(scores, multiply, [&](Sums& sums) {
      if (!busy) return;
      const auto* const pairs = reinterpret_cast<const Vector<ScalarTerms, 2>*>(
          terms_of(item, tile) + Scores::first_row());
#pragma unroll
      for (int i = 0; i < Scores::kEach; i += 2) {
        const Vector<ScalarTerms, 2> pair = pairs[Scores::row_offset(i) / 2];
#pragma unroll
        for (int j = 0; j < 2; ++j)
          finish_one<Scoring::scaled>(sums, i + j, pair.at[j].bias, pair.at[j].scale);
      }
    });
  }

 private:
  const ScalarListSource& source_;
};

}  // namespace gpuknn
