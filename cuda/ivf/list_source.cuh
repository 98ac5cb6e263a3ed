// The lists of an index as a source for the tile loops. An item is some of a list's tiles against
// up to 128 of the queries that probe it; its rows are decoded straight into the stages.
#pragma once

#include "codes/codes.cuh"
#include "ivf/api.h"

namespace gpuknn {

struct ListItem : Item {
  int first_position, positions;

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

  __device__ const uint32_t* words_of(const ListItem& item, int tile) const {
    return words +
           int64_t{item.first_position + (tile - item.first_tile) * kRowTile} * coding.words;
  }
};

// Neighbouring items share a list, so the blocks that run at one time share what they read.
template <class Body>
__device__ __forceinline__ void for_each_item(const ListSource& source, const TilePlan&,
                                              Body body) {
  const int count = *source.n_items;
  if (blockIdx.x >= count) return;
  StoredItem next = source.items[blockIdx.x];
  for (int i = blockIdx.x; i < count;) {
    const ListItem item = next.open();
    i += gridDim.x;
    if (i < count) next = source.items[i];
    body(item);
  }
}

// For the portable loop, each thread decodes a row from global memory.
template <int Rows>
__device__ void fetch_rows(const ListSource& source, const ListItem& item, int tile, int step,
                           int steps, char* to) {
  static_assert(Rows == kConsumerWarps * kWarp);
  const RowWords row{source.words_of(item, tile) + threadIdx.x, item.rows_in(tile), 0};
  const char* const books = source.books + int64_t{2 * step} * source.coding.book_bytes;
  with_decoder(source.coding, [&](auto decoder) {
    decode_row<decltype(decoder)>(source.coding, row, threadIdx.x < row.height, 2 * step,
                                  2 * (step + steps), books,
                                  reinterpret_cast<uint4*>(to) + threadIdx.x);
  });
}

}  // namespace gpuknn
