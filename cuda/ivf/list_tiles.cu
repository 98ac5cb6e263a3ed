// Scans lists for many queries, on the tile loop.
//
//   1. Give each pair a slot among those of its list, and cut the lists' work into items.
//   2. Pack each pair's v in fp16, or in int8 for scalar codes. A list's slots make tiles of up to
//   128.
//   3. Tile loop over the first tiles of every probed list: the lowest cost in every 8 rows.
//   4. A block for each query: a threshold that enough of those minima reach.
//   5. Tile loop over the whole lists: list the rows within it.
//
// Where storing a score costs less than computing it again, step 3 keeps them, step 4 lists the
// sample's rows, and step 5 takes only the rest.
#include "core/tile_loop.cuh"
#include "ivf/api.h"
#include "ivf/decoded_stages.cuh"
#include "ivf/in_place_source.cuh"
#include "ivf/list_work.cuh"
#ifndef GPUKNN_EMULATOR
#include "ivf/in_place_source_sm90.cuh"
#include "ivf/scalar_source_sm90.cuh"
#endif

namespace gpuknn {
namespace {

constexpr int kThreads = 256;
constexpr int kScanThreads = 1024;
constexpr int kMaxSelectThreads = 512;

// How a list's work is cut up, in the sample (pass 0) or in the whole scan (pass 1).
struct Cut {
  int slots, query_tiles;
  int first_tile, tiles, spans;

  __device__ Cut(const InvertedLists& lists, const TileWork& work, const ListPlan& plan, int list,
                 int pass)
      : slots(round_up(work.counts[list], kSlotGroup)),
        query_tiles(ceil_div(slots, kQueryTile)),
        first_tile(lists.first_tiles[list]),
        tiles(lists.first_tiles[list + 1] - first_tile) {
    const int sampled = min(tiles, plan.sample_tiles);
    if (pass == 0) tiles = sampled;
    if (pass == 1 && plan.keeps_sample) first_tile += sampled, tiles -= sampled;
    spans = ceil_div(tiles, plan.tiles.span);
  }

  __device__ int items() const { return query_tiles * spans; }
};

// Three blocks, each for one running sum over the lists.
__global__ __launch_bounds__(kScanThreads) void starts_kernel(InvertedLists lists, int n_lists,
                                                              TileWork work, ListPlan plan) {
  follow_earlier_kernel();
  __shared__ int warp_sums[kWarp];
  int* const starts = blockIdx.x == 2 ? work.slot_starts
                      : blockIdx.x    ? work.item_starts[1]
                                      : work.item_starts[0];
  int before = 0;
  for (int first = 0; first <= n_lists; first += kScanThreads) {
    const int list = first + threadIdx.x;
    const Cut cut(lists, work, plan, min(list, n_lists - 1), blockIdx.x);
    const int own = list >= n_lists ? 0 : blockIdx.x == 2 ? cut.slots : cut.items();
    const int sum = warp_inclusive_sum(own);
    __syncthreads();
    if (threadIdx.x % kWarp == kWarp - 1) warp_sums[threadIdx.x / kWarp] = sum;
    __syncthreads();
    const int mine = warp_sums[threadIdx.x % kWarp];
    const int earlier = team_sum(threadIdx.x % kWarp < threadIdx.x / kWarp ? mine : 0);
    if (list <= n_lists) starts[list] = before + earlier + sum - own;
    before += team_sum(mine);
  }
}

// A warp for each query, and for each list.
__global__ __launch_bounds__(kThreads) void assign_kernel(InvertedLists lists, int n_lists,
                                                          ListWork all, ListPlan plan) {
  follow_earlier_kernel();
  const TileWork& work = all.tiles;
  const int lane = threadIdx.x % kWarp;
  if (const int64_t query = global_thread() / kWarp; query < all.n_queries) {
    const PairRun run = all.runs[query];
    for (int pair = run.first + lane; pair < run.first + run.count; pair += kWarp) {
      const int slot = work.slots[pair] += work.slot_starts[all.probes[pair].row];
      work.owners[slot].number = pair, work.slot_queries[slot] = static_cast<int>(query);
    }
  }
  const int64_t list = global_thread() / kWarp;
  if (list >= n_lists) return;
  const int first_slot = work.slot_starts[list];
#pragma unroll
  for (int pass = 0; pass < 2; ++pass) {
    const Cut cut(lists, work, plan, list, pass);
    for (int i = lane; i < cut.items(); i += kWarp) {
      const int slot = i / cut.spans * kQueryTile, span = i % cut.spans;
      const auto tile_at = [&](int j) {
        return cut.first_tile + static_cast<int>(int64_t{cut.tiles} * j / cut.spans);
      };
      const int start = lists.tile_starts[tile_at(span)],
                end = lists.tile_starts[tile_at(span + 1)];
      work.items[pass][work.item_starts[pass][list] + i] = {
          first_slot + slot, tile_at(span), start,
          (end - start) << 8 | min(kQueryTile, cut.slots - slot)};
    }
    for (int i = lane; pass == 0 && i < cut.slots / kSlotGroup; i += kWarp)
      work.group_lists[first_slot / kSlotGroup + i] = list;
  }
}

// Combines the values of the four lanes that share a slot.
template <class Combine>
__device__ float across_slot(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kAllLanes, value, 8));
  return combine(value, __shfl_xor_sync(kAllLanes, value, 16));
}

