// How the rows of a list are stored, and how they become an operand of the tile loop.
//
// A row is a few 32-bit words: its codes, as one stream of bits, and last its norm as a float. A
// tile of `height` rows is stored as [word][row], so that a run of words is one contiguous copy.
// Padding rows have an infinite norm.
//
// Decoding goes by chunks of eight columns. A chunk holds 8, 4, 2 or 1 parts, or a slice of a wider
// one. Codebooks are stored as [chunk][part in the chunk][codeword][column], in fp16. After the
// chunks of the residual comes one with half the norm, as the high and low parts of bound.cuh.
#pragma once

#include "codes/api.h"
#include "core/bound.cuh"

namespace gpuknn {

struct Coding {
  int chunks;
  int chunk_parts;  // 0 for flat lists
  int part_chunks;
  int bits, chunk_bits;
  int code_bytes, words;
  int book_bytes;  // of one chunk

  explicit Coding(const Quantiser& quantiser)
      : chunks(quantiser.space.columns / 8),
        chunk_parts(quantiser.bits ? std::max(1, 8 / quantiser.part_width) : 0),
        part_chunks(quantiser.bits ? std::max(1, quantiser.part_width / 8) : 1),
        bits(quantiser.bits),
        chunk_bits(bits ? chunk_parts * bits : 128),
        code_bytes(bits ? ceil_div(quantiser.parts * bits, 8) : 16 * chunks),
        words(ceil_div(code_bytes, 4) + 1),
        book_bytes(bits ? 16 << bits : 0) {}

  __host__ __device__ int steps() const { return chunks / 2 + 1; }

  __device__ int first_bit(int chunk) const {
    return (part_chunks == 1 ? chunk : chunk / part_chunks) * chunk_bits;
  }

  // The words that the chunks from `first` up to `end` need, the norm's among them.
  __device__ int first_word(int first) const { return min(first_bit(first) / 32, words - 1); }
  __device__ int end_word(int end) const {
    return end > chunks ? words : min((first_bit(end - 1) + chunk_bits + 31) / 32, words);
  }
  __host__ __device__ int max_words(int some_chunks) const {
    return ceil_div(some_chunks * chunk_bits, 32) + 2;
  }
};

// A word of the codes of a row, as Codes has them.
__device__ inline uint32_t code_word(const Coding& coding, const uint8_t* codes, int word) {
  if (coding.code_bytes % 4 == 0) return __ldg(reinterpret_cast<const uint32_t*>(codes) + word);
  uint32_t bits = 0;
  for (int i = 4 * word; i < min(4 * word + 4, coding.code_bytes); ++i)
    bits |= uint32_t{codes[i]} << i % 4 * 8;
  return bits;
}

__device__ inline void unpack_halves(uint4 chunk, float (&values)[8]) {
  const uint32_t words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
  for (int i = 0; i < 8; ++i)
    values[i] = __half2float(__ushort_as_half(words[i / 2] >> i % 2 * 16));
}

// The words of one row of a tile, in a copy that begins with word `first`.
struct RowWords {
  const uint32_t* column;
  int height, first;

  __device__ uint32_t operator[](int word) const { return column[(word - first) * height]; }

  // Has `count` bits from `bit`, at most 32, as its lowest.
  __device__ uint32_t field(int bit, int count, int words) const {
    const int word = bit >> 5, shift = bit & 31;
    const uint32_t high = shift + count > 32 ? (*this)[min(word + 1, words - 1)] : 0;
    return __funnelshift_r((*this)[word], high, shift);
  }
};

// Decodes Count chunks of Parts parts. All loads come before all stores, which might alias them.
// With WholeBytes, every code is a byte of its own, and all offsets are known to the compiler.
template <int Parts, int Count, bool WholeBytes = false>
__device__ __forceinline__ void decode_chunks(const Coding& coding, const RowWords& row, int chunk,
                                              const char* books, uint4* out) {
  uint4 decoded[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const int at = chunk + i;
    if constexpr (Parts == 0) {
      decoded[i] = make_uint4(row[4 * at], row[4 * at + 1], row[4 * at + 2], row[4 * at + 3]);
    } else {
      constexpr int kTogether = Parts < 4 ? Parts : 4;
      const int bits = WholeBytes ? 8 : coding.bits;
      const int bit = Parts == 1 && !WholeBytes ? coding.first_bit(at) : at * Parts * bits;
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
        decoded[i] = codeword(uint4{}, 0);
      } else if constexpr (Parts == 2) {
        const uint2 low = codeword(uint2{}, 0), high = codeword(uint2{}, 1);
        decoded[i] = make_uint4(low.x, low.y, high.x, high.y);
      } else {
        const auto pair = [&](int j) -> uint32_t {
          if constexpr (Parts == 4)
            return codeword(0u, j);
          else
            return codeword(uint16_t{}, 2 * j) | codeword(uint16_t{}, 2 * j + 1) << 16;
        };
        decoded[i] = make_uint4(pair(0), pair(1), pair(2), pair(3));
      }
    }
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) out[i * kRowTile] = decoded[i];
}

// Two numbers as the first columns of a chunk.
__device__ inline uint4 chunk_of(__half first, __half second) {
  return make_uint4(__half_as_ushort(first) | uint32_t{__half_as_ushort(second)} << 16, 0, 0, 0);
}

__device__ inline uint4 norm_chunk(float norm) {
  if (norm == kInfinity<float>) return chunk_of(__float2half_rn(norm), __float2half_rn(0));
  const float bias = fminf(norm / 2, 0x1p29f);
  const __half high = __float2half_rn(bias / kHighUnit);
  return chunk_of(high, __float2half_rn(fmaf(__half2float(high), -kHighUnit, bias) / kLowUnit));
}

// Calls body(std::integral_constant<int, chunk_parts>{}).
template <class Body>
__device__ __forceinline__ void with_chunk_parts(const Coding& coding, Body body) {
  switch (coding.chunk_parts) {
    case 0:
      return body(std::integral_constant<int, 0>{});
    case 1:
      return body(std::integral_constant<int, 1>{});
    case 2:
      return body(std::integral_constant<int, 2>{});
    case 4:
      return body(std::integral_constant<int, 4>{});
    default:
      return body(std::integral_constant<int, 8>{});
  }
}

// Writes one row's chunks from `chunk` up to `end` into a stage. `books` and `out` are the first
// one's. A row that is not `stored` gets only its norm: whatever else is there, it scores infinity
// or NaN.
template <int Parts>
__device__ __forceinline__ void decode_row(const Coding& coding, const RowWords& row, bool stored,
                                           int chunk, int end, const char* books, uint4* out) {
  const auto decode_by = [&](auto count) {
#pragma unroll 1
    for (; chunk + count <= min(end, coding.chunks); chunk += count) {
      if (stored) decode_chunks<Parts, count>(coding, row, chunk, books, out);
      books += count * coding.book_bytes, out += count * kRowTile;
    }
  };
  decode_by(std::integral_constant<int, 2>{});
  decode_by(std::integral_constant<int, 1>{});
  if (chunk == end) return;
  *out = norm_chunk(stored ? __uint_as_float(row[coding.words - 1]) : kInfinity<float>);
  if (chunk + 1 < end) out[kRowTile] = make_uint4(0, 0, 0, 0);
}

}  // namespace gpuknn
