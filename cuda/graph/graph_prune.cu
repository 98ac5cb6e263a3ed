// Improves a k-NN graph by NN-descent, prunes it to a search graph, and adds rows to one. A block
// takes a row.
//
// All need each row's reverse edges. Those are counted, given room, and filled in by atomics, in
// no fixed order; the row's block then selects the first of them, so results are repeatable.
#include "core/distance.cuh"
#include "core/hash.cuh"
#include "core/select.cuh"
#include "graph/api.h"

namespace gpuknn {
namespace {

constexpr int kThreads = 128;
constexpr int kDescentSources = 8;

__device__ int* neighbors_of(const Edges& edges, int64_t row) {
  return edges.data + row * edges.degree;
}

// The reverse of the edges of the rows after the old ones.
struct Reversed {
  unsigned long long* total;
  int* counts;
  unsigned long long* ends;
  Entry<float>* entries;  // (priority, source)
  size_t bytes;

  Reversed(void* base, Edges edges, int n_old = 0) {
    Arena arena(base);
    total = arena.take<unsigned long long>(1);
    counts = arena.take<int>(edges.count);
    ends = arena.take<unsigned long long>(edges.count);
    entries = arena.take<Entry<float>>(size_t{1} * (edges.count - n_old) * edges.degree);
    bytes = arena.bytes();
  }

  static SelectPlan plan(int wanted, int threads) {
    return {threads, 2 * (wanted + threads) + 64, true};
  }