// Writes -v, and the chunk that multiplies a norm. Returns v.v, or v.centre under inner product.
__device__ __forceinline__ float pack_halves(const QueryResidual& residual, const Coding& coding,
                                             uint4* out, int height) {
  const int lane = threadIdx.x % kWarp / 8;
  float offset = 0;
#pragma unroll 4
  for (int chunk = lane; chunk < coding.chunks; chunk += 4) {
    float values[8], centre[8];
    residual.load(8 * chunk, values, centre);
    Vector<__half> halves;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      halves.at[i] = __float2half_rn(fminf(fmaxf(-values[i], -65504.f), 65504.f));
      offset = fmaf(values[i], residual.centred ? values[i] : centre[i], offset);
    }
    reinterpret_cast<Vector<__half>*>(out)[chunk * height] = halves;
  }
  if (const int chunk = coding.chunks + lane; chunk < 2 * coding.steps()) {
    const float shrink = lane == 0 ? fminf(residual.shrink, 1) : 0;
    out[chunk * height] =
        chunk_of(__float2half_rn(shrink * kHighUnit), __float2half_rn(shrink * kLowUnit));
  }
  return across_slot(offset, [](float a, float b) { return a + b; });
}

// Likewise, writes v as the int8 in which 127 stands for `reach`. If that is a poor guess, or 0, it
// becomes the largest column, and a second pass writes them.
__device__ __forceinline__ float pack_int8(const QueryResidual& residual, const Coding& coding,
                                           bool is_used, float& reach, uint4* out, int height) {
  float offset = 0, largest = 0;
  const auto pass = [&](bool measures, bool writes) {
    const float scale = 127 / fmaxf(reach, 0x1p-100f);
#pragma unroll 2
    for (int chunk = threadIdx.x % kWarp / 8; chunk < coding.chunks; chunk += 4) {
      Vector<uint32_t> words;
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        float values[4], centre[4];
        residual.load(16 * chunk + 4 * word, values, centre);
        words.at[word] = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float rounded = fmaf(fminf(fmaxf(values[i], -reach), reach), scale, 0x1.8p23f);
          words.at[word] |= (__float_as_uint(rounded) & 0xff) << 8 * i;
          if (!measures) continue;
          largest = fmaxf(largest, fabsf(values[i]));
          offset = fmaf(values[i], residual.centred ? values[i] : centre[i], offset);
        }
      }
      if (writes) reinterpret_cast<Vector<uint32_t>*>(out)[chunk * height] = words;
    }
  };
  pass(true, reach > 0 || !is_used);
  largest = across_slot(largest, [](float a, float b) { return fmaxf(a, b); });
  offset = across_slot(offset, [](float a, float b) { return a + b; });
  if (is_used && !(largest < 1.125f * reach && largest > reach / 3))
    reach = largest, pass(false, true);
  return offset;
}

