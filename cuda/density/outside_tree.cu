// Finds a row's lightest edge out of its own tree of the forest, in the spatial tree of
// exact/tree.cuh: a block of one warp for each query.
//
// Each node is tagged with the tree that all its rows are in, if there is one, and with their least
// core. So a search passes over its own tree in whole nodes.
#include "density/forest.cuh"
#include "exact/tree_walk.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;
constexpr int kSeveralTrees = -2;

struct Tags {
  struct OfLevel {
    int* trees;
    double* cores;
  } levels[kMaxLevels];
  size_t bytes;

  Tags(void* base, const Tree& tree) : levels{} {
    Arena arena(base);
    for (int i = 0; i <= tree.top; ++i) {
      const int count = tree.levels[i].low.count;
      levels[i] = {arena.take<int>(count), arena.take<double>(count)};
    }
    bytes = arena.bytes();
  }
};

__global__ void tag_rows_kernel(ForestMemory forest, const int* order, Tags::OfLevel tags) {
  const int64_t i = global_thread();
  if (i >= forest.count) return;
  tags.trees[i] = forest.trees[order[i]], tags.cores[i] = forest.cores[order[i]];
}

// A warp for each node above.
__global__ void tag_nodes_kernel(Tags::OfLevel below, int count, Tags::OfLevel above) {
  const int64_t node = global_thread() / kWarp;
  if (node * kWarp >= count) return;
  const int64_t child = min(global_thread(), int64_t{count - 1});
  const int own = below.trees[child], highest = team_max(own);
  const bool is_mixed =
      __any_sync(kAllLanes, own == kSeveralTrees || (own != kNoTree && own != highest));
  const double core = team_min(below.cores[child]);
  if (threadIdx.x % kWarp != 0) return;
  above.trees[node] = is_mixed ? kSeveralTrees : highest, above.cores[node] = core;
}

__global__ __launch_bounds__(kWarp) void tree_outside_kernel(
    const __grid_constant__ ForestMemory forest, const __grid_constant__ Tree tree,
    const __grid_constant__ Tags tags, Metric metric, Matrix queries) {
  const int row = row_number(queries, blockIdx.x), own = forest.trees[row];
  const double core = forest.cores[row];
  double query[kTreeWidth];
  Row<double>(queries, row).load(query, 0);
  Entry<double> best{forest.weight_to_beat(row), INT_MAX};
  walk_nearest_first<double>(
      tree,
      [&](int level, int node) {
        if (node >= tree.levels[level].low.count) return Entry<double>::last();
        const int tag = tags.levels[level].trees[node];
        if (tag == own || tag == kNoTree) return Entry<double>::last();
        const Entry<double> box = measure_node(tree.levels[level], node, query, metric);
        return Entry<double>{fmax(box.value, fmax(core, tags.levels[level].cores[node])), box.row};
      },
      [&] { return best; },
      [&](bool is_open, Entry<double> edge) {
        if (__any_sync(kAllLanes, is_open)) best = warp_argmin(is_open ? edge : best);
      });
  const bool has_none = best.row == INT_MAX && best.value == forest.limit;
  if (threadIdx.x == 0) forest.learn(row, best, has_none ? kInfinity<double> : best.value);
}

}  // namespace

size_t tree_tags_bytes(Matrix rows) { return Tags(nullptr, Tree(nullptr, rows)).bytes; }

void tag_tree(Forest forest, Matrix rows, void* tree, void* tags, Stream stream) {
  const Tree nodes(tree, rows);
  const Tags to(tags, nodes);
  launch<tag_rows_kernel>(grid_for(rows.count, kThreads), stream, ForestMemory(forest),
                          nodes.levels[0].first_row, to.levels[0]);
  for (int i = 0; i < nodes.top; ++i) {
    const int count = nodes.levels[i].low.count;
    launch<tag_nodes_kernel>(grid_for(count, kThreads), stream, to.levels[i], count,
                             to.levels[i + 1]);
  }
}

void search_tree_outside(Forest forest, Matrix queries, Matrix rows, void* tree, void* tags,
                         Metric metric, Stream stream) {
  const Tree nodes(tree, rows);
  launch<tree_outside_kernel>({queries.count, kWarp}, stream, ForestMemory(forest), nodes,
                              Tags(tags, nodes), metric, queries);
}

}  // namespace gpuknn