  // Leaves the first of a row's in `best`.
  __device__ void select(BlockTopK<float>& best, int row) const {
    const Entry<float>* const own = entries + (ends[row] - counts[row]);
    best.offer_few(counts[row], [&](int i) { return own[i]; });
    best.settle();
  }
};

// A thread for each edge, which it either counts or fills in.
template <bool Fills>
__global__ __launch_bounds__(kThreads) void reverse_kernel(Edges edges, RowRange rows,
                                                           Reversed reversed) {
  const int lanes = lanes_for(edges.degree);
  const int64_t source = rows.first + team_of(global_thread(), lanes);
  if (source >= rows.first + rows.count) return;
  for (int place = lane_in(lanes); place < edges.degree; place += lanes) {
    const int target = neighbors_of(edges, source)[place];
    if constexpr (Fills) {
      const uint32_t hash =
          (0x9E3779B1u * static_cast<uint32_t>(source) + 0x85EBCA77u * target) >> 22;
      reversed.entries[atomicAdd(reversed.ends + target, 1ull)] = {
          static_cast<float>(place << 10 | hash), static_cast<int>(source)};
    } else {
      atomicAdd(reversed.counts + target, 1);
    }
  }
}

__global__ __launch_bounds__(kThreads) void room_kernel(int count, Reversed reversed) {
  const int64_t row = global_thread();
  const int own = row < count ? reversed.counts[row] : 0;
  const long long sum = warp_inclusive_sum<long long>(own);
  unsigned long long first = threadIdx.x % kWarp == kWarp - 1
                                 ? atomicAdd(reversed.total, static_cast<unsigned long long>(sum))
                                 : 0;
  first = __shfl_sync(kAllLanes, first, kWarp - 1);
  if (row < count) reversed.ends[row] = first + sum - own;
}

template <bool Fills>
void reverse_rows(Edges edges, RowRange rows, const Reversed& reversed, bool begins,
                  Stream stream) {
  if (begins && Fills) {
    launch<room_kernel>(grid_for(edges.count, kThreads), stream, edges.count, reversed);
  } else if (begins) {
    fill_bytes(reversed.total, 0, sizeof *reversed.total, stream);
    fill_bytes(reversed.counts, 0, sizeof(int) * edges.count, stream);
  }
  const Grid grid = grid_for(int64_t{rows.count} * lanes_for(edges.degree), kThreads);
  launch<reverse_kernel<Fills>>(grid, stream, edges, rows, reversed);
}

// The most rows that a round of descent measures for one.
__host__ __device__ int descent_candidates(int degree) {
  return degree + kDescentPlaces + 2 * kDescentSources * kDescentPlaces;
}

// Shared memory: the candidates, then a set of their numbers. Before both, the reverse edges.
template <class Real>
__global__ __launch_bounds__(kThreads) void descend_kernel(Matrix vectors, Metric metric,
                                                           Edges heads, Edges graph, int first_row,
                                                           Reversed reversed, SelectPlan plan,
                                                           int set_bits) {
  __shared__ int reverse_edges[kDescentPlaces], count;
  const int own = first_row + blockIdx.x;
  BlockTopK<float> best(kDescentPlaces, plan, nullptr);
  reversed.select(best, own);
  const int n_reverse = best.size();
  if (threadIdx.x < n_reverse) reverse_edges[threadIdx.x] = best.entries()[threadIdx.x].row;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();

  auto* const candidates = reinterpret_cast<Entry<Real>*>(dynamic_shared());
  int* const set = reinterpret_cast<int*>(candidates + descent_candidates(graph.degree));
  for (int i = threadIdx.x; i < 1 << set_bits; i += kThreads) set[i] = -1;
  __syncthreads();
  const auto add = [&](int row) {
    if (row != own && insert_new(set, set_bits, row)) candidates[atomicAdd(&count, 1)].row = row;
  };
  int* const neighbors = neighbors_of(graph, own);
  for (int i = threadIdx.x; i < graph.degree; i += kThreads) add(neighbors[i]);
  if (threadIdx.x < n_reverse) add(reverse_edges[threadIdx.x]);
  static_assert(kThreads == kDescentSources * kDescentPlaces);
  const int source = threadIdx.x / kDescentPlaces, place = threadIdx.x % kDescentPlaces;
  if (place < heads.degree && source < heads.degree)
    add(neighbors_of(heads, neighbors[source])[place]);
  if (place < heads.degree && source < n_reverse)
    add(neighbors_of(heads, reverse_edges[source])[place]);
  __syncthreads();

  measure_entries(candidates, count, metric, Row<Real>(vectors, own), vectors);
  block_sort(candidates, count, count);
  for (int i = threadIdx.x; i < graph.degree; i += kThreads) neighbors[i] = candidates[i].row;
}

// A hash table of the row's own neighbours makes a count of detours take one look-up for each edge
// of each neighbour. Shared memory: those as chains, the heads of the chains, then the counts. The
// rows of `from` come after those of `old`.
__global__ __launch_bounds__(kThreads) void prune_kernel(Edges old, Edges from, Edges to,
                                                         int first_row, int table_bits) {
  struct alignas(8) Link {
    int row, next;
  };
  const int own = first_row + blockIdx.x;
  Link* const links = reinterpret_cast<Link*>(dynamic_shared());
  int* const heads = reinterpret_cast<int*>(links + from.degree);
  int* const keys = heads + (1 << table_bits);  // detours * 1024 + place
  for (int i = threadIdx.x; i < 1 << table_bits; i += kThreads) heads[i] = -1;
  __syncthreads();
  for (int place = threadIdx.x; place < from.degree; place += kThreads) {
    const int row = neighbors_of(from, own - old.count)[place];
    links[place] = {row, atomicExch(heads + hash_of(row, table_bits), place)};
    keys[place] = place;
  }
  __syncthreads();

  constexpr int kLoads = 4;
  const auto neighbors_at = [&](int row) {
    return row < old.count ? neighbors_of(old, row) : neighbors_of(from, row - old.count);
  };
  for (int via = threadIdx.x / kWarp; via < from.degree - 1; via += kThreads / kWarp) {
    const int* const neighbors = neighbors_at(links[via].row);
    const int length = links[via].row < old.count ? old.degree : from.degree;
    if (const int ahead = via + 2 * kThreads / kWarp;
        ahead < from.degree && threadIdx.x % kWarp * kWarp < length) {
      prefetch_l2(neighbors_at(links[ahead].row) + threadIdx.x % kWarp * kWarp);
    }
    for (int first = threadIdx.x % kWarp; first < length; first += kLoads * kWarp) {
      int rows[kLoads], places[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        rows[i] = first + i * kWarp < length ? neighbors[first + i * kWarp] : -1;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) places[i] = heads[hash_of(rows[i], table_bits)];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        for (int place = places[i]; place >= 0;) {
          const Link link = links[place];
          if (link.row == rows[i] && place > via) atomicAdd(keys + place, 1024);
          place = link.next;
        }
      }
    }
  }
  __syncthreads();

