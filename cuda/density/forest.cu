// Boruvka's method on edges that are mostly not stored.
//
// Each row knows the edges to its nearest rows, and a lower bound on its others. In a round:
//
//   1. Each known edge between two trees is offered to both, and a tree keeps the lightest.
//   2. The rows whose bound is under that weight are listed, and search outside their tree. That
//      gives each one more edge and a higher bound, and is repeated until none is listed.
//   3. Each tree joins the one at the end of its lightest edge.
//
// Both trees of an edge see it, and equal weights go by their rows, so the chosen edges make no
// circle. No result depends on the order of the atomics.
#include "density/forest.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxLearningThreads = 1024;
// A tree that is so many times the size of its nearest one leaves the search to that.
constexpr int kWaitingRatio = 4;

// Other threads change parents meanwhile, but only to lower rows of the same tree.
__device__ int find_root(volatile int* parents, int row) {
  for (int parent = parents[row]; parent != row;) {
    const int above = parents[parent];
    if (above != parent) parents[row] = above;
    row = parent, parent = above;
  }
  return row;
}

// Returns whether this thread joined them.
__device__ bool unite(int* parents, int a, int b) {
  while ((a = find_root(parents, a)) != (b = find_root(parents, b))) {
    if (atomicCAS(parents + max(a, b), max(a, b), min(a, b)) == max(a, b)) return true;
  }
  return false;
}

__global__ void plant_kernel(ForestMemory forest, Neighbourhoods nearest, int rank, double factor) {
  if (global_thread() >= nearest.count) return;
  const Neighbourhood near(nearest, global_thread());
  const int row = near.row;
  for (int i = 0; i <= forest.degree; ++i) {
    const bool is_kept = i < forest.degree;
    forest.neighbours[forest.edge_of(row, i)] = is_kept ? near.other(i) : -1;
    forest.distances[forest.edge_of(row, i)] = is_kept ? near.distances[i] : 0;
  }
  const double core = factor == 0 ? 0 : factor * near.distances[rank];
  forest.cores[row] = core;
  forest.bounds[row] = fmax(core, near.distances[forest.degree - 1]);
  forest.parents[row] = row;
  if (row == 0) forest.counts->n_edges = 0;
}

// Most rows soon share a tree, so the lanes that agree with the first make one atomic.
__global__ void flatten_kernel(ForestMemory forest) {
  const int row = static_cast<int>(global_thread());
  const bool takes_part = row < forest.count && forest.parents[row] != kNoTree;
  const int tree = takes_part ? find_root(forest.parents, row) : kNoTree;
  const unsigned members = __ballot_sync(kAllLanes, takes_part);
  const int common = __shfl_sync(kAllLanes, tree, max(0, __ffs(members) - 1));
  int rank = claim_slot(forest.sizes + max(common, 0), takes_part && tree == common);
  if (takes_part && tree != common) rank = atomicAdd(forest.sizes + tree, 1);
  if (row < forest.count) forest.trees[row] = tree, forest.ranks[row] = rank;
}

__global__ void begin_round_kernel(ForestMemory forest) {
  const int tree = static_cast<int>(global_thread());
  const int size = tree < forest.count ? forest.sizes[tree] : 0;
  claim_slot(&forest.counts->n_trees, size > 0);
  const int end = warp_inclusive_sum(size);
  const Key largest = team_max(Key(size) << 32 | tree);
  int start = 0;
  if (threadIdx.x % kWarp == kWarp - 1 && end > 0) {
    start = atomicAdd(&forest.counts->n_members, end);
    atomicMax(&forest.counts->largest, largest);
  }
  start = __shfl_sync(kAllLanes, start, kWarp - 1) + end - size;
  if (size == 0) return;
  forest.starts[tree] = start, forest.waits[tree] = false;
  forest.lightest[tree] = forest.ends[tree] = kNoKey;
}

// Calls body(row, other, weight) for this thread's edge, if it may join two trees.
template <class Body>
__device__ void with_edge(const ForestMemory& forest, int first_column, Body body) {
  const int64_t edge = forest.edge_of(0, first_column) + global_thread();
  if (edge >= forest.edge_of(0, forest.degree + 1)) return;
  const int row = static_cast<int>(edge % forest.count), other = forest.neighbours[edge];
  if (other < 0 || forest.trees[row] == kNoTree || !forest.is_outside(row, other)) return;
  const double weight = forest.weight_of(row, other, forest.distances[edge]);
  if (weight <= forest.limit) body(row, other, weight);
}

__device__ bool lower_to(Key* lowest, Key key) {
  return key < __ldcg(lowest) && key < atomicMin(lowest, key);
}

__global__ void offer_weights_kernel(ForestMemory forest, int first_column) {
  with_edge(forest, first_column, [&](int row, int other, double weight) {
    for (const int tree : {forest.trees[row], forest.trees[other]}) {
      if (lower_to(forest.lightest + tree, forest.takes_any ? 0 : key_of(weight)))
        forest.ends[tree] = kNoKey;
    }
  });
}

__global__ void offer_ends_kernel(ForestMemory forest, int first_column) {
  with_edge(forest, first_column, [&](int row, int other, double weight) {
    for (const int tree : {forest.trees[row], forest.trees[other]}) {
      if (forest.lightest[tree] == key_of(weight))
        lower_to(forest.ends + tree, Key(min(row, other)) << 32 | max(row, other));
    }
  });
}

