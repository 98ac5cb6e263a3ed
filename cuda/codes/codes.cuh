// The interface between the inverted files and their quantisers. A codec is a header beside this
// one, and a case in with_codec and with_decoder:
//
//   struct Codec {
//     static Coding layout(const Quantiser&);
//     static void encode(...);              // launches the kernel behind write_codes
//     // A block calls this with a row in each thread, for the query's product with its residual.
//     // query.load gives a few columns, and `table` is kTableSize floats of shared memory.
//     static float dot(quantiser, coding, query, ListedRow, bool stored, float* table);
//     static constexpr bool kBuildsTables;  // whether threads that have no row speed that up
//   };
//
//   struct Decoder {  // one for each shape of code that deserves a loop of its own
//     // Chunk first + i of a row's residual. `books` are those of chunk `first`.
//     template <bool Regular>
//     static uint4 decode(const Coding&, const Row&, int first, int i, const char* books);
//     static bool is_regular(const Coding&);  // whether offsets can be known to the compiler
//   };
//
// A decoder's Row is RowWords, but for the one that reads rows in place.
// As an operand of the tile loop, the chunks of a residual are followed by one with half its norm,
// as the high and low parts of core/bound.cuh. Scalar codes have no Decoder, as they are multiplied
// in int8: see ivf/scalar_source.cuh.
#pragma once

#include "codes/flat.cuh"
#include "codes/in_place.cuh"
#include "codes/product.cuh"
#include "codes/scalar.cuh"
#include "core/bound.cuh"

namespace gpuknn {

// Returns body(codec).
template <class Body>
auto with_codec(const Quantiser& quantiser, Body body) {
  if (quantiser.in_place) return body(InPlaceCodec{});
  if (quantiser.scalar) return body(ScalarCodec{});
  return quantiser.bits ? body(ProductCodec{}) : body(FlatCodec{});
}

// Calls body(decoder).
template <class Body>
__device__ __forceinline__ void with_decoder(const Coding& coding, Body body) {
  ProductCodec::with_decoder(coding, body, [&] { body(FlatDecoder{}); });
}

inline Coding coding_of(const Quantiser& quantiser) {
  return with_codec(quantiser, [&](auto codec) { return codec.layout(quantiser); });
}

// Decodes Count chunks into a stage. All loads come before all stores, which might alias them.
template <class Decoder, int Count, bool Regular = false, class Row>
__device__ __forceinline__ void decode_chunks(const Coding& coding, const Row& row, int chunk,
                                              const char* books, uint4* out) {
  uint4 decoded[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i)
    decoded[i] = Decoder::template decode<Regular>(coding, row, chunk, i, books);
#pragma unroll
  for (int i = 0; i < Count; ++i) out[i * kRowTile] = decoded[i];
}

__device__ inline uint4 norm_chunk(float norm) {
  if (norm == kInfinity<float>) return chunk_of(__float2half_rn(norm), __float2half_rn(0));
  const float bias = fminf(norm / 2, 0x1p29f);
  const __half high = __float2half_rn(bias / kHighUnit);
  return chunk_of(high, __float2half_rn(fmaf(__half2float(high), -kHighUnit, bias) / kLowUnit));
}

// Writes one row's chunks from `chunk` up to `end` into a stage. `books` and `out` are the first
// one's. A row that is not `stored` gets only its norm: whatever else is there, it scores infinity
// or NaN. With `IsRoomy`, the caller has registers for four regular chunks.
template <class Decoder, bool IsRoomy = false, class Row>
__device__ __forceinline__ void decode_row(const Coding& coding, const Row& row, bool stored,
                                           int chunk, int end, const char* books, uint4* out) {
  const auto decode_by = [&](auto count) {
    constexpr bool kIsRegular = count == 4;
#pragma unroll 1
    for (; chunk + count <= min(end, coding.chunks); chunk += count) {
      if (stored) decode_chunks<Decoder, count, kIsRegular>(coding, row, chunk, books, out);
      books += count * coding.book_bytes, out += count * kRowTile;
    }
  };
  if constexpr (std::is_same_v<Row, RowWords>) {
    if (IsRoomy && Decoder::is_regular(coding)) decode_by(std::integral_constant<int, 4>{});
    decode_by(std::integral_constant<int, 2>{});
  }
  decode_by(std::integral_constant<int, 1>{});
  if (chunk == end) return;
  *out = norm_chunk(stored ? row.norm(coding) : kInfinity<float>);
  if (chunk + 1 < end) out[kRowTile] = make_uint4(0, 0, 0, 0);
}

}  // namespace gpuknn