  for (int place = threadIdx.x; place < from.degree; place += kThreads) {
    const int key = keys[place];
    int rank = 0;
#pragma unroll 8
    for (int i = 0; i < from.degree; ++i) rank += keys[i] < key;
    if (rank < to.degree) neighbors_of(to, own)[rank] = links[place].row;
  }
}

// One warp puts reverse edges in the second half of an adjacency list. Shared memory: those, then
// the list.
__global__ __launch_bounds__(kWarp) void merge_kernel(Edges edges, int first_row, Reversed reversed,
                                                      SelectPlan plan) {
  const int own = first_row + blockIdx.x;
  BlockTopK<float> best(edges.degree / 2, plan, nullptr);
  int* const kept = reinterpret_cast<int*>(best.entries() + plan.capacity);
  int* const neighbors = neighbors_of(edges, own);
  for (int i = threadIdx.x; i < edges.degree; i += kWarp) kept[i] = neighbors[i];
  reversed.select(best, own);

  const int half = ceil_div(edges.degree, 2), n_reverse = best.size();
  int size = half;
  // Appends row_at(0) to row_at(count - 1), except those among other_at(0) to other_at(others - 1).
  const auto append = [&](int count, auto row_at, int others, auto other_at) {
    for (int first = 0; first < count; first += kWarp) {
      const int row = row_at(min(first + int(threadIdx.x), count - 1));
      bool is_new = first + threadIdx.x < count;
      for (int i = 0; i < others; ++i) is_new &= other_at(i) != row;
      const unsigned taken = __ballot_sync(kAllLanes, is_new);
      const int place = size + __popc(taken & ((1u << threadIdx.x) - 1));
      if (is_new && place < edges.degree) neighbors[place] = row;
      size += __popc(taken);
    }
  };
  const auto reverse_at = [&](int i) { return best.entries()[i].row; };
  append(n_reverse, reverse_at, half, [&](int i) { return kept[i]; });
  append(edges.degree - half, [&](int i) { return kept[half + i]; }, n_reverse, reverse_at);
}

// An old row that new ones have edges to chooses its own again. Shared memory: its reverse edges,
// the candidates, then a key for each.
template <class Real>
__global__ __launch_bounds__(kThreads) void relink_kernel(Matrix vectors, Metric metric, Edges old,
                                                          Edges to, Reversed reversed,
                                                          SelectPlan plan) {
  const int own = blockIdx.x, degree = old.degree, half = ceil_div(degree, 2);
  if (reversed.counts[own] == 0) return;
  BlockTopK<float> best(degree, plan, nullptr);
  reversed.select(best, own);
  const int count = degree + best.size(), n_rest = count - half;
  auto* const candidates = reinterpret_cast<Entry<Real>*>(best.entries() + plan.capacity);
  int* const keys = reinterpret_cast<int*>(candidates + 2 * degree);  // its place there, and here
  for (int i = threadIdx.x; i < count; i += kThreads) {
    candidates[i].row = i < degree ? neighbors_of(old, own)[i] : best.entries()[i - degree].row;
    keys[i] = half << 16 | i;
  }
  __syncthreads();
  measure_entries(candidates, count, metric, Row<Real>(vectors, own), vectors);
  sort_distinct(candidates, count);

  const Entry<Real>* const rest = candidates + half;
#pragma unroll 4
  for (int i = threadIdx.x; i < n_rest * half; i += kThreads) {
    const int row = rest[i / half].row;
    if ((row < old.count ? neighbors_of(old, row) : neighbors_of(to, row))[i % half] == own)
      keys[i / half] = i % half << 16 | i / half;
  }
  __syncthreads();
  int* const neighbors = neighbors_of(to, own);
  for (int i = threadIdx.x; i < half; i += kThreads) neighbors[i] = candidates[i].row;
  for (int i = threadIdx.x; i < n_rest; i += kThreads) {
    int place = half;
    for (int j = 0; j < n_rest; ++j) place += keys[j] < keys[i];
    if (place < degree) neighbors[place] = rest[i].row;
  }
}

void prune_rows(Edges old, Edges from, Edges to, RowRange rows, Stream stream) {
  const int table_bits = std::min(bits_for(16 * from.degree), 13);
  const size_t shared = 3 * sizeof(int) * from.degree + (sizeof(int) << table_bits);
  launch<prune_kernel>({rows.count, kThreads, shared}, stream, old, from, to, rows.first,
                       table_bits);
}

void merge_rows(Edges edges, RowRange rows, const Reversed& reversed, Stream stream) {
  const SelectPlan plan = Reversed::plan(edges.degree / 2, kWarp);
  Grid grid = select_grid<float>(rows.count, plan);
  grid.shared_bytes += sizeof(int) * edges.degree;
  if (edges.degree > 1) launch<merge_kernel>(grid, stream, edges, rows.first, reversed, plan);
}

}  // namespace

