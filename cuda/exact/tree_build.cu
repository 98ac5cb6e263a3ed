// Builds the tree of tree.cuh.
//
// The k-d order comes from sorting aligned segments, whose length halves from all the rows down to
// two leaves, each along its own widest feature. It depends on ranks alone, so offsets, outliers
// and uneven density do it no harm.
#include "core/matrix.cuh"
#include "core/sort.cuh"
#include "exact/api.h"
#include "exact/tree.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;
constexpr int kSortThreads = 512;
constexpr int kSortTile = 2048;  // the entries that a block sorts in shared memory

// Every warp of a segment finds the same widest feature, from the same 32 rows of it.
template <class Real>
__global__ void keys_kernel(Matrix rows, int64_t segment, const int* order, Entry<float>* entries) {
  const int64_t i = global_thread();
  const int64_t start = i / segment * segment;
  if (start >= rows.count) return;
  const auto row_at = [&](int64_t at) { return segment >= rows.count ? int(at) : order[at]; };
  const int64_t length = min(segment, rows.count - start);
  const Row<Real> sample(rows, row_at(start + threadIdx.x % kWarp * length / kWarp));
  int axis = 0;
  Real widest = 0, origin = 0;
  for (int feature = 0; feature < rows.width; ++feature) {
    const Real low = team_min(sample[feature]), extent = team_max(sample[feature]) - low;
    if (extent > widest) axis = feature, widest = extent, origin = low;
  }
  if (i >= rows.count) return;
  const int row = row_at(i);
  Real key = Row<Real>(rows, row)[axis];
  if (sizeof(Real) == 8 && widest > 0) key = (key - origin) / fmin(widest, kMaxFinite<Real>);
  entries[i] = {static_cast<float>(key), row};
}

// The stages of the sorting network that stay within a tile. They end every merge, so they also
// publish the order.
__global__ __launch_bounds__(kSortThreads) void sort_tiles_kernel(Entry<float>* entries, int count,
                                                                  int segment, bool only_merge,
                                                                  int* order) {
  __shared__ Entry<float> tile[kSortTile];
  const int first = blockIdx.x * kSortTile, size = min(kSortTile, count - first);
  for (int i = threadIdx.x; i < size; i += blockDim.x) tile[i] = entries[first + i];
  __syncthreads();
  only_merge ? block_merge(tile, size, kSortTile / 2, false) : block_sort(tile, size, segment);
  for (int i = threadIdx.x; i < size; i += blockDim.x) {
    entries[first + i] = tile[i];
    order[first + i] = tile[i].row;
  }
}

__global__ void sort_stage_kernel(Entry<float>* entries, int64_t count, int64_t stride,
                                  bool mirror) {
  compare_and_swap(entries, count, global_thread(), stride, mirror);
}

void sort_segments(Entry<float>* entries, int count, int64_t segment, int* order, Stream stream) {
  const Grid tiles{ceil_div(count, kSortTile), kSortThreads};
  const int within = static_cast<int>(std::min<int64_t>(segment, kSortTile));
  launch<sort_tiles_kernel>(tiles, stream, entries, count, within, false, order);
  for (int64_t half = kSortTile; half < segment; half *= 2) {
    for (int64_t stride = half; stride >= kSortTile; stride /= 2) {
      launch<sort_stage_kernel>(grid_for((count + stride) / 2 + 1, kThreads), stream, entries,
                                int64_t{count}, stride, stride == half);
    }
    launch<sort_tiles_kernel>(tiles, stream, entries, count, within, true, order);
  }
}

template <class Real>
__device__ Real* corner(const Matrix& corners, int64_t node) {
  return static_cast<Real*>(const_cast<void*>(corners.data)) + node * kTreeWidth;
}

template <class Real>
__global__ void points_kernel(Matrix rows, Level points) {
  const int64_t i = global_thread();
  if (i >= rows.count) return;
  Real values[kTreeWidth];
  Row<Real>(rows, points.first_row[i]).load(values, 0);
  for (int f = 0; f < kTreeWidth; ++f) corner<Real>(points.low, i)[f] = values[f];
}

// A warp for each node above.
template <class Real>
__global__ void boxes_kernel(Level below, Level above) {
  const int64_t node = global_thread() / kWarp;
  if (node >= above.low.count) return;
  const int64_t child = min(global_thread(), int64_t{below.low.count - 1});
  const bool writes = threadIdx.x % kWarp == 0;
  for (int f = 0; f < kTreeWidth; ++f) {
    const Real low = team_min(corner<Real>(below.low, child)[f]);
    const Real high = team_max(corner<Real>(below.high, child)[f]);
    if (writes) corner<Real>(above.low, node)[f] = low, corner<Real>(above.high, node)[f] = high;
  }
  const int first_row = team_min(below.first_row[child]);
  if (writes) above.first_row[node] = first_row;
}

__global__ void hide_kernel(Level from, Level to, const bool* chosen) {
  if (global_thread() >= from.low.count) return;
  const int row = from.first_row[global_thread()];
  to.first_row[global_thread()] = chosen[row] ? row : INT_MAX;
}

void fill_boxes(const Tree& tree, Stream stream) {
  with_real(tree.levels[0].low.type, [&](auto real) {
    for (int i = 0; i < tree.top; ++i) {
      launch<boxes_kernel<decltype(real)>>(grid_for(tree.levels[i].low.count, kThreads), stream,
                                           tree.levels[i], tree.levels[i + 1]);
    }
  });
}

}  // namespace

size_t tree_bytes(Matrix rows) { return Tree(nullptr, rows).bytes; }

size_t build_tree_bytes(Matrix rows) { return rows.count * sizeof(Entry<float>); }

void build_tree(Matrix rows, void* memory, void* workspace, Stream stream) {
  const Tree tree(memory, rows);
  auto* const entries = static_cast<Entry<float>*>(workspace);
  int* const order = tree.levels[0].first_row;
  int64_t segment = 2 * kWarp;
  while (segment < rows.count) segment *= 2;

  with_real(rows.type, [&](auto real) {
    using Real = decltype(real);
    for (; segment > kWarp; segment /= 2) {
      launch<keys_kernel<Real>>(grid_for(rows.count, kThreads), stream, rows, segment, order,
                                entries);
      sort_segments(entries, rows.count, segment, order, stream);
    }
    launch<points_kernel<Real>>(grid_for(rows.count, kThreads), stream, rows, tree.levels[0]);
  });
  fill_boxes(tree, stream);
}

void mask_tree(Matrix rows, const void* memory, const bool* chosen, void* copy, Stream stream) {
  const Tree tree(copy, rows);
  const Level from = Tree(const_cast<void*>(memory), rows).levels[0], to = tree.levels[0];
  const size_t point_bytes = kTreeWidth * real_size(rows.type);
  copy_bytes(from.low.data, const_cast<void*>(to.low.data), rows.count * point_bytes, stream);
  launch<hide_kernel>(grid_for(rows.count, kThreads), stream, from, to, chosen);
  fill_boxes(tree, stream);
}

}  // namespace gpuknn
