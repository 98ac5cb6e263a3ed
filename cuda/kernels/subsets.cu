// Lists of row numbers, for the queries that a screened search leaves over. Their order may differ
// from run to run, which changes routes but no answer.
#include "common/distance.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;

__global__ void unanswered_kernel(Matrix queries, Answers answers, int* list, int* counter) {
  const bool inside = global_thread() < queries.count;
  const int number = row_number(queries, inside ? global_thread() : 0);
  const bool wanted = inside && answers.indices[int64_t{number} * answers.k] == kUnanswered;
  const int at = take_number(counter, wanted);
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
  const bool in_range = radius > kSmallSum<Real> && radius < kLargest<Real> / 16;
  const bool wanted = global_thread() < rows.count && in_range && mine <= radius;
  const int at = take_number(counter, wanted);
  if (wanted) list[at] = number;
}

// Calls fill(grid, counter), and waits for the length of the list.
template <class Fill>
int counted(Matrix source, int* list, Stream stream, Fill fill) {
  const auto cuda_stream = static_cast<cudaStream_t>(stream);
  int* const counter = list + source.count;
  check(cudaMemsetAsync(counter, 0, sizeof(int), cuda_stream));
  fill(Grid{ceil_div(source.count, kThreads), kThreads}, counter);
  int count;
  check(cudaMemcpyAsync(&count, counter, sizeof count, cudaMemcpyDeviceToHost, cuda_stream));
  check(cudaStreamSynchronize(cuda_stream));
  return count;
}

}  // namespace

int list_unanswered(Matrix queries, Answers answers, int* list, Stream stream) {
  return counted(queries, list, stream, [&](Grid grid, int* counter) {
    launch<unanswered_kernel>(grid, stream, queries, answers, list, counter);
  });
}

int list_within(Matrix rows, Ball ball, int* list, Stream stream) {
  return counted(rows, list, stream, [&](Grid grid, int* counter) {
    with_real(ball.middle.is_double, [&](auto real) {
      launch<within_kernel<decltype(real)>>(grid, stream, rows, ball, list, counter);
    });
  });
}

}  // namespace gpuknn
