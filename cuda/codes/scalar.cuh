// Scalar codes (RaBitQ): each column of a mixed residual is rounded to 1 to 8 bits. codes.cuh
// describes the interface.
//
// A code is the highest bits of an int8, and the bit below them is set, which centres the grid. The
// residual is these integers times the row's factor, which is the last word of its codes.
//
// 32 columns are one step of the tile loop, and take `bits` words. Their codes are cut into fields
// of 4, 2 and 1 bits, widest and highest first. A field of w bits takes w words, whose bytes each
// hold it for 8 / w words of integers, so a shift and a mask decode four columns.
#pragma once

#include "codes/layout.cuh"

namespace gpuknn {

constexpr int kScalarStep = 32;

// Calls body(stored word, its shift, word of integers, its shift, mask) for each field of a step.
template <int Bits, int Done = 0, class Body>
__device__ __forceinline__ void for_each_field(Body body) {
  if constexpr (Done < Bits) {
    constexpr int kWidth = Bits - Done >= 4 ? 4 : Bits - Done >= 2 ? 2 : 1, kEach = 8 / kWidth;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      body(Done + i / kEach, i % kEach * kWidth, i, 8 - Done - kWidth,
           0x01010101u * ((1u << kWidth) - 1));
    }
    for_each_field<Bits, Done + kWidth>(body);
  }
}

// A step's integers, from its words, which are `stride` apart.
template <int Bits>
__device__ __forceinline__ void decode_step(const uint32_t* words, int stride, uint32_t (&out)[8]) {
  uint32_t stored[Bits];
#pragma unroll
  for (int i = 0; i < Bits; ++i) stored[i] = words[i * stride];
#pragma unroll
  for (uint32_t& word : out) word = 0x01010101u * (0x80 >> Bits);
  for_each_field<Bits>([&](int word, int from, int i, int to, uint32_t mask) {
    out[i] |= (from > to ? stored[word] >> (from - to) : stored[word] << (to - from)) & mask << to;
  });
}

// Calls body(bits), where the bits are a constant.
template <int Bits = 8, class Body>
__device__ __forceinline__ void with_bits(int bits, Body body) {
  if constexpr (Bits > 1) {
    if (bits < Bits) return with_bits<Bits - 1>(bits, body);
  }
  body(std::integral_constant<int, Bits>{});
}

struct ScalarCodec {
  static constexpr bool kBuildsTables = false;

  static Coding layout(const Quantiser& quantiser) {
    const int steps = quantiser.space.columns / kScalarStep, bits = quantiser.bits;
    const int words = steps * bits + 1;
    return {2 * steps, 0, 1, bits, 16 * bits, 4 * words, words + 1, 0, true};
  }

  static void encode(const Quantiser& quantiser, Matrix rows, const float* points,
                     const int64_t* nearest, Codes out, Stream stream);

  __device__ static float factor(const Coding& coding, const RowWords& row) {
    return __uint_as_float(row[coding.words - 2]);
  }

  // So many standard deviations of the error in a row's product with a query, which seems to be
  // `reach` from the row's line. A code's error is at right angles to that line, and about a third
  // of the grid's spacing in each column. The reach has that error too, and the query is rounded.
  __device__ static float error_bound(const Coding& coding, const RowWords& row, float reach,
                                      float deviations) {
    const float unit = factor(coding, row), error = deviations * unit * (256 >> coding.bits) / 3;
    return error * (reach + 2 * error + unit * sqrtf(16.f * coding.chunks));
  }

  // The table is the query itself.
  template <class Query>
  __device__ static float dot(const Quantiser& quantiser, const Coding& coding, const Query& query,
                              const RowWords& row, bool stored, float* table) {
    const float unit = stored ? factor(coding, row) : 0;
    float sums[2] = {};
    for_each_table(quantiser, query, table, [&](int first, int count) {
      if (!stored) return;
      with_bits(coding.bits, [&](auto bits) {
        const uint32_t* words = row.column + first / kScalarStep * bits * row.height;
#pragma unroll 2
        for (int at = 0; at < count; at += kScalarStep, words += bits * row.height) {
          uint32_t integers[8];
          decode_step<bits>(words, row.height, integers);
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            const auto values = reinterpret_cast<const Vector<float>*>(table + at)[i];
#pragma unroll
            for (int j = 0; j < 4; ++j)
              sums[j % 2] = fmaf(values.at[j], byte_as_float(integers[i], j), sums[j % 2]);
          }
        }
      });
    });
    return unit * (sums[0] + sums[1]);
  }

 private:
  // As the end of a mantissa, since conversions run at an eighth of the rate.
  __device__ static float byte_as_float(uint32_t word, int byte) {
    return __uint_as_float((word >> 8 * byte & 0xff) ^ 0x4b000080) - (0x1p23f + 128);
  }
};

}  // namespace gpuknn
