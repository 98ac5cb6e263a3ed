// The workspace of a search of inverted lists, which list_search.cu describes.
//
// A pair is a query and one of its probes. Let v = shrink * gain * (query - centre), with no centre
// under inner product. A row with residual r then costs offset + shrink * |r|^2 / 2 - v.r, where
// the offset is the centre's own cost. The shrink is a power of two that keeps v within fp16,
// and 1 for scalar codes, whose v has a factor of its own.
#pragma once

#include "core/epilogues.cuh"
#include "core/select.cuh"
#include "ivf/api.h"
#include "ivf/list_source.cuh"

namespace gpuknn {

constexpr int kTileMinima = kRowTile / kGroup;
constexpr int kTileWarps = kRowTile / kWarp;

// A query's pairs. By tiles, the queries of a batch take theirs from one pool.
struct alignas(8) PairRun {
  int first, count;
};

// By tables: the cost of every probed row, a tile at a time, in the order in which blocks asked.
struct TableWork {
  int* used;   // of each query's tiles
  int* tiles;  // their numbers in the lists
  float* costs;
  float* minima;  // of every 32 costs
};

// By tiles: each pair has a slot among those of its list, which are padded to whole groups.
struct TileWork {
  int max_slots;
  int* counts;          // of each list's pairs, and then of all that have been asked for
  int* slots;           // of each pair; at first, within its list
  int* slot_starts;     // of each list, and the end
  int* item_starts[2];  // the same, for the sample and for the whole scan
  StoredItem* items[2];
  int* group_lists;
  int* slot_queries;
  Owner* owners;  // numbered by pair for the sample, and then by query
  char* packed;
  float* factors;  // of each slot's integers, under scalar codes
  float* minima;   // of each pair's sample
  float4* kept;    // the scores behind them, if the plan keeps those
};

struct ListWork {
  int n_queries, n_pairs;
  float* points;
  QueryScale* scales;
  float* shrinks;
  PairRun* runs;
  Entry<float>* probes;    // of each pair: the distance to the centre, and the list
  CandidateLists passing;  // rows are named as tile * 256 + row in the tile
  void* spilled;
  TableWork tables;
  TileWork tiles;
  // Only until the probes are chosen:
  float* unrotated;
  float* coarse;
  int coarse_batch, coarse_stride;
  void* product;
  size_t bytes;

