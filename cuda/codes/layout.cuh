// How an encoded row is stored, whatever its codec.
//
// A row is a few 32-bit words: its codes, as one stream of bits, and last its norm as a float. A
// tile of `height` rows is stored as [word][row], so that a run of words is one contiguous copy.
// Padding rows have an infinite norm. Decoding goes by chunks of 16 bytes: eight columns in fp16,
// or sixteen of scalar codes in int8.
#pragma once

#include "codes/api.h"
#include "core/elements.cuh"

namespace gpuknn {

struct Coding {
  int chunks;
  int chunk_parts;  // the codes in a chunk; 0 if it has none but its own values
  int part_chunks;  // the chunks that share a code
  int bits, chunk_bits;
  int code_bytes, words;
  int book_bytes;          // of one chunk
  bool is_scalar = false;  // then no chunk has the norm

  __host__ __device__ int steps() const { return chunks / 2 + !is_scalar; }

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

// The words of one row of a tile, in a copy that begins with word `first`.
struct RowWords {
  const uint32_t* column;
  int height, first;

  __device__ uint32_t operator[](int word) const { return column[(word - first) * height]; }

  __device__ float norm(const Coding& coding) const {
    return __uint_as_float((*this)[coding.words - 1]);
  }

  // Has `count` bits from `bit`, at most 32, as its lowest.
  __device__ uint32_t field(int bit, int count, int words) const {
    const int word = bit >> 5, shift = bit & 31;
    const uint32_t high = shift + count > 32 ? (*this)[min(word + 1, words - 1)] : 0;
    return __funnelshift_r((*this)[word], high, shift);
  }
};

// A row of an inverted list. Only a stored one has words and an id.
struct ListedRow : RowWords {
  const Matrix& vectors;
  const int* id;
  int list;
};

constexpr float kMaxResidual = 0x1p15f;

__device__ inline float clamped(float residual) {
  return fminf(fmaxf(residual, -kMaxResidual), kMaxResidual);
}

__device__ inline void unpack_halves(uint4 chunk, float (&values)[8]) {
  const uint32_t words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
  for (int i = 0; i < 8; ++i)
    values[i] = __half2float(__ushort_as_half(words[i / 2] >> i % 2 * 16));
}

// Two numbers as the first columns of a chunk.
__device__ inline uint4 chunk_of(__half first, __half second) {
  return make_uint4(__half_as_ushort(first) | uint32_t{__half_as_ushort(second)} << 16, 0, 0, 0);
}

// The floats of shared memory that a codec's `dot` may use.
constexpr int kTableSize = 8192;

// For a codec whose table is the query itself: calls body(first, count) with those columns in it.
template <class Query, class Body>
__device__ __forceinline__ void for_each_table(const Quantiser& quantiser, const Query& query,
                                               float* table, Body body) {
  for (int first = 0; first < quantiser.space.columns; first += kTableSize) {
    const int count = min(kTableSize, quantiser.space.columns - first);
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      float value[1], centre[1];
      query.load(first + i, value, centre);
      table[i] = value[0];
    }
    __syncthreads();
    body(first, count);
    __syncthreads();
  }
}

}  // namespace gpuknn
