// Utility kernels on a graph's adjacency lists. A warp takes one row's.
#include "core/basics.cuh"
#include "graph/api.h"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;

Grid warp_grid(int rows) { return {ceil_div(rows, kThreads / kWarp), kThreads}; }

__global__ void keep_kernel(Edges to, const int* rows, const int64_t* found, int count) {
  const int64_t item = global_thread() / kWarp;
  if (item >= count) return;
  const int64_t row = rows[item];
  found += item * (to.degree + 1);
  int dropped = to.degree;
  for (int i = threadIdx.x % kWarp; i < to.degree; i += kWarp) {
    if (found[i] == row) dropped = i;
  }
  dropped = team_min(dropped);
  for (int i = threadIdx.x % kWarp; i < to.degree; i += kWarp) {
    to.data[row * to.degree + i] = static_cast<int>(found[i + (i >= dropped)]);
  }
}

__global__ void splice_kernel(Edges to, const int* members, Edges subgraph, int n_kept) {
  const int64_t member = global_thread() / kWarp;
  if (member >= subgraph.count) return;
  const int lane = threadIdx.x % kWarp;
  int* const neighbors = to.data + int64_t{members[member]} * to.degree;
  for (int i = lane, size = n_kept; i - lane < subgraph.degree; i += kWarp) {
    const int row = members[subgraph.data[member * subgraph.degree + min(i, subgraph.degree - 1)]];
    bool is_new = i < subgraph.degree;
    for (int j = 0; j < n_kept; ++j) is_new &= neighbors[j] != row;
    const unsigned taken = __ballot_sync(kAllLanes, is_new);
    const int place = size + __popc(taken & ((1u << lane) - 1));
    if (is_new && place < to.degree) neighbors[place] = row;
    size += __popc(taken);
  }
}

__global__ void heads_kernel(Edges from, Edges to) {
  const int64_t row = global_thread() / kWarp;
  if (row >= to.count) return;
  for (int i = threadIdx.x % kWarp; i < to.degree; i += kWarp)
    to.data[row * to.degree + i] = from.data[row * from.degree + i];
}

__global__ void mark_kernel(const int* rows, int count, int* reached) {
  if (global_thread() < count) reached[rows[global_thread()]] = 1;
}

// One level of a breadth-first search: follows the edges of queue[first] to queue[end - 1].
__global__ void spread_kernel(Edges edges, int* queue, int first, int end, int* reached) {
  const int64_t at = first + global_thread() / kWarp;
  if (at >= end) return;
  const int* const neighbors = edges.data + int64_t{queue[at]} * edges.degree;
  for (int i = threadIdx.x % kWarp; i < round_up(edges.degree, kWarp); i += kWarp) {
    const int row = neighbors[min(i, edges.degree - 1)];
    const bool is_new = !reached[row] && !atomicExch(reached + row, 1);
    const int place = claim_slot(queue + edges.count, is_new);
    if (is_new) queue[place] = row;
  }
}

}  // namespace

void keep_neighbors(Edges to, const int* rows, const int64_t* found, int count, Stream stream) {
  launch<keep_kernel>(warp_grid(count), stream, to, rows, found, count);
}

void splice_edges(Edges to, const int* members, Edges subgraph, int n_kept, Stream stream) {
  launch<splice_kernel>(warp_grid(subgraph.count), stream, to, members, subgraph, n_kept);
}

void copy_heads(Edges from, Edges to, Stream stream) {
  launch<heads_kernel>(warp_grid(to.count), stream, from, to);
}

int mark_reachable(Edges edges, int n_entries, int* queue, int* reached, Stream stream) {
  const auto cuda_stream = static_cast<cudaStream_t>(stream);
  int end = n_entries;
  fill_bytes(reached, 0, sizeof(int) * edges.count, stream);
  check(
      cudaMemcpyAsync(queue + edges.count, &end, sizeof end, cudaMemcpyHostToDevice, cuda_stream));
  launch<mark_kernel>(grid_for(end, kThreads), stream, queue, end, reached);
  wait_for(stream);
  for (int first = 0; first < end && end < edges.count;) {
    launch<spread_kernel>(warp_grid(end - first), stream, edges, queue, first, end, reached);
    first = end;
    end = read_count(queue + edges.count, stream);
  }
  return end;
}

}  // namespace gpuknn