  ListWork(void* base, const Quantiser& quantiser, Matrix queries, const ListPlan& plan)
      : n_queries(queries.count) {
    const size_t count = queries.count, n_lists = quantiser.n_lists;
    // However many probes the first query to ask wants, it gets them.
    const size_t pairs =
        plan.by_tiles ? (count - 1) * plan.n_probes + plan.max_probes : count * plan.max_probes;
    n_pairs = static_cast<int>(pairs);
    const Space& space = quantiser.space;
    Arena arena(base);
    // The points are done with before the lists of passing rows fill.
    passing.entries = arena.take<Entry<float>>(count * std::max(plan.capacity, space.columns / 2));
    points = reinterpret_cast<float*>(passing.entries);
    scales = arena.take<QueryScale>(count);
    shrinks = arena.take<float>(count);
    runs = arena.take<PairRun>(count);
    probes = arena.take<Entry<float>>(pairs);
    passing.sizes = arena.take<int>(count);
    passing.capacity = plan.capacity;
    spilled = arena.take<char>(std::max({spilled_bytes(count, plan.probe.select),
                                         spilled_bytes(count, plan.threshold.select),
                                         spilled_bytes(count, plan.finish.select, queries.type)}));
    tables.used = arena.take<int>(count);
    tiles.counts = arena.take<int>(plan.by_tiles ? n_lists + 1 : 0);
    tiles.slots = arena.take<int>(plan.by_tiles ? pairs : 0);

    Arena early = arena;
    unrotated = early.take<float>(space.rotation ? count * space.width : 0);
    coarse_stride = round_up(quantiser.n_lists, 4);
    coarse_batch = plan.coarse.by_product ? plan.coarse.product.batch : n_queries;
    coarse = early.take<float>(size_t{1} * coarse_batch * coarse_stride);
    product = early.take<char>(measure_centres_bytes(space.columns, plan.coarse));

    if (plan.by_tiles) {
      const size_t slots =
          round_up(pairs + (kSlotGroup - 1) * std::min(pairs, n_lists), kSlotGroup);
      passing.queries = tiles.max_slots = static_cast<int>(slots);
      tiles.slot_starts = arena.take<int>(n_lists + 1);
      for (int*& starts : tiles.item_starts) starts = arena.take<int>(n_lists + 1);
      for (StoredItem*& items : tiles.items) items = arena.take<StoredItem>(plan.max_items);
      tiles.group_lists = arena.take<int>(slots / kSlotGroup);
      tiles.slot_queries = arena.take<int>(slots);
      passing.owners = tiles.owners = arena.take<Owner>(slots);
      passing.thresholds = arena.take<float>(slots);
      tiles.packed = arena.take<char>(slots * coding_of(quantiser).steps() * step_bytes(1));
      tiles.factors = arena.take<float>(quantiser.scalar ? slots : 0);
      tiles.minima = arena.take<float>(pairs * plan.sample_tiles * kTileMinima);
      tiles.kept = plan.keeps_sample ? arena.take<float4>(pairs * plan.sample_tiles * kRowTile / 4)
                                     : nullptr;
    } else {
      tables.tiles = arena.take<int>(count * plan.max_tiles);
      tables.costs = arena.take<float>(count * plan.max_tiles * kRowTile);
      tables.minima = arena.take<float>(count * plan.max_tiles * kTileWarps);
    }
    bytes = std::max(arena.bytes(), early.bytes());
  }
};

// Calls body(i), in some thread of the block, for each of the values that is within the threshold.
// Few are, so a thread first finds all of its own among the next 32.
template <class Body>
__device__ void for_each_within(const float* values, int count, float threshold, Body body) {
  for (int first = threadIdx.x; first < count; first += 32 * blockDim.x) {
    uint32_t within = 0;
    const int mine = min(32, ceil_div(count - first, blockDim.x));
#pragma unroll 8
    for (int j = 0; j < mine; ++j)
      within |= uint32_t{values[first + j * blockDim.x] <= threshold} << j;
    for (; within != 0; within &= within - 1) body(first + (__ffs(within) - 1) * blockDim.x);
  }
}

// The v of a pair.
class QueryResidual {
 public:
  __device__ QueryResidual(const Quantiser& quantiser, const ListWork& work, int query, int list)
      : shrink(work.shrinks[query]),
        centred(quantiser.space.metric != Metric::inner_product),
        point_(work.points + int64_t{query} * quantiser.space.columns),
        centre_(quantiser.centres + int64_t{list} * quantiser.space.columns),
        factor_(shrink * quantiser.gain) {}

  // N columns from `first`, a multiple of N, and the centre's.
  template <int N>
  __device__ void load(int first, float (&values)[N], float (&centre)[N]) const {
    using Some = Vector<float, N>;
    const Some a = *reinterpret_cast<const Some*>(point_ + first);
    const Some b = *reinterpret_cast<const Some*>(centre_ + first);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      centre[i] = b.at[i], values[i] = (a.at[i] - (centred ? b.at[i] : 0)) * factor_;
    }
  }

  const float shrink;
  const bool centred;

 private:
  const float *point_, *centre_;
  float factor_;
};

// list_probes.cu fills work.runs, work.probes and work.shrinks; list_tables.cu
// work.tables; and list_tiles.cu work.passing.
void choose_probes(const ListSearch& job, const ListWork& work, const ListPlan& plan,
                   Stream stream);
void scan_by_tables(const ListSearch& job, const ListWork& work, const ListPlan& plan,
                    Stream stream);
void scan_by_tiles(const ListSearch& job, const ListWork& work, const ListPlan& plan,
                   Stream stream);

}  // namespace gpuknn
