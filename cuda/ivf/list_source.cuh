// The lists of an index as a source for the tile loops. An item is some of a list's tiles against
// up to 128 of the queries that probe it; its rows are decoded straight into the stages.
#pragma once

#include "codes/codes.cuh"
#include "core/ptx.cuh"
#include "ivf/api.h"

namespace gpuknn {

constexpr int kSlotGroup = 16;  // a consumer warp's queries

struct ListItem : Item {
  int first_position, positions;
  int tiles_before = 0;  // in this block's earlier items

  // It counts all the tiles that a block takes.
  __device__ unsigned turn_of(int tile) const { return tiles_before + tile - first_tile; }

  __device__ int start_of(int tile) const {
    return first_position + (tile - first_tile) * kRowTile;
  }

  __device__ int rows_in(int tile) const {
    return min(kRowTile, positions - (tile - first_tile) * kRowTile);
  }
};

// A ListItem in one load.
struct alignas(16) StoredItem {
  int first_query, first_tile, first_position;
  int sizes;  // positions * 256 + height

  __device__ ListItem open() const {
    const int positions = sizes >> 8, last_tile = first_tile + ceil_div(positions, kRowTile);
    return {{first_query, sizes & 255, first_tile, last_tile}, first_position, positions};
  }
};

struct ListSource {
  const char* queries;
  int steps;
  const StoredItem* items;
  const int* n_items;
  Coding coding;
  const uint32_t* words;
  const char* books;
  int code_stages;  // these two are for Hopper's producer
  bool books_resident;
  TileMask mask;  // The rows that it leaves out are decoded as padding, so no epilogue needs it.

  __device__ bool allows(int tile, int row) const { return mask.from(tile * kRowTile + row) & 1; }

  __device__ const uint32_t* words_of(const ListItem& item, int tile) const {
    return words + int64_t{item.start_of(tile)} * coding.words;
  }

  // The block asks for `count` words of each row from `word` on, which run on into the next tile.
  __device__ void prefetch(const ListItem& item, int tile, int word, int count) const {
    const uint32_t* const from = words_of(item, tile) + word * item.rows_in(tile);
#pragma unroll 1
    for (int i = threadIdx.x * 8; i < count * kRowTile; i += 8 * kRowTile) prefetch_l1(from + i);
  }
};

// Neighbouring items share a list, so the blocks that run at one time share what they read.
template <class Body>
__device__ __forceinline__ void for_each_item(const ListSource& source, const TilePlan&,
                                              Body body) {
  const int count = *source.n_items;
  if (blockIdx.x >= count) return;
  StoredItem next = source.items[blockIdx.x];
  for (int i = blockIdx.x, tiles = 0; i < count;) {
    ListItem item = next.open();
    item.tiles_before = tiles, tiles += item.last_tile - item.first_tile;
    i += gridDim.x;
    if (i < count) next = source.items[i];
    body(item);
  }
}

// For the portable loop, each thread decodes a row from global memory.
__device__ __forceinline__ void fetch_rows(const ListSource& source, const ListItem& item, int tile,
                                           int step, int steps, char* to) {
  const Coding& coding = source.coding;
  const RowWords words{source.words_of(item, tile) + threadIdx.x, item.rows_in(tile), 0};
  const bool stored = threadIdx.x < words.height && source.allows(tile, threadIdx.x);
  const int next = min((step + steps) * coding.chunk_bits >> 4, coding.words - 1);
  source.prefetch(item, tile, next, (steps * coding.chunk_bits >> 3) + 2);
  with_decoder(coding, [&](auto decoder) {
    decode_row<decltype(decoder), true>(coding, words, stored, 2 * step, 2 * (step + steps),
                                        source.books + int64_t{2 * step} * coding.book_bytes,
                                        reinterpret_cast<uint4*>(to) + threadIdx.x);
  });
}

}  // namespace gpuknn
