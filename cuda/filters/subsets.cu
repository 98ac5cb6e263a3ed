// Some of the rows, as a list of their numbers or as a mask: those that a filter allows, and the
// queries that a search leaves over. A list's order may differ from run to run, which changes
// routes but no answer.
#include "core/distance.cuh"
#include "core/tile.cuh"
#include "filters/api.h"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;

__global__ void marked_kernel(Matrix queries, Answers answers, int64_t mark, int* list,
                              int* counter) {
  const bool inside = global_thread() < queries.count;
  const int number = row_number(queries, inside ? global_thread() : 0);
  const bool wanted = inside && answers.indices[int64_t{number} * answers.k] == mark;
  const int at = claim_slot(counter, wanted);
  if (wanted) list[at] = number;
}

// A warp takes 32 rows, a team of lanes at a time, after one turn for the radius.
template <class Real>
__global__ __launch_bounds__(kThreads) void within_kernel(Matrix rows, Ball ball, int* list,
                                                          int* counter) {
  const int lane = threadIdx.x % kWarp, lanes = lanes_for(ceil_div(rows.width, kRun));
  const int number = row_number(rows, min(global_thread(), int64_t{rows.count - 1}));
  const Row<Real> middle(ball.middle, row_number(ball.middle, 0));
  Real radius = 0, mine = 0;
  for (int turn = -1; turn < lanes; ++turn) {
    const int other = __shfl_sync(kAllLanes, number, max(turn, 0), lanes);
    const Row<Real> row = turn < 0 ? Row<Real>(ball.reference, 0) : Row<Real>(rows, other);
    const Real distance =
        __shfl_sync(kAllLanes, team_distance(ball.metric, middle, row, lanes), 0, lanes);
    if (turn < 0) radius = distance * static_cast<Real>(ball.ratio);
    if (turn == lane % lanes) mine = distance;
  }
  // Near the ends of the range, distances tie that the triangle inequality tells apart.
  const bool in_range = radius > kSmallSum<Real> && radius < kMaxFinite<Real> / 16;
  const bool wanted = global_thread() < rows.count && in_range && mine <= radius;
  const int at = claim_slot(counter, wanted);
  if (wanted) list[at] = number;
}

constexpr int kChosenEach = 8;  // rows for a thread, so that a warp's atomic is for many

__global__ void choose_kernel(Choice choice, bool* chosen, int* list, int* counter) {
  const int lane = threadIdx.x % kWarp;
  const int64_t first = (global_thread() - lane) * kChosenEach + lane;
  unsigned wanting[kChosenEach];
  int at = 0;
#pragma unroll
  for (int i = 0; i < kChosenEach; ++i) {
    const int64_t row = first + i * kWarp;
    const bool wanted = row < choice.count && (!choice.among || choice.among[row]) &&
                        load_bits(choice.mask, choice.numbers ? choice.numbers[row] : row, 0);
    if (row < choice.count) chosen[row] = wanted;
    wanting[i] = __ballot_sync(kAllLanes, wanted), at += __popc(wanting[i]);
  }
  at = __shfl_sync(kAllLanes, lane == 0 && at > 0 ? atomicAdd(counter, at) : 0, 0);
#pragma unroll
  for (int i = 0; i < kChosenEach; at += __popc(wanting[i++])) {
    if (wanting[i] >> lane & 1)
      list[at + __popc(wanting[i] & ((1u << lane) - 1))] = static_cast<int>(first + i * kWarp);
  }
}

// A block for each tile, and a thread for each bit.
__global__ __launch_bounds__(kRowTile) void mask_kernel(TiledRows rows, const bool* chosen,
                                                        uint32_t* mask) {
  const int start = rows.tile_starts ? rows.tile_starts[blockIdx.x] : blockIdx.x * kRowTile;
  const int end = rows.tile_starts ? rows.tile_starts[blockIdx.x + 1] : rows.n_positions;
  const int position = start + TileMask::row_of(threadIdx.x);
  const int id = position < end ? rows.ids[position] : -1;
  const uint32_t bits = __ballot_sync(kAllLanes, id >= 0 && chosen[id]);
  if (threadIdx.x % kWarp == 0) mask[global_thread() / kWarp] = bits;
}

// Calls fill(grid, counter) for `count` candidates, and waits for the length of the list.
template <class Fill>
int counted(int count, int* list, Stream stream, Fill fill) {
  fill_bytes(list + count, 0, sizeof(int), stream);
  fill(grid_for(count, kThreads), list + count);
  return read_count(list + count, stream);
}

}  // namespace

int choose_rows(Choice choice, bool* chosen, int* list, Stream stream) {
  return counted(choice.count, list, stream, [&](Grid grid, int* counter) {
    grid.blocks = ceil_div(grid.blocks, kChosenEach);
    launch<choose_kernel>(grid, stream, choice, chosen, list, counter);
  });
}

void mask_tiles(TiledRows rows, const bool* chosen, void* mask, Stream stream) {
  launch<mask_kernel>({rows.n_tiles, kRowTile}, stream, rows, chosen, static_cast<uint32_t*>(mask));
}

int list_marked(Matrix queries, Answers answers, int64_t mark, int* list, Stream stream) {
  return counted(queries.count, list, stream, [&](Grid grid, int* counter) {
    launch<marked_kernel>(grid, stream, queries, answers, mark, list, counter);
  });
}

int list_within(Matrix rows, Ball ball, int* list, Stream stream) {
  return counted(rows.count, list, stream, [&](Grid grid, int* counter) {
    with_real(ball.middle.type, [&](auto real) {
      launch<within_kernel<decltype(real)>>(grid, stream, rows, ball, list, counter);
    });
  });
}

}  // namespace gpuknn
