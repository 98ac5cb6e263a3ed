// A source for the tile loop: each group of queries, against the tiles of rows that are marked for
// it. An item is a run of such tiles, and one block takes all of a query's items, in order.
#pragma once

#include "core/tile_loop.cuh"
#include "density/api.h"

namespace gpuknn {

static_assert(kMarkedQueries == 2 * kQueryTile, "the blocks of a cluster share their rows");

// The plan's span is all the rows.
struct MarkedTiles : Product {
  const bool* marks;  // null stands for all

  __device__ static int64_t first_mark(int query, int row_tiles) {
    return int64_t{query / kMarkedQueries} * row_tiles;
  }
};

template <class Body>
__device__ __forceinline__ void for_each_item(const MarkedTiles& source, const TilePlan&,
                                              Body body) {
  const int end = source.row_tiles;
  for (int query = blockIdx.x * kQueryTile; query < source.query_tiles * kQueryTile;
       query += gridDim.x * kQueryTile) {
    const auto first_from = [&](int tile, bool is_marked) {
      if (!source.marks) return is_marked ? tile : end;
      const bool* const marks = source.marks + source.first_mark(query, end);
      while (tile < end && marks[tile] != is_marked) ++tile;
      return tile;
    };
    for (int first, last = 0; (first = first_from(last, true)) < end;)
      body(Item{query, kQueryTile, first, last = first_from(first, false)});
  }
}

}  // namespace gpuknn
