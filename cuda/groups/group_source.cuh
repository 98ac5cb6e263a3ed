// A source for the tile loops that multiplies only some pairs of tiles of a Product: those in which
// queries meet the rows of their own group.
//
// A tile of queries may hold several groups' queries. It then has 128 slots for each of those
// groups, and epilogues get the slots in place of the queries. Another group's slot has no owner.
#pragma once

#include "core/tile_loop.cuh"

namespace gpuknn {

struct alignas(16) GroupItem : Item {
  int first_slot;
  int group;
  int is_first;  // among the items with these rows; a bool would leave padding, which loads read

  __device__ int query_of(int warp) const {
    return Item::query_of(warp) - first_query + first_slot;
  }
};

struct GroupProduct : Product {
  const GroupItem* items;
  const int* n_items;
};

template <class Body>
__device__ __forceinline__ void for_each_item(const GroupProduct& product, const TilePlan&,
                                              Body body) {
  const int count = *product.n_items;
  for (int i = blockIdx.x; i < count; i += gridDim.x) {
    GroupItem item = product.items[i];
    item.height = kQueryTile;  // which the loops then know when they are compiled
    body(item);
  }
}

}  // namespace gpuknn
