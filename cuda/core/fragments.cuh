// A warp's share of one step of the portable loop, from shared memory to mma.sync.
#pragma once

#include "core/tile_integers.cuh"

namespace gpuknn::mma {

constexpr int kThreads = kConsumerWarps * kWarp;

// Calls body(mma), where mma(sums, a, b0, b1) multiplies 16 queries by 8 rows.
template <class Source, class Body>
__device__ __forceinline__ void with_mma(const Source&, float*, Body body) {
  body([](auto&&... operands) { mma_16x8x16(operands...); });
}

template <class Source, class Body>
__device__ __forceinline__ void with_mma(const Source& source, int*, Body body) {
  with_instruction(source, [&](auto type) {
    body([](auto&&... operands) { mma_integers<decltype(type)::value>(operands...); });
  });
}

// The rows come in pieces of 16. `Sides` is that of the Scores.
template <int Rows, int Sides>
struct Fragments {
  static constexpr int kPieces = Rows / Sides / 16;
  uint32_t queries[Sides][4], rows[kPieces][4];

  // This warp's queries begin with this 16 of the tile's.
  __device__ static int first_sixteen() { return threadIdx.x / kWarp * Sides % kConsumerWarps; }

  // Where in a step this lane's loads begin.
  __device__ static int query_place(int height) {
    const int lane = threadIdx.x % kWarp;
    return (lane / 16 * height + first_sixteen() * 16 + lane % 16) * 16;
  }

  __device__ static int row_place() {
    const int lane = threadIdx.x % kWarp, first = Sides > 1 ? SplitScores::side() * Rows / 2 : 0;
    return (lane / 8 % 2 * Rows + first + lane / 16 * 8 + lane % 8) * 16;
  }

  __device__ __forceinline__ void load_queries(const char* from) {
#pragma unroll
    for (int i = 0; i < Sides; ++i) load_matrices(queries[i], from + i * 16 * 16);
  }

  template <int First = 0, int End = kPieces>
  __device__ __forceinline__ void load_rows(const char* from) {
#pragma unroll
    for (int piece = First; piece < End; ++piece)
      load_matrices(rows[piece], from + piece * 16 * 16);
  }

  template <int First = 0, int End = kPieces, class Sum, class Mma>
  __device__ __forceinline__ void multiply(Sum* sums, Mma mma) const {
#pragma unroll
    for (int piece = First; piece < End; ++piece) {
#pragma unroll
      for (int i = 0; i < Sides; ++i) {
        Sum* const first = sums + (i * kPieces + piece) * 8;
        mma(first, queries[i], rows[piece][0], rows[piece][1]);
        mma(first + 4, queries[i], rows[piece][2], rows[piece][3]);
      }
    }
  }
};

}  // namespace gpuknn::mma
