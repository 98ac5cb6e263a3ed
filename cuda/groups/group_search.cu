// Exact search in which each query has its own group of rows. The steps are those of
// exact/screen.cu, on a screen in which each group has whole tiles.
//
// Queries are first put in the order of their groups. Each group's first query then cuts the
// group's work into items, a span of its tiles against a tile of queries, and takes room for them
// from counters. That order may differ from run to run, which changes no answer.
//
// A small group has no tiles, and the block that finishes a query measures all its rows. So it does
// for a larger one whose answer the screen has not proven, up to a limit.
#include "exact/decide.cuh"
#include "groups/api.h"
#include "groups/group_source.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;
constexpr int kMinimaOfATile = kRowTile / kGroup;

struct Totals {
  int queries, segments, items[2];
};

struct GroupWork {
  ScreenWork screen;
  Totals* totals;  // these two are cleared together
  int* counts;     // of each group's queries
  int *first_queries, *first_slots;
  int *ranks, *order, *slots;
  Owner* owners;  // these two, for each slot, are filled together with bytes that make -1 and NaN
  float* thresholds;
  GroupItem* items[2];  // of the sample, and of the scan
  uint32_t* mask;

  GroupWork(Arena& arena, const Groups& groups, Matrix queries, const GroupPlan& plan)
      : screen(arena, groups.screen, queries, plan.screen),
        totals(arena.take<Totals>(1)),
        counts(arena.take<int>(groups.count)),
        first_queries(arena.take<int>(groups.count)),
        first_slots(arena.take<int>(groups.count)),
        ranks(arena.take<int>(queries.count)),
        order(arena.take<int>(queries.count)),
        slots(arena.take<int>(queries.count)),
        owners(arena.take<Owner>(size_t{1} * plan.max_segments * kQueryTile)),
        thresholds(arena.take<float>(size_t{1} * plan.max_segments * kQueryTile)),
        items{arena.take<GroupItem>(plan.max_items), arena.take<GroupItem>(plan.max_items)},
        mask(arena.take<uint32_t>(groups.screen.rows.count / kWarp)) {}
};

struct Group {
  int number, start, size, first_tile, tiles;

  __device__ Group(const Groups& groups, int number)
      : number(number),
        start(groups.starts[number]),
        size(groups.starts[number + 1] - start),
        first_tile(groups.first_tiles[number]),
        tiles(groups.first_tiles[number + 1] - first_tile) {}

  // That of query i of a view.
  __device__ Group(const GroupedJob& job, int i)
      : Group(job.groups, job.wanted[row_number(job.queries, i)]) {}

  // A tile of the sample costs about as much as a listed row, so there are as many of each.
  __device__ int sampled(const ScreenPlan& plan) const {
    const int best = static_cast<int>(sqrtf(static_cast<float>(plan.rank) * tiles)) + 1;
    return min(min(tiles, plan.sample_tiles), best);
  }
};

// A block for each tile, and a thread for each row. Rows follow in steps of the golden ratio.
__global__ __launch_bounds__(kRowTile) void lay_out_kernel(Groups groups, const int* tile_groups,
                                                           int* ids) {
  const Group group(groups, tile_groups[blockIdx.x]);
  int stride = static_cast<int>(group.size * 0.6180339887);
  for (;; ++stride) {
    int divisor = group.size;
    for (int rest = stride; rest > 0;) {
      const int next = divisor % rest;
      divisor = rest, rest = next;
    }
    if (divisor == 1) break;
  }
  const int64_t place = global_thread() - int64_t{group.first_tile} * kRowTile;
  ids[global_thread()] = row_number(groups.members, group.start + place * stride % group.size);
}

__global__ void rank_kernel(GroupedJob job, GroupWork work) {
  if (global_thread() >= job.queries.count) return;
  const int group = job.wanted[row_number(job.queries, global_thread())];
  work.ranks[global_thread()] = atomicAdd(work.counts + group, 1);
}

