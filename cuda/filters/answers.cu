// Turns the rows of an answer into ids, and drops those that a query excludes.
#include "core/elements.cuh"
#include "filters/api.h"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;

__global__ void name_kernel(Names names, const int64_t* rows, int64_t count, int64_t* out) {
  if (global_thread() >= count) return;
  const int64_t row = rows[global_thread()], slot = row - names.n_main;
  out[global_thread()] = row < 0 || slot >= names.n_tail ? -1
                         : slot < 0   ? (names.main ? names.main[row] : names.main_first + row)
                         : names.tail ? names.tail[slot]
                                      : names.tail_first + slot;
}

// A warp for each query. It takes an entry in each lane, and goes through the excluded ids.
template <class Real>
__global__ void exclude_kernel(Answers from, Answers to, Exclusions exclusions, int* skipped) {
  const int64_t query = global_thread() / kWarp;
  if (query >= exclusions.count) return;
  const int lane = threadIdx.x % kWarp;
  const int64_t begin = exclusions.ranges[2 * query], end = exclusions.ranges[2 * query + 1];
  Real* const distances = static_cast<Real*>(to.distances) + query * to.k;
  int64_t* const indices = to.indices + query * to.k;
  int kept = 0, dropped = 0;
  for (int first = 0; first < from.k && kept < to.k; first += kWarp) {
    const int64_t at = query * from.k + first + lane;
    const int64_t id = first + lane < from.k ? from.indices[at] : -1;
    bool is_excluded = false;
#pragma unroll 8
    for (int64_t i = begin; i < end; ++i) is_excluded |= exclusions.ids[i] == id;
    const bool stays = id >= 0 && !is_excluded;
    const unsigned staying = __ballot_sync(kAllLanes, stays);
    const int place = kept + __popc(staying & ((1u << lane) - 1));
    if (stays && place < to.k)
      distances[place] = static_cast<const Real*>(from.distances)[at], indices[place] = id;
    dropped += __popc(__ballot_sync(kAllLanes, id >= 0 && is_excluded && place < to.k));
    kept += __popc(staying);
  }
  for (int i = kept + lane; i < to.k; i += kWarp) distances[i] = kInfinity<Real>, indices[i] = -1;
  if (lane == 0) skipped[query] = dropped;
}

}  // namespace

void name_rows(Names names, const int64_t* rows, int64_t count, int64_t* out, Stream stream) {
  launch<name_kernel>(grid_for(count, kThreads), stream, names, rows, count, out);
}

void drop_excluded(Answers from, Answers to, Element type, Exclusions exclusions, int* skipped,
                   Stream stream) {
  const Grid grid = grid_for(int64_t{exclusions.count} * kWarp, kThreads);
  with_real(type, [&](auto real) {
    launch<exclude_kernel<decltype(real)>>(grid, stream, from, to, exclusions, skipped);
  });
}

}  // namespace gpuknn