size_t reversed_bytes(Edges edges, int n_old) { return Reversed(nullptr, edges, n_old).bytes; }

void count_reversed(Edges edges, RowRange rows, void* workspace, Stream stream) {
  reverse_rows<false>(edges, rows, {workspace, edges}, rows.first == 0, stream);
}

void fill_reversed(Edges edges, RowRange rows, void* workspace, Stream stream) {
  reverse_rows<true>(edges, rows, {workspace, edges}, rows.first == 0, stream);
}

void descend(Matrix vectors, Metric metric, Edges heads, Edges neighbors, RowRange rows,
             void* workspace, Stream stream) {
  const int max_candidates = descent_candidates(neighbors.degree),
            set_bits = bits_for(2 * max_candidates);
  with_real(vectors.type, [&](auto real) {
    using Real = decltype(real);
    const size_t shared = max_candidates * sizeof(Entry<Real>) + (sizeof(int) << set_bits);
    launch<descend_kernel<Real>>({rows.count, kThreads, shared}, stream, vectors, metric, heads,
                                 neighbors, rows.first, Reversed(workspace, heads),
                                 Reversed::plan(kDescentPlaces, kThreads), set_bits);
  });
}

void keep_direct_edges(Edges from, Edges to, RowRange rows, Stream stream) {
  prune_rows({}, from, to, rows, stream);
}

void add_reverse_edges(Edges edges, RowRange rows, void* workspace, Stream stream) {
  merge_rows(edges, rows, {workspace, edges}, stream);
}

void extend_graph(Matrix vectors, Metric metric, Edges old, Edges from, Edges to, void* workspace,
                  Stream stream) {
  copy_bytes(old.data, to.data, sizeof(int) * old.count * old.degree, stream);
  const RowRange added{old.count, from.count};
  const Reversed reversed(workspace, to, old.count);
  prune_rows(old, from, to, added, stream);
  reverse_rows<false>(to, added, reversed, true, stream);
  reverse_rows<true>(to, added, reversed, true, stream);
  merge_rows(to, added, reversed, stream);
  const SelectPlan plan = Reversed::plan(to.degree, kThreads);
  with_real(vectors.type, [&](auto real) {
    using Real = decltype(real);
    Grid grid = select_grid<float>(old.count, plan);
    grid.shared_bytes += 2 * to.degree * (sizeof(Entry<Real>) + sizeof(int));
    launch<relink_kernel<Real>>(grid, stream, vectors, metric, old, to, reversed, plan);
  });
}

}  // namespace gpuknn
