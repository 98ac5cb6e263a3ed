// Scans lists for a few queries, by lookup tables.
//
// A block takes a pair and up to four tiles of its list, with a thread for each row. The codec
// sums v.r in float, as a rule from a table in shared memory.
#include "ivf/api.h"
#include "ivf/list_work.cuh"

namespace gpuknn {
namespace {

constexpr int kMaxThreads = 1024;

template <class Codec>
__device__ __forceinline__ void scan_piece(const Quantiser& quantiser, const Coding& coding,
                                           const InvertedLists& lists, const ListWork& work,
                                           const ListPlan& plan, TileMask mask, int query,
                                           Entry<float> probe) {
  __shared__ __align__(16) float table[kTableSize];
  __shared__ int place;
  const int first_tile = lists.first_tiles[probe.row] + blockIdx.x % plan.pieces * plan.block_tiles;
  const int n_tiles = min(plan.block_tiles, lists.first_tiles[probe.row + 1] - first_tile);
  if (n_tiles <= 0) return;
  const int mine = threadIdx.x / kRowTile, tile = first_tile + min(mine, n_tiles - 1);
  const int start = lists.tile_starts[tile], height = lists.tile_starts[tile + 1] - start;
  const int taken = threadIdx.x == 0 ? atomicAdd(work.tables.used + query, n_tiles) : 0;

  const bool stored = mine < n_tiles && threadIdx.x % kRowTile < height &&
                      mask.from(tile * kRowTile + threadIdx.x % kRowTile) & 1;
  const RowWords words{lists.words + int64_t{start} * coding.words + threadIdx.x % kRowTile, height,
                       0};
  const ListedRow row{words, lists.vectors, lists.ids + start + threadIdx.x % kRowTile, probe.row};
  const float norm = stored ? row.norm(coding) : kInfinity<float>;
  const QueryResidual residual(quantiser, work, query, probe.row);
  const float product = Codec::dot(quantiser, coding, residual, row, stored, table);
  const float offset = probe.value * (residual.shrink * quantiser.gain) * quantiser.gain /
                       (residual.centred ? 2 : 1);
  const float cost = offset + fmaf(residual.shrink / 2, norm, -product);

  if (threadIdx.x == 0) place = taken;
  __syncthreads();
  if (mine >= n_tiles) return;
  const int64_t at = int64_t{query} * plan.max_tiles + place;
  const float lowest = team_min(cost);
  work.tables.costs[at * kRowTile + threadIdx.x] = cost;
  if (threadIdx.x % kWarp == 0) work.tables.minima[at * kTileWarps + threadIdx.x / kWarp] = lowest;
  if (threadIdx.x % kRowTile == 0) work.tables.tiles[at + mine] = tile;
}

// A query with more than n_probes gives its blocks several pairs each.
template <class Codec>
__global__ __launch_bounds__(kMaxThreads, 1) void table_kernel(Quantiser quantiser, Coding coding,
                                                               InvertedLists lists, ListWork work,
                                                               ListPlan plan, TileMask mask) {
  follow_earlier_kernel();
  const int pair = blockIdx.x / plan.pieces, query = pair / plan.n_probes;
  const int count = work.runs[query].count;
  for (int i = pair % plan.n_probes; i < count; i += plan.n_probes) {
    scan_piece<Codec>(quantiser, coding, lists, work, plan, mask, query,
                      work.probes[query * plan.max_probes + i]);
  }
}

}  // namespace

void scan_by_tables(const ListSearch& job, const ListWork& work, const ListPlan& plan,
                    Stream stream) {
  with_codec(job.quantiser, [&](auto codec) {
    const Grid grid{int64_t{work.n_queries} * plan.n_probes * plan.pieces,
                    codec.kBuildsTables ? kMaxThreads : plan.block_tiles * kRowTile};
    launch<table_kernel<decltype(codec)>>(early(grid), stream, job.quantiser,
                                          coding_of(job.quantiser), job.lists, work, plan,
                                          TileMask(job.mask));
  });
}

}  // namespace gpuknn
