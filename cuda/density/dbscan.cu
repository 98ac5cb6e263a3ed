// Decides which rows are DBSCAN's core, and which tree each of the others borders on.
#include "density/forest.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;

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
  owners[row] = i == forest.degree && i < forest.count ? kUndecided : owner;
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

Grid warp_each(const Neighbourhoods& near) {
  return grid_for(int64_t{near.count} * kWarp, kThreads);
}

}  // namespace

void weigh_neighbours(Forest forest, Neighbourhoods near, Density density, int* verdicts,
                      Stream stream) {
  launch<weigh_neighbours_kernel>(warp_each(near), stream, ForestMemory(forest), near, density,
                                  verdicts);
}

void find_owners(Forest forest, int* owners, Stream stream) {
  launch<find_owners_kernel>(grid_for(forest.count, kThreads), stream, ForestMemory(forest),
                             owners);
}

void settle_owners(Forest forest, Neighbourhoods near, int* owners, Stream stream) {
  launch<settle_owners_kernel>(warp_each(near), stream, forest, near, owners);
}

}  // namespace gpuknn