// A warp for each query, of which only the first of each group has work.
__global__ __launch_bounds__(kThreads) void items_kernel(GroupedJob job, GroupWork work,
                                                         ScreenPlan plan) {
  follow_earlier_kernel();
  const int64_t query = global_thread() / kWarp;
  if (query >= job.queries.count || work.ranks[query] != 0) return;
  const Group group(job, query);
  const int lane = threadIdx.x % kWarp, count = work.counts[group.number];
  const auto claim = [&](int* total, int size) {
    return __shfl_sync(kAllLanes, lane == 0 ? atomicAdd(total, size) : 0, 0);
  };
  const int first = claim(&work.totals->queries, count), start = first / kQueryTile * kQueryTile;
  const int segments = group.tiles ? ceil_div(first + count - start, kQueryTile) : 0;
  const int first_slot = claim(&work.totals->segments, segments) * kQueryTile;
  if (lane == 0) {
    work.first_queries[group.number] = first;
    work.first_slots[group.number] = first_slot + first - start;
  }
#pragma unroll
  for (int pass = 0; pass < 2; ++pass) {
    const int tiles = pass ? group.tiles : group.sampled(plan);
    const int spans = ceil_div(tiles, pass ? plan.scan.span : plan.sample.span);
    GroupItem* const items = work.items[pass] + claim(&work.totals->items[pass], spans * segments);
    const auto tile_at = [&](int64_t span) {
      return group.first_tile + static_cast<int>(tiles * span / spans);
    };
    // Neighbouring items share their rows, and run at one time.
    for (int i = lane; i < spans * segments; i += kWarp) {
      const int span = i / segments, offset = i % segments * kQueryTile;
      items[i] = {{start + offset, kQueryTile, tile_at(span), tile_at(span + 1)},
                  first_slot + offset,
                  group.number,
                  offset == 0};
    }
  }
}

__global__ void order_kernel(GroupedJob job, GroupWork work) {
  follow_earlier_kernel();
  if (global_thread() >= job.queries.count) return;
  const Group group(job, global_thread());
  const int rank = work.ranks[global_thread()], place = work.first_queries[group.number] + rank;
  work.order[place] = row_number(job.queries, global_thread());
  if (group.tiles == 0) return;
  const int slot = work.slots[place] = work.first_slots[group.number] + rank;
  work.owners[slot] = {place, 0};
}

// Writes the TileMask of the tiles that are scanned: a thread for each bit.
__global__ __launch_bounds__(kRowTile) void group_mask_kernel(GroupedJob job, GroupWork work) {
  follow_earlier_kernel();
  for (int i = blockIdx.x; i < work.totals->items[1]; i += gridDim.x) {
    const GroupItem item = work.items[1][i];
    if (!item.is_first) continue;
    const Group group(job.groups, item.group);
    for (int tile = item.first_tile; tile < item.last_tile; ++tile) {
      const int position = tile * kRowTile + TileMask::row_of(threadIdx.x);
      const bool is_allowed =
          position - group.first_tile * kRowTile < group.size &&
          (!job.chosen || job.chosen[row_number(job.groups.screen.rows, position)]);
      const uint32_t bits = __ballot_sync(kAllLanes, is_allowed);
      if (threadIdx.x % kWarp == 0) work.mask[(tile * kRowTile + threadIdx.x) / kWarp] = bits;
    }
  }
}

__global__ __launch_bounds__(kMaxDecidingThreads) void group_threshold_kernel(GroupedJob job,
                                                                              GroupWork work,
                                                                              ScreenPlan plan) {
  follow_earlier_kernel();
  const Group group(job, blockIdx.x);
  if (group.tiles == 0) return;
  // StoreMinima wraps tiles round by their own numbers.
  const int all = work.screen.minima_per_query;
  const int first = group.first_tile % plan.sample_tiles * kMinimaOfATile;
  const float* const minima = work.screen.minima + int64_t{blockIdx.x} * all;
  set_threshold(work.screen, screen_steps(job.queries.width), plan,
                group.sampled(plan) * kMinimaOfATile,
                [&](int i) { return minima[first + i - (first + i < all ? 0 : all)]; });
  if (threadIdx.x == 0)
    work.thresholds[work.slots[blockIdx.x]] = work.screen.lists.thresholds[blockIdx.x];
}

// Leaves the nearest of a group's allowed rows in `best`, which is empty.
template <class Real>
__device__ void measure_group(BlockTopK<Real>& best, const Row<Real>& query, const GroupedJob& job,
                              const Group& group) {
  __shared__ Entry<Real> waiting[kMaxDecidingThreads];
  __shared__ int tail;
  if (threadIdx.x == 0) tail = 0;
  __syncthreads();
  for (int first = 0, measured = 0; first < group.size; first += blockDim.x) {
    const int i = first + threadIdx.x;
    const int row = i < group.size ? row_number(job.groups.members, group.start + i) : -1;
    const bool is_allowed = row >= 0 && (!job.chosen || job.chosen[row]);
    if (is_allowed) waiting[atomicAdd(&tail, 1) - measured].row = row;
    const int count = __syncthreads_count(is_allowed);
    if (count == 0) continue;
    measure_entries(waiting, count, job.groups.screen.metric, query, job.groups.members);
    best.offer(threadIdx.x < count, waiting[min(int(threadIdx.x), count - 1)]);
    measured += count;
  }
  best.settle();
}

