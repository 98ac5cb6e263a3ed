// A source for the tile loop: each zone's centres, against the points that are listed for it.
//
// The points are gathered, on their way into a stage, from a copy in which each is contiguous.
// A block takes a run of items, so that it seldom changes its zone.
#pragma once

#include "core/tile_loop.cuh"

namespace gpuknn {

// A point in a zone's list.
struct alignas(16) Visitor {
  int point;        // in the batch
  int own;          // the place of its centre in the zones' order; -1 in padding
  float threshold;  // a centre with a higher score is farther than that one
  float offset;     // see Reaches::offset
};

// `queries` is that copy. Query number zone * capacity + i is entry i of a zone's list.
struct ZoneSource : Product {
  const Visitor* lists;  // each padded to whole tiles
  const int* sizes;      // of the lists; after them, the tiles of them all
  int zones, capacity;
};

template <class Body>
__device__ __forceinline__ void for_each_item(const ZoneSource& source, const TilePlan& plan,
                                              Body body) {
  const int share = ceil_div(source.sizes[source.zones], gridDim.x);
  int next = blockIdx.x * share, stop = next + share;
  for (int zone = 0; zone < source.zones && stop > 0; ++zone) {
    const int items = ceil_div(source.sizes[zone], kQueryTile), tile = zone * plan.span;
    for (; next < min(items, stop); ++next) {
      body(Item{zone * source.capacity + next * kQueryTile, kQueryTile, tile,
                min(tile + plan.span, source.row_tiles)});
    }
    next -= items, stop -= items;
  }
}

// For the portable loop. Two threads take a point.
__device__ inline void fetch_queries(const ZoneSource& source, const Item& item, int step,
                                     int steps, char* to) {
  const int row = threadIdx.x / 2, point = source.lists[item.first_query + row].point;
  const char* const from = source.queries + (int64_t{point} * source.steps + step) * step_bytes(1);
  for (int i = threadIdx.x % 2; i < 2 * steps; i += 2)
    copy_async(to + (i * kQueryTile + row) * 16, from + i * 16);
}

#ifndef GPUKNN_EMULATOR
namespace sm90 {

template <>
constexpr bool kGathersQueries<ZoneSource> = true;

// The plan has no cluster and no slots, and an even number of steps in a stage.
template <>
struct Producer<ZoneSource> {
  static constexpr int kWarpgroups = 1, kConsumerRegisters = 224;
  static constexpr int kWriters = kWarpgroup + 1;

  static int shared_bytes(const ZoneSource&) { return 0; }
  __device__ static void init(const ZoneSource&, char*) {}

  __device__ static void run(const ZoneSource& source, const TilePlan& plan, Ring stages, Ring,
                             char*, int) {
    shrink_registers<56>();
    const int thread = threadIdx.x % kWarpgroup, size = source.steps * step_bytes(1);
    const int queries = plan.stage_steps * step_bytes(kRowTile);
    // In a ring of whole tiles, a stage already holds its centres once a tile has been round it.
    const bool is_whole = stages.size % ceil_div(source.steps, plan.stage_steps) == 0;
    int last_tile = -1, to_fill = 0;
    for_each_item(source, plan, [&](Item item) {
      const Visitor* const visitors = source.lists + item.first_query;
      int points[kQueryTile / kPanelRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kQueryTile / kPanelRowsAtOnce; ++i)
        points[i] = visitors[thread / 4 + i * kPanelRowsAtOnce].point;
      prefetch_l1(visitors + kQueryTile + thread);
      for (int tile = item.first_tile; tile < item.last_tile; ++tile) {
        if (tile != last_tile || !is_whole) last_tile = tile, to_fill = stages.size;
#pragma unroll 1
        for (int step = 0; step < source.steps; step += plan.stage_steps, --to_fill) {
          const int steps = min(plan.stage_steps, source.steps - step);
          barrier_wait(stages.empty(), stages.parity ^ 1);
          if (thread == 0 && to_fill > 0) {
            barrier_expect(stages.full(), steps * step_bytes(kRowTile));
            bulk_copy(stages.buffer(), source.rows_of(tile, step, kRowTile),
                      steps * step_bytes(kRowTile), stages.full());
          } else if (thread == 0) {
            barrier_arrive(stages.full());
          }
          gather_panels(stages.buffer() + queries, source.queries, points, size, step, steps);
          barrier_arrive_after_copies(stages.full());
          stages.advance();
        }
      }
    });
    wait_all_copies();
  }
};

}  // namespace sm90
#endif

}  // namespace gpuknn