// A warp takes eight slots, four chunks at a time, so that it reads and writes whole cache lines.
template <bool Scalar>
__global__ __launch_bounds__(kThreads) void pack_kernel(Quantiser quantiser, Coding coding,
                                                        InvertedLists lists, ListWork all,
                                                        int sample_tiles) {
  follow_earlier_kernel();
  const TileWork& work = all.tiles;
  const int64_t slot = global_thread() / kWarp * 8 + threadIdx.x % 8;
  if (slot >= work.slot_starts[quantiser.n_lists]) return;
  const int list = work.group_lists[slot / kSlotGroup], lane = threadIdx.x % kWarp / 8;
  const int rank = slot - work.slot_starts[list], count = work.counts[list];
  const int height = min(kQueryTile, round_up(count, kSlotGroup) - rank / kQueryTile * kQueryTile);
  uint4* const out = reinterpret_cast<uint4*>(work.packed) +
                     (slot - rank % kQueryTile) * 2 * coding.steps() + rank % kQueryTile;
  const int pair = rank < count ? work.owners[slot].number : -1;
  const QueryResidual residual(quantiser, all, rank < count ? work.slot_queries[slot] : 0, list);

  float offset;
  if constexpr (Scalar) {
    // Mixed columns are about normal, so they seldom reach past 4 deviations. Few of them stop well
    // short of that, which is worth a second pass only beside fine codes.
    const bool guesses =
        pair >= 0 && residual.centred && (quantiser.space.columns > 256 || coding.bits <= 5);
    const float square = guesses ? fmaxf(all.probes[pair].value, 0) / quantiser.space.columns : 0;
    float reach = 4 * quantiser.gain * sqrtf(square);
    offset = pack_int8(residual, coding, pair >= 0, reach, out, height);
    if (lane == 0) work.factors[slot] = -reach / 127;
  } else {
    offset = pack_halves(residual, coding, out, height);
  }
  if (lane == 0) {
    work.owners[slot] = {
        pair, residual.centred ? offset / residual.shrink / 2 : -offset * quantiser.gain};
    all.passing.thresholds[slot] = std::numeric_limits<float>::quiet_NaN();  // padding keeps this
  }
  // The sample leaves out the minima of tiles that a short list does not have.
  const int first_tile = lists.first_tiles[list];
  for (int tile = lists.first_tiles[list + 1]; pair >= 0 && tile < first_tile + sample_tiles;
       ++tile) {
    float* const minima =
        work.minima + (int64_t{pair} * sample_tiles + tile % sample_tiles) * kTileMinima;
    for (int i = lane; i < kTileMinima; i += 4) minima[i] = kInfinity<float>;
  }
}

// Starts a query's list with the rows of its kept sample that are within the threshold.
__device__ void list_sample(const InvertedLists& lists, const ListWork& all, const ListPlan& plan,
                            PairRun run, float threshold) {
  __shared__ int size;
  const int each = plan.sample_tiles * kTileMinima;
  const int64_t first_pair = run.first;
  Entry<float>* const list = all.passing.entries + int64_t{blockIdx.x} * plan.capacity;
  if (threadIdx.x == 0) size = 0;
  __syncthreads();
  for_each_within(all.tiles.minima + first_pair * each, run.count * each, threshold, [&](int i) {
    const int64_t pair = first_pair + i / each;
    const auto* const kept = reinterpret_cast<const Vector<float>*>(all.tiles.kept) +
                             StoreMinima::kept_scores(first_pair * each + i);
    const Vector<float> scores[2] = {kept[0], kept[4]};
    const float offset = all.tiles.owners[all.tiles.slots[pair]].offset;
    const int first = lists.first_tiles[all.probes[pair].row];
    const int tile = first + (i / kTileMinima + plan.sample_tiles - first % plan.sample_tiles) %
                                 plan.sample_tiles;
#pragma unroll
    for (int j = 0; j < kGroup; ++j) {
      const float cost = scores[j / 4].at[j % 4] + offset;
      if (!(cost <= threshold)) continue;
      const int at = atomicAdd(&size, 1);
      if (at < plan.capacity) list[at] = {cost, tile * kRowTile + StoreMinima::row_of(i, j)};
    }
  });
  __syncthreads();
  if (threadIdx.x == 0) all.passing.sizes[blockIdx.x] = size;
}

