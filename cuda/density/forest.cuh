// The memory of a Forest, and what its kernels share. forest.cu describes a round.
#pragma once

#include "core/sort.cuh"
#include "density/api.h"

namespace gpuknn {

using Key = unsigned long long;  // as the atomics want it
constexpr Key kNoKey = ~Key{0};

// Weights are not negative, so their bits sort as they do.
__device__ inline Key key_of(double weight) { return __double_as_longlong(fabs(weight)); }

struct ForestCounts {
  int n_edges;  // The rest begin each round as zeros.
  int n_trees, n_members, n_listed;
  Key largest;  // a size, and then a tree
};

struct ForestMemory : Forest {
  ForestCounts* counts;
  // For each row. Its known edges are a column of these two, and the last is from a search.
  int* neighbours;  // -1 for none
  double* distances;
  double* cores;
  double* bounds;  // no other edge out of its tree is lighter
  int* parents;    // of a union-find whose roots are its lowest rows
  int* ranks;      // in its tree, in no order
  // For each tree.
  int *sizes, *starts;
  int* waits;            // whether it leaves this round's choice to the others
  Key *lightest, *ends;  // of its lightest known edge: the weight, and the lower and higher row
  size_t bytes;

  explicit ForestMemory(const Forest& forest) : Forest(forest) {
    Arena arena(memory);
    const size_t n = count;
    counts = arena.take<ForestCounts>(1);
    neighbours = arena.take<int>(n * (degree + 1));
    distances = arena.take<double>(n * (degree + 1));
    for (double** array : {&cores, &bounds}) *array = arena.take<double>(n);
    for (int** array : {&parents, &ranks, &sizes, &starts, &waits}) *array = arena.take<int>(n);
    for (Key** array : {&lightest, &ends}) *array = arena.take<Key>(n);
    bytes = arena.bytes();
  }

  __device__ int64_t edge_of(int row, int column) const { return int64_t{column} * count + row; }

  __device__ bool is_outside(int row, int other) const {
    return trees[other] != kNoTree && trees[other] != trees[row];
  }

  __device__ double weight_of(int row, int other, double distance) const {
    return fmax(distance, fmax(cores[row], cores[other]));
  }

  // The weight that a search from this row has to beat.
  __device__ double weight_to_beat(int row) const {
    const Key key = lightest[trees[row]];
    return key == kNoKey ? limit : fmin(limit, __longlong_as_double(key));
  }

  // Records a search's edge, if it found one, and that no other is lighter than `bound`. The edge
  // that this replaces was no lighter than the row's bound, or the row would not have been listed.
  __device__ void learn(int row, Entry<double> found, double bound) const {
    if (found.row != INT_MAX) {
      neighbours[edge_of(row, degree)] = found.row;
      distances[edge_of(row, degree)] = found.value;
    }
    bounds[row] = fmax(bounds[row], bound);
  }
};

// One row's entries in some Neighbourhoods.
struct Neighbourhood {
  int row, size;
  const double* distances;
  const int64_t* indices;

  __device__ Neighbourhood(const Neighbourhoods& all, int64_t i)
      : row(all.rows ? all.rows[i] : all.first + static_cast<int>(i)) {
    const int64_t start = all.starts ? all.starts[i] : i * all.size;
    size = all.starts ? static_cast<int>(all.starts[i + 1] - start) : all.size;
    distances = all.distances + start;
    indices = all.indices ? all.indices + start : nullptr;
  }

  __device__ int other(int i) const { return indices ? static_cast<int>(indices[i]) : i; }
};

}  // namespace gpuknn
