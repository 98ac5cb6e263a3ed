// A source for the tile loop: each zone's centres, against the points that are listed for it.
//
// The points are gathered, on their way into a stage, from a copy in which each is contiguous.
// A block takes a run of items, so that it seldom changes its zone.
#pragma once

#include "core/tile_loop.cuh"

namespace gpuknn {

// A point in a zone's list.
struct alignas(16) Visitor {
  int point;      // in the batch
  int own;        // the place of its centre in the zones' order; -1 if it gets no bound
  int threshold;  // the bits of a score that only centres farther than that one can reach
  float offset;   // see Reaches::offset
};

// Query number zone * 2^kListBits + i is entry i of a zone's list.
constexpr int kListBits = 20;

struct ZoneLists {
  Visitor* entries;  // each list is padded to whole tiles
  int stride;        // 0 if all the zones share one

  __device__ Visitor* at(int query) const {
    return entries + (query >> kListBits) * stride + (query & ((1 << kListBits) - 1));
  }
};

// `queries` is that copy.
struct ZoneSource : Product {
  ZoneLists lists;
  const int* sizes;  // of the lists; after them, the tiles of them all
  int zones;
  bool keeps_rows;  // for zones of one tile, on Hopper
};

template <class Body>
__device__ __forceinline__ void for_each_item(const ZoneSource& source, const TilePlan& plan,
                                              Body body) {
  const int share = ceil_div(source.sizes[source.zones], gridDim.x);
  int next = blockIdx.x * share, stop = next + share;
  for (int zone = 0; zone < source.zones && stop > 0; ++zone) {
    const int items = ceil_div(source.sizes[zone], kQueryTile), tile = zone * plan.span;
    for (; next < min(items, stop); ++next) {
      body(Item{(zone << kListBits) + next * kQueryTile, kQueryTile, tile,
                min(tile + plan.span, source.row_tiles)});
    }
    next -= items, stop -= items;
  }
}

// For the portable loop. Two threads take a point.
__device__ inline mma::QueryShare query_share(const ZoneSource& source, const Item& item) {
  const int row = threadIdx.x / 2, half = threadIdx.x % 2;
  const int64_t point = source.lists.at(item.first_query)[row].point;
  return {source.queries + point * source.steps * step_bytes(1) + half * 16, step_bytes(1),
          (half * kQueryTile + row) * 16};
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

  static int shared_bytes(const ZoneSource& source) {
    return source.keeps_rows * source.steps * step_bytes(kRowTile);
  }
  __device__ static void init(const ZoneSource&, char*) {}

  __device__ static void run(const ZoneSource& source, const TilePlan& plan, Ring stages, Ring,
                             char* kept, int) {
    shrink_registers<56>();
    const int thread = threadIdx.x % kWarpgroup, size = source.steps * step_bytes(1);
    int kept_tile = -1;
    for_each_item(source, plan, [&](Item item) {
      const Visitor* const visitors = source.lists.at(item.first_query);
      int points[kQueryTile / kPanelRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kQueryTile / kPanelRowsAtOnce; ++i)
        points[i] = visitors[thread / 4 + i * kPanelRowsAtOnce].point;
      prefetch_l1(visitors + kQueryTile + thread), prefetch_l2(visitors + 4 * kQueryTile + thread);
      for (int tile = item.first_tile; tile < item.last_tile; ++tile) {
#pragma unroll 1
        for (int step = 0; step < source.steps; step += plan.stage_steps) {
          const int steps = min(plan.stage_steps, source.steps - step);
          barrier_wait(stages.empty(), stages.parity ^ 1);
          if (thread == 0) {
            if (!source.keeps_rows) {
              copy_rows(source, tile, step, steps, stages.buffer(), stages);
            } else if (tile != kept_tile) {
              wait_until_empty(stages);
              copy_rows(source, kept_tile = tile, 0, source.steps, shared_address(kept), stages);
            } else {
              barrier_arrive(stages.full());
            }
          }
          gather_panels(stages.buffer() + staged_row_bytes(source, plan), source.queries, points,
                        size, step, steps);
          barrier_arrive_after_copies(stages.full());
          stages.advance();
        }
      }
    });
    wait_all_copies();
  }

 private:
  __device__ static void copy_rows(const ZoneSource& source, int tile, int step, int steps,
                                   uint32_t to, const Ring& stages) {
    const int bytes = steps * step_bytes(kRowTile);
    barrier_expect(stages.full(), bytes);
    bulk_copy(to, source.rows_of(tile, step, kRowTile), bytes, stages.full());
  }

  // Stages are read in order, so it is enough to wait for the last one that was filled.
  __device__ static void wait_until_empty(Ring stages) {
    for (int i = 1; i < stages.size; ++i) stages.advance();
    barrier_wait(stages.empty(), stages.parity ^ 1);
  }
};

}  // namespace sm90
#endif

}  // namespace gpuknn