__device__ bool should_wait(const ForestMemory& forest, int tree) {
  if (tree == static_cast<int>(forest.counts->largest)) return true;
  const Key ends = forest.ends[tree];
  if (ends == kNoKey) return false;
  const int smaller = min(forest.sizes[forest.trees[ends >> 32]],
                          forest.sizes[forest.trees[static_cast<int>(ends)]]);
  return forest.sizes[tree] / kWaitingRatio > smaller;
}

__global__ void list_doubtful_kernel(ForestMemory forest, bool is_first, int* list) {
  const int row = static_cast<int>(global_thread());
  const int tree = row < forest.count ? forest.trees[row] : kNoTree;
  bool is_listed = tree != kNoTree && forest.bounds[row] <= forest.limit &&
                   key_of(forest.bounds[row]) < forest.lightest[tree];
  if (is_listed && (is_first ? should_wait(forest, tree) : forest.waits[tree])) {
    if (is_first) forest.waits[tree] = true;
    is_listed = false;
  }
  const int place = claim_slot(&forest.counts->n_listed, is_listed);
  if (is_listed) list[place] = row;
}

// A block for each row.
__global__ __launch_bounds__(kMaxLearningThreads) void learn_kernel(ForestMemory forest,
                                                                    Neighbourhoods found) {
  __shared__ Entry<double> of_warps[kWarp];
  const Neighbourhood near(found, blockIdx.x);
  Entry<double> best = Entry<double>::last();
#pragma unroll 4
  for (int i = threadIdx.x; i < near.size; i += blockDim.x) {
    const int other = near.other(i);
    if (near.distances[i] > best.value || !forest.is_outside(near.row, other)) continue;
    const Entry<double> edge{forest.weight_of(near.row, other, near.distances[i]), other};
    if (edge < best) best = edge;
  }
  best = warp_argmin(best);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = best;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  best = warp_argmin(threadIdx.x < blockDim.x / kWarp ? of_warps[threadIdx.x] : best);
  const double unseen = near.size < forest.count ? near.distances[near.size - 1] : best.value;
  if (threadIdx.x == 0) forest.learn(near.row, best, fmin(best.value, unseen));
}

__global__ void join_any_kernel(ForestMemory forest) {
  with_edge(forest, 0, [&](int row, int other, double) { unite(forest.parents, row, other); });
}

// Of two trees that choose the same edge, one joins them.
__global__ void join_lightest_kernel(ForestMemory forest, Edge* edges) {
  const int tree = static_cast<int>(global_thread());
  const bool chooses = tree < forest.count && forest.trees[tree] == tree && !forest.waits[tree] &&
                       forest.ends[tree] != kNoKey;
  Edge edge{};
  if (chooses) {
    edge = {static_cast<int>(forest.ends[tree] >> 32), static_cast<int>(forest.ends[tree]),
            __longlong_as_double(forest.lightest[tree])};
  }
  const bool joins = chooses && unite(forest.parents, edge.from, edge.to);
  const int place = claim_slot(&forest.counts->n_edges, joins);
  if (joins) edges[place] = edge;
}

Grid each_row(const Forest& forest, int times = 1) {
  return grid_for(int64_t{forest.count} * times, kThreads);
}

}  // namespace

size_t forest_bytes(Forest forest) { return ForestMemory(forest).bytes; }

void plant_rows(Forest forest, Neighbourhoods nearest, int rank, double factor, Stream stream) {
  launch<plant_kernel>(grid_for(nearest.count, kThreads), stream, ForestMemory(forest), nearest,
                       rank, factor);
}

int count_trees(Forest forest, Stream stream) {
  const ForestMemory memory(forest);
  fill_bytes(&memory.counts->n_trees, 0, sizeof(ForestCounts) - sizeof(int), stream);
  fill_bytes(memory.sizes, 0, sizeof(int) * forest.count, stream);
  launch<flatten_kernel>(each_row(forest), stream, memory);
  launch<begin_round_kernel>(each_row(forest), stream, memory);
  return read_count(&memory.counts->n_trees, stream);
}

int list_doubtful(Forest forest, bool is_first, int* list, Stream stream) {
  const ForestMemory memory(forest);
  const int first_column = is_first ? 0 : forest.degree;
  const Grid edges = each_row(forest, forest.degree + 1 - first_column);
  launch<offer_weights_kernel>(edges, stream, memory, first_column);
  if (!forest.takes_any) launch<offer_ends_kernel>(edges, stream, memory, first_column);
  fill_bytes(&memory.counts->n_listed, 0, sizeof(int), stream);
  launch<list_doubtful_kernel>(each_row(forest), stream, memory, is_first, list);
  return read_count(&memory.counts->n_listed, stream);
}

void learn_edges(Forest forest, Neighbourhoods found, Stream stream) {
  const int threads = std::min(round_up(ceil_div(found.size, 8), kWarp), kMaxLearningThreads);
  launch<learn_kernel>({found.count, threads}, stream, ForestMemory(forest), found);
}

void join_trees(Forest forest, Edge* edges, Stream stream) {
  const ForestMemory memory(forest);
  forest.takes_any ? launch<join_any_kernel>(each_row(forest, forest.degree + 1), stream, memory)
                   : launch<join_lightest_kernel>(each_row(forest), stream, memory, edges);
}

}  // namespace gpuknn
