// Decides which rows are DBSCAN's core, and which tree each of the others borders on.
#include "density/forest.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxRuns = 4096;

// A warp for each row.
__global__ void weigh_neighbours_kernel(ForestMemory forest, Neighbourhoods all, Density density,
                                        int* verdicts) {
  if (global_thread() / kWarp >= all.count) return;
  const Neighbourhood near(all, global_thread() / kWarp);
  double total = 0;
  for (int i = threadIdx.x % kWarp; i < near.size; i += kWarp) {
    if (near.distances[i] <= forest.limit)
      total += density.weights ? density.weights[near.other(i)] : 1;
  }
  const bool is_core = team_sum(total) >= density.minimum;
  if (threadIdx.x % kWarp != 0) return;
  const bool has_more =
      !all.starts && near.size < forest.count && near.distances[near.size - 1] <= forest.limit;
  forest.parents[near.row] = is_core ? near.row : kNoTree;
  verdicts[near.row] = has_more && (!is_core || density.has_negative) ? kUndecided : 0;
}

// Unsigned, so that kNoTree comes last.
__device__ unsigned lower_tree(unsigned tree, unsigned other) { return min(tree, other); }

__global__ void find_owners_kernel(ForestMemory forest, int* owners) {
  const int row = static_cast<int>(global_thread());
  if (row >= forest.count) return;
  int owner = forest.trees[row], i = 0;
  if (owner == kNoTree) {
    for (; i < forest.degree && forest.distances[forest.edge_of(row, i)] <= forest.limit; ++i)
      owner = lower_tree(owner, forest.trees[forest.neighbours[forest.edge_of(row, i)]]);
  }
  const bool is_undecided = i == forest.degree && i < forest.count;
  owners[row] = is_undecided ? kUndecided : owner;
  if (is_undecided) atomicAdd(&forest.counts->n_listed, 1);
}

// A warp for each row.
__global__ void settle_owners_kernel(Forest forest, Neighbourhoods all, int* owners) {
  if (global_thread() / kWarp >= all.count) return;
  const Neighbourhood near(all, global_thread() / kWarp);
  auto owner = static_cast<unsigned>(kNoTree);
  for (int i = threadIdx.x % kWarp; i < near.size; i += kWarp)
    owner = lower_tree(owner, forest.trees[near.other(i)]);
  owner = team_min(owner);
  if (threadIdx.x % kWarp == 0) owners[near.row] = owner;
}

// A warp for each run of rows. The first pass counts its trees, and the second numbers them.
__global__ void number_trees_kernel(ForestMemory forest, int length, bool are_counted) {
  const int run = static_cast<int>(global_thread() / kWarp), lane = threadIdx.x % kWarp;
  const int64_t first = int64_t{run} * length, end = min(first + length, int64_t{forest.count});
  if (first >= end) return;
  int before = 0;
  for (int i = lane; are_counted && i < run; i += kWarp) before += forest.starts[i];
  before = team_sum(before);
  for (int64_t row = first + lane; row - lane < end; row += kWarp) {
    const bool is_lowest = row < end && forest.trees[row] == row;
    const unsigned lowest = __ballot_sync(kAllLanes, is_lowest);
    if (is_lowest) forest.ranks[row] = before + __popc(lowest & ((1u << lane) - 1));
    before += __popc(lowest);
  }
  if (!are_counted && lane == 0) forest.starts[run] = before;
}

__global__ void label_kernel(ForestMemory forest, const int* owners, int64_t* labels) {
  const int64_t row = global_thread();
  if (row < forest.count) labels[row] = owners[row] == kNoTree ? -1 : forest.ranks[owners[row]];
}

Grid warp_each(const Neighbourhoods& near) {
  return grid_for(int64_t{near.count} * kWarp, kThreads);
}

}  // namespace

void weigh_neighbours(Forest forest, Neighbourhoods near, Density density, int* verdicts,
                      Stream stream) {
  launch<weigh_neighbours_kernel>(warp_each(near), stream, ForestMemory(forest), near, density,
                                  verdicts);
}

int find_owners(Forest forest, int* owners, Stream stream) {
  const ForestMemory memory(forest);
  fill_bytes(&memory.counts->n_listed, 0, sizeof(int), stream);
  launch<find_owners_kernel>(grid_for(forest.count, kThreads), stream, memory, owners);
  return read_count(&memory.counts->n_listed, stream);
}

void settle_owners(Forest forest, Neighbourhoods near, int* owners, Stream stream) {
  launch<settle_owners_kernel>(warp_each(near), stream, forest, near, owners);
}

void label_rows(Forest forest, const int* owners, int64_t* labels, Stream stream) {
  const ForestMemory memory(forest);
  const int length = round_up(ceil_div(forest.count, kMaxRuns), 2 * kWarp);
  const Grid runs = grid_for(ceil_div(forest.count, length) * kWarp, kThreads);
  for (const bool are_counted : {false, true})
    launch<number_trees_kernel>(runs, stream, memory, length, are_counted);
  launch<label_kernel>(grid_for(forest.count, kThreads), stream, memory, owners, labels);
}

}  // namespace gpuknn