__global__ __launch_bounds__(kMaxSelectThreads, 2) void threshold_kernel(InvertedLists lists,
                                                                         ListWork all,
                                                                         ListPlan plan) {
  follow_earlier_kernel();
  const TileWork& work = all.tiles;
  const PairRun run = all.runs[blockIdx.x];
  if (run.count == 0) return;
  const int* const slots = work.slots + run.first;
  const int each = plan.sample_tiles * kTileMinima, count = run.count * each;
  const float* const minima = work.minima + int64_t{run.first} * each;
  BlockTopK<float> best(plan.n_candidates, plan.threshold.select, all.spilled);
  best.bound_by_folds(plan.threshold.folds, count, [&](int i) { return minima[i]; });
  const float threshold = fminf(best.bound().value, kMaxFinite<float>);
  if (plan.keeps_sample) list_sample(lists, all, plan, run, threshold);
  for (int i = threadIdx.x; i < run.count; i += blockDim.x) {
    // Every cost that rounds to the threshold must pass, and no padding row.
    const float offset = work.owners[slots[i]].offset,
                margin = (fabsf(threshold) + fabsf(offset)) * 0x1p-21f;
    all.passing.thresholds[slots[i]] = fminf(threshold - offset + margin, kMaxFinite<float>);
    work.owners[slots[i]].number = blockIdx.x;
  }
}

// Steps 2 to 5.
template <class Source>
void scan_source(Source source, const ListSearch& job, const ListWork& all, const ListPlan& plan,
                 Stream stream) {
  const TileWork& work = all.tiles;
  const auto of_pass = [&](int pass) {
    source.items = work.items[pass];
    source.n_items = work.item_starts[pass] + job.quantiser.n_lists;
    return source;
  };
  launch<pack_kernel<std::is_same_v<Source, ScalarListSource>>>(
      early({ceil_div(work.max_slots, kThreads / 4), kThreads}), stream, job.quantiser,
      source.coding, job.lists, all, plan.sample_tiles);
  run_tile_loop<StoreMinima>(of_pass(0), plan.tiles,
                             {work.minima,
                              work.max_slots,
                              plan.sample_tiles,
                              plan.sample_tiles * kTileMinima,
                              true,
                              {},
                              work.owners,
                              work.kept},
                             stream);
  launch<threshold_kernel>(early(select_grid<float>(all.n_queries, plan.threshold.select)), stream,
                           job.lists, all, plan);
  run_tile_loop<AppendPassing>(of_pass(1), plan.tiles, all.passing, stream);
}

}  // namespace

void scan_by_tiles(const ListSearch& job, const ListWork& all, const ListPlan& plan,
                   Stream stream) {
  const TileWork& work = all.tiles;
  const Coding coding = coding_of(job.quantiser);
  const int n_lists = job.quantiser.n_lists;
  launch<starts_kernel>(early({3, kScanThreads}), stream, job.lists, n_lists, work, plan);
  const int warps = std::max(all.n_queries, n_lists);
  launch<assign_kernel>(early({ceil_div(warps, kThreads / kWarp), kThreads}), stream, job.lists,
                        n_lists, all, plan);
  const ListSource source{work.packed,
                          coding.steps(),
                          nullptr,
                          nullptr,
                          coding,
                          job.lists.words,
                          static_cast<const char*>(job.quantiser.books),
                          plan.code_stages,
                          plan.books_resident,
                          job.mask};
  const auto scan = [&](auto source) { scan_source(source, job, all, plan, stream); };
  if (coding.is_scalar) return scan(ScalarListSource{source, work.factors, plan.tiles.stage_steps});
  if (!job.quantiser.in_place) return scan(source);
  scan(InPlaceListSource{source, job.lists.vectors, job.lists.ids, work.group_lists});
}

}  // namespace gpuknn
