// Lists of narrow rows as a source for the tile loops. They have no codes: the rows are gathered
// from where they are kept.
#pragma once

#include "ivf/list_source.cuh"

namespace gpuknn {

struct InPlaceListSource : ListSource {
  KeptRows vectors;
  const int* ids;
  const int* group_lists;

  __device__ const char* books_of(const ListItem& item) const {
    return InPlaceCodec::books_of(books, coding, group_lists[item.first_query / kSlotGroup]);
  }
};

__device__ __forceinline__ void fetch_rows(const InPlaceListSource& source, const ListItem& item,
                                           int tile, int step, int steps, char* to) {
  const Coding& coding = source.coding;
  const RowWords words{source.words_of(item, tile) + threadIdx.x, item.rows_in(tile), 0};
  const bool stored = threadIdx.x < words.height && source.allows(tile, threadIdx.x);
  KeptRow row{};
  if (stored) {
    const int id = source.ids[item.start_of(tile) + threadIdx.x];
    row = {source.vectors[id], source.vectors.width, {words[0]}, words.norm(coding)};
  }
  const char* const books = source.books_of(item) + int64_t{2 * step} * coding.book_bytes;
  InPlaceCodec::with_decoder(source.vectors.type, [&](auto decoder) {
    decode_row<decltype(decoder), true>(coding, row, stored, 2 * step, 2 * (step + steps), books,
                                        reinterpret_cast<uint4*>(to) + threadIdx.x);
  });
}

}  // namespace gpuknn