template <class Real>
__global__ __launch_bounds__(kMaxDecidingThreads) void group_finish_kernel(GroupedJob job,
                                                                           ScreenWork work,
                                                                           GroupPlan plan,
                                                                           Status* status) {
  follow_earlier_kernel();
  const int number = row_number(job.queries, blockIdx.x), k = job.answers.k;
  const Group group(job, blockIdx.x);
  const Row<Real> query(job.queries, number);
  if (group.tiles > 0) {
    BlockTopK<Real> best(k, plan.screen.finish, work.spilled);
    if (decide(best, k, query, job.groups.screen, work, false))
      return best.write(job.answers, number);
  }
  if (group.size > plan.max_measured) return leave_unanswered(job.answers, number, status);
  BlockTopK<Real> best(k, plan.screen.finish, work.spilled);
  measure_group(best, query, job, group);
  best.write(job.answers, number);
  for (int i = best.size() + threadIdx.x; i < k; i += blockDim.x) {
    static_cast<Real*>(job.answers.distances)[int64_t{number} * k + i] = kInfinity<Real>;
    job.answers.indices[int64_t{number} * k + i] = job.padding;
  }
}

// Puts the job's queries in order, and fills their lists.
void screen_groups(GroupedJob& job, const GroupWork& work, const GroupPlan& whole, Stream stream) {
  const ScreenPlan& plan = whole.screen;
  const Screen& screen = job.groups.screen;
  const auto fill_until = [&](void* first, int value, const void* end) {
    fill_bytes(first, value, static_cast<const char*>(end) - static_cast<char*>(first), stream);
  };
  fill_until(work.totals, 0, work.first_queries);
  fill_until(work.owners, 0xff, work.items[0]);
  const int count = job.queries.count, n_slots = whole.max_segments * kQueryTile;
  launch<rank_kernel>(grid_for(count, kThreads), stream, job, work);
  launch<items_kernel>(early(grid_for(int64_t{count} * kWarp, kThreads)), stream, job, work, plan);
  launch<order_kernel>(early(grid_for(count, kThreads)), stream, job, work);
  launch<group_mask_kernel>(early({std::min(whole.max_items, 8 * plan.scan.blocks), kRowTile}),
                            stream, job, work);
  job.queries.ids = work.order, job.queries.first = 0;
  pack_for(screen, job.queries, plan.caution, work.screen.queries, stream);

  const auto of_pass = [&](int pass) {
    return GroupProduct{
        product_of(screen, ScreenMemory(screen), work.screen.queries, screen.rows.count, plan.scan),
        work.items[pass], work.totals->items + pass};
  };
  run_tile_loop<StoreMinima>(of_pass(0), plan.sample,
                             {work.screen.minima, n_slots, plan.sample_tiles,
                              work.screen.minima_per_query, true, work.mask, work.owners},
                             stream);
  launch<group_threshold_kernel>(early(select_grid<float>(count, plan.threshold)), stream, job,
                                 work, plan);
  CandidateLists lists = work.screen.lists;
  lists.thresholds = work.thresholds, lists.owners = work.owners;
  lists.queries = n_slots, lists.mask = work.mask;
  run_tile_loop<AppendPassing>(of_pass(1), plan.scan, lists, stream);
}

}  // namespace

void lay_out_groups(Groups groups, const int* tile_groups, int* ids, Stream stream) {
  launch<lay_out_kernel>({groups.screen.rows.count / kRowTile, kRowTile}, stream, groups,
                         tile_groups, ids);
}

size_t search_groups_bytes(Groups groups, Matrix queries, GroupPlan plan) {
  Arena arena(nullptr);
  GroupWork(arena, groups, queries, plan);
  return arena.bytes();
}

void search_groups(GroupedJob job, GroupPlan plan, void* workspace, Status* status, Stream stream) {
  Arena arena(workspace);
  const GroupWork work(arena, job.groups, job.queries, plan);
  if (plan.max_items > 0) screen_groups(job, work, plan, stream);
  with_real(job.queries.type, [&](auto real) {
    using Real = decltype(real);
    launch<group_finish_kernel<Real>>(
        early(select_grid<Real>(job.queries.count, plan.screen.finish)), stream, job, work.screen,
        plan, status);
  });
}

}  // namespace gpuknn
