// The flat codec: a row's code is its residual in fp16. codes.cuh describes the interface.
#pragma once

#include "codes/layout.cuh"

namespace gpuknn {

struct FlatDecoder {
  __device__ static bool is_regular(const Coding&) { return true; }

  template <bool Regular>
  __device__ __forceinline__ static uint4 decode(const Coding&, const RowWords& row, int chunk,
                                                 int i, const char*) {
    const int at = chunk + i;
    return make_uint4(row[4 * at], row[4 * at + 1], row[4 * at + 2], row[4 * at + 3]);
  }
};

struct FlatCodec {
  static constexpr bool kBuildsTables = false;

  static Coding layout(const Quantiser& quantiser) {
    const int chunks = quantiser.space.columns / 8;
    return {chunks, 0, 1, 0, 128, 16 * chunks, 4 * chunks + 1, 0};
  }

  static void encode(const Quantiser& quantiser, Matrix rows, const float* points,
                     const int64_t* nearest, Codes out, Stream stream);

  // The table is the query itself.
  template <class Query>
  __device__ static float dot(const Quantiser& quantiser, const Coding&, const Query& query,
                              const RowWords& row, bool stored, float* table) {
    float sum = 0;
    for_each_table(quantiser, query, table, [&](int first, int count) {
#pragma unroll 16
      for (int i = 0; i < (stored ? count : 0); i += 2) {
        const uint32_t word = row[(first + i) / 2];
        const float2 values = reinterpret_cast<const float2*>(table)[i / 2];
        sum = fmaf(values.x, __half2float(__ushort_as_half(word & 0xffff)), sum);
        sum = fmaf(values.y, __half2float(__ushort_as_half(word >> 16)), sum);
      }
    });
    return sum;
  }
};

}  // namespace gpuknn
