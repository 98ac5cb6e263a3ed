// Copies a piece of each of a tile's rows, which lie anywhere, into shared memory.
//
// A piece is a cache line's worth, so that a request to memory moves as much as it can. Copies must
// be aligned, and so a piece lands as far into its place as the row begins past a multiple of 16
// bytes. The spare bytes also let a thread for each row read without bank conflicts.
#pragma once

#include "codes/in_place.cuh"
#include "core/ptx_sm90.cuh"
#include "core/tile.cuh"

namespace gpuknn::sm90 {

// Starts a copy of 16 bytes. Where the array ends within them, it copies the others at once.
__device__ inline void gather_async(uint32_t to, const char* from, const KeptRows& rows) {
  const int64_t left = rows.data + uint64_t{rows.size} * rows.count - from;
  if (left >= 16) return copy_from_row(to, from, 0, 0);
#pragma unroll 1
  for (int i = 0; i < left; ++i) static_cast<char*>(__cvta_shared_to_generic(to))[i] = from[i];
  __threadfence_block();
}

class RowGather {
 public:
  static constexpr int kWarps = 2, kPieceBytes = 128, kPitch = kPieceBytes + 16;

  // The warps take turns of 32 rows. Row 0 stands in for padding.
  __device__ RowGather(const int* ids, int height) : height_(height) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int row = first_row(turn) + threadIdx.x % kWarp;
      ids_[turn] = row < height ? max(ids[row], 0) : 0;
    }
  }

  // Starts on the pieces that begin at byte `first`. Eight lanes take a row.
  template <bool Aligned>
  __device__ __forceinline__ void copy(const KeptRows& rows, int first, uint32_t to) const {
    const int bytes = min(kPieceBytes, int(rows.size) - first);
    const int team = threadIdx.x % kWarp / 8, at = threadIdx.x % 8 * 16;
    const char* const start = rows.data + (first + at);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (first_row(turn) >= height_) break;
#pragma unroll(Aligned ? kWarp / 4 : 1)
      for (int row = 0; row < kWarp; row += 4) {
        const uint32_t id = __shfl_sync(kAllLanes, ids_[turn], row + team);
        const uint32_t place = to + (first_row(turn) + row + team) * kPitch + at;
        if constexpr (Aligned) {
          if (at < bytes) copy_from_row(place, start, id, rows.size);
        } else {
          const char* const from = start + uint64_t{id} * rows.size;
          const int skew = reinterpret_cast<uintptr_t>(from) % 16, left = skew + bytes - at;
          if (left > 0) gather_async(place, from - skew, rows);
          if (left > kPieceBytes)
            gather_async(place + kPieceBytes, from - skew + kPieceBytes, rows);
        }
      }
    }
  }

 private:
  static constexpr int kTurns = kRowTile / kWarp / kWarps;

  __device__ static int first_row(int turn) {
    return (turn * kWarps + threadIdx.x / kWarp % kWarps) * kWarp;
  }

  int height_;
  uint32_t ids_[kTurns];
};

}  // namespace gpuknn::sm90
