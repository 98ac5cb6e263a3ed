// Product quantisation: a code for each part of a row's residual names one of that part's
// codewords. codes.cuh describes the interface.
//
// A chunk holds 8, 4, 2 or 1 parts, or a slice of a wider one. Codebooks are stored as
// [chunk][part in the chunk][codeword][column], in fp16.
#pragma once

#include "codes/layout.cuh"

namespace gpuknn {

// For chunks of Parts parts.
template <int Parts>
struct ProductDecoder {
  static constexpr int kParts = Parts;

  // Every code is a byte of its own.
  __device__ static bool is_regular(const Coding& coding) {
    return coding.bits == 8 && coding.part_chunks == 1;
  }

  template <bool Regular>
  __device__ __forceinline__ static uint4 decode(const Coding& coding, const RowWords& row,
                                                 int chunk, int i, const char* books) {
    const int at = chunk + i;
    constexpr int kTogether = Parts < 4 ? Parts : 4;
    const int bits = Regular ? 8 : coding.bits;
    const int bit = Parts == 1 && !Regular ? coding.first_bit(at) : at * Parts * bits;
    uint32_t fields[Parts / kTogether];
#pragma unroll
    for (int j = 0; j < Parts / kTogether; ++j) {
      fields[j] = row.field(bit + 4 * j * bits, kTogether * bits, coding.words);
    }
    const auto codeword = [&](auto kind, int part) {
      const uint32_t code = fields[part / 4] >> part % 4 * bits & ((1u << bits) - 1);
      const char* const book = books + ((16 * i + part * int{sizeof kind}) << bits);
      return reinterpret_cast<const decltype(kind)*>(book)[code];
    };
    if constexpr (Parts == 1) {
      return codeword(uint4{}, 0);
    } else if constexpr (Parts == 2) {
      const uint2 low = codeword(uint2{}, 0), high = codeword(uint2{}, 1);
      return make_uint4(low.x, low.y, high.x, high.y);
    } else {
      const auto pair = [&](int j) -> uint32_t {
        if constexpr (Parts == 4)
          return codeword(0u, j);
        else
          return codeword(uint16_t{}, 2 * j) | codeword(uint16_t{}, 2 * j + 1) << 16;
      };
      return make_uint4(pair(0), pair(1), pair(2), pair(3));
    }
  }
};

class ProductCodec {
 public:
  static constexpr bool kBuildsTables = true;

  static Coding layout(const Quantiser& quantiser) {
    const int bits = quantiser.bits, chunks = quantiser.space.columns / 8;
    const int parts = std::max(1, 8 / quantiser.part_width);
    const int slices = std::max(1, quantiser.part_width / 8);
    const int bytes = ceil_div(quantiser.parts * bits, 8);
    return {chunks, parts, slices, bits, parts * bits, bytes, ceil_div(bytes, 4) + 1, 16 << bits};
  }

  static void encode(const Quantiser& quantiser, Matrix rows, const float* points,
                     const int64_t* nearest, Codes out, Stream stream);

  // The table of query.codeword takes 32 parts at a time, so it has one size for any index.
  template <class Query>
  __device__ static float dot(const Quantiser& quantiser, const Coding& coding, const Query& query,
                              const RowWords& row, bool stored, float* table) {
    float sum = 0;
    for (int first = 0; first < quantiser.parts; first += kPassParts) {
      const int count = min(kPassParts, quantiser.parts - first),
                word = first / kPassParts * coding.bits;
      uint32_t words[8];  // they arrive while the table is built
#pragma unroll
      for (int i = 0; i < 8; ++i)
        words[i] = stored && 32 * i < count * coding.bits ? row[word + i] : 0;
      const auto build = [&](auto decoder) {
        build_table<decltype(decoder)::kParts>(coding, quantiser.books, query, first, count, table);
      };
      with_decoder(coding, build, [] {});
      __syncthreads();
      if (stored) sum += look_up(coding.bits, words, count, table);
      __syncthreads();
    }
    return sum;
  }

  // Calls body(decoder), or otherwise() if the codes are another codec's.
  template <class Body, class Otherwise>
  __device__ __forceinline__ static void with_decoder(const Coding& coding, Body body,
                                                      Otherwise otherwise) {
    switch (coding.chunk_parts) {
      case 0:
        return otherwise();
      case 1:
        return body(ProductDecoder<1>{});
      case 2:
        return body(ProductDecoder<2>{});
      case 4:
        return body(ProductDecoder<4>{});
      default:
        return body(ProductDecoder<8>{});
    }
  }

 private:
  static constexpr int kPassParts = kTableSize >> 8;  // their codes fill whole words

  // The table for `count` parts from `first`. A thread takes 16 bytes of the codebooks at a time.
  template <int Parts, class Query>
  __device__ static void build_table(const Coding& coding, const void* books, const Query& query,
                                     int first, int count, float* table) {
    constexpr int kWidth = 8 / Parts;
    const int bits = coding.bits, slices = Parts == 1 ? coding.part_chunks : 1;
#pragma unroll 4
    for (int i = threadIdx.x * Parts; i < count << bits; i += blockDim.x * Parts) {
      float sums[Parts] = {};
      for (int s = 0; s < slices; ++s) {
        const int slice = (first + (i >> bits)) * slices + s;
        const auto halves = static_cast<const Vector<__half>*>(
            books)[((int64_t{slice} << bits) + (i & ((1 << bits) - 1))) / Parts];
        float values[kWidth], centre[kWidth];
        query.load(slice * kWidth, values, centre);
#pragma unroll
        for (int j = 0; j < 8; ++j)
          sums[j / kWidth] = fmaf(values[j % kWidth], __half2float(halves.at[j]), sums[j / kWidth]);
      }
#pragma unroll
      for (int j = 0; j < Parts; ++j) table[i + j] = sums[j];
    }
  }

  template <int Bits = 8>
  __device__ __forceinline__ static float look_up(int bits, const uint32_t (&words)[8], int count,
                                                  const float* table) {
    if constexpr (Bits > 4) {
      if (bits < Bits) return look_up<Bits - 1>(bits, words, count, table);
    }
    float sums[2] = {};
#pragma unroll
    for (int part = 0; part < kPassParts; ++part) {
      const int word = part * Bits / 32, shift = part * Bits % 32;
      const uint32_t high = shift + Bits > 32 ? words[(word + 1) % 8] : 0;
      const uint32_t code = __funnelshift_r(words[word], high, shift) & ((1 << Bits) - 1);
      if (part < count) sums[part % 2] += table[(part << Bits) + code];
    }
    return sums[0] + sums[1];
  }
};

}  // namespace gpuknn
