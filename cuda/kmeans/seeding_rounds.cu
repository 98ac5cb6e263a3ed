// The rounds of k-means++ on a large problem: many candidates at once, judged on a sample.
//
// Candidates and the sample are both drawn by weight times cost. The share of a sampled point's
// cost that a candidate would save is then an unbiased estimate of the share of the total.
//
// The tile loop sets a bit for each pair in which the candidate could be closer than the rows
// chosen so far, and only those pairs are measured. Bits are stored as [plane][point] bytes, with
// eight candidates to a plane. Gains are added in fixed point, so a seed gives the same bits.
#include "core/bound.cuh"
#include "core/epilogues.cuh"
#include "core/tile_loop.cuh"
#include "kmeans/costs.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;
constexpr int kPlanes = kRowTile / 8;
constexpr double kWholeCost = 0x1p30;

// One block, with a stretch for each thread. Turns values into their running sums.
__global__ __launch_bounds__(kThreads) void running_sums_kernel(double* values, int count) {
  __shared__ double stretches[kThreads];
  const int length = ceil_div(count, kThreads), first = threadIdx.x * length;
  const int last = min(first + length, count);
  double sum = 0;
  for (int i = first; i < last; ++i) values[i] = sum += values[i];
  stretches[threadIdx.x] = sum;
  __syncthreads();
  double before = 0;
  for (int i = 0; i < threadIdx.x; ++i) before += stretches[i];
  for (int i = first; i < last; ++i) values[i] += before;
}

// The first lane at which the running sum of the values reaches `target`, which is left relative to
// that lane. Zeros are passed over, and rounding cannot carry it past the last other value.
__device__ int lane_at(double value, double& target) {
  const double sum = warp_inclusive_sum(value);
  const unsigned positive = __ballot_sync(kAllLanes, value > 0);
  const unsigned reached = positive & __ballot_sync(kAllLanes, !(sum < target));
  const int lane = reached ? __ffs(reached) - 1 : 31 - __clz(positive | 1);
  target -= __shfl_sync(kAllLanes, sum - value, lane);
  return lane;
}

// A warp for each draw. The sample's are evenly spaced along the total.
template <class Real>
__global__ __launch_bounds__(kThreads) void draw_round_kernel(Costs costs, const double* running,
                                                              Round round) {
  const int64_t i = global_thread() / kWarp, place = i - round.n_candidates;
  if (place >= round.n_sample) return;
  const int blocks = ceil_div(costs.count, kCostBlock), lane = threadIdx.x % kWarp;
  const double fraction = place < 0
                              ? round.fractions[i]
                              : (place + round.fractions[round.n_candidates]) / round.n_sample;
  double target = (1 - fraction) * running[blocks - 1];
  int block = 0;
  for (int last = blocks - 1; block < last;) {
    const int middle = (block + last) / 2;
    running[middle] < target ? block = middle + 1 : last = middle;
  }
  if (block > 0) target -= running[block - 1];

  const auto cost_at = [&](int row) {
    return row < costs.count ? weighted_cost<Real>(costs, row) : 0;
  };
  int row = block * kCostBlock;
  double sum = 0;
#pragma unroll 8
  for (int j = lane; j < kCostBlock; j += kWarp) sum += cost_at(row + j);
  row += lane_at(sum, target);
  row += kWarp * lane_at(cost_at(row + kWarp * lane), target);
  if (lane != 0) return;
  round.rows[i] = row;
  static_cast<Real*>(round.distances)[i] = static_cast<const Real*>(costs.distances)[row];
}

__host__ __device__ int64_t plane_bytes(int points) { return round_up(int64_t{points}, 4); }

class MarkCloser {
 public:
  static constexpr int kRows = kRowTile;
  struct Arguments {
    Costs costs;
    const void* packed_points;
    const double* scale;
    int steps;
    double relative;
    unsigned char* planes;
  };
  struct Scratch {};

  __device__ MarkCloser(const Arguments& arguments, Scratch&) : job_(arguments) {}
  __device__ void end() {}

  __device__ void begin(int point) {
    point_ = point;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int i = min(point + 8 * half, job_.costs.count - 1);
      const void* const closest = job_.costs.distances;
      const double distance = job_.costs.type != Element::float32
                                  ? static_cast<const double*>(closest)[i]
                                  : static_cast<const float*>(closest)[i];
      const double scale = *job_.scale, reach = distance * scale;
      const double half_square = job_.costs.squared ? reach * reach / 2 : reach * scale;
      const BoundColumns own(job_.packed_points, i, kQueryTile, job_.steps);
      // The column is above the point's norm, but by no more than its rounding and its error.
      const double norm = fmax(own.error(2) * (1 - 0x1p-9) - 2 * own.error(1) - 0x1p-13, 0.0);
      const double limit =
          own.gain() * half_square * (1 + job_.relative) - norm * norm / (2 * own.gain());
      limit_[half] = own.gain() > 0 ? __double2float_ru(limit + own.lift() + own.lift_error())
                                    : kInfinity<float>;
    }
  }

  __device__ __forceinline__ void process_tile(Scores& scores, int) {
    const int64_t stride = plane_bytes(job_.costs.count);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (point_ + 8 * half >= stride) continue;
      unsigned char* const bytes =
          job_.planes + threadIdx.x % 4 * kGroups * stride + point_ + 8 * half;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        unsigned bits = 0;
#pragma unroll
        for (int i = 0; i < kGroup; ++i) {
          if (!(scores.at(half, group * kGroup + i) > limit_[half])) bits |= 1 << i;
        }
        bytes[group * stride] = static_cast<unsigned char>(bits);
      }
    }
  }

  // The candidate whose marks process_tile puts in a bit of a plane.
  __device__ static int candidate_at(int plane, int bit) {
    return plane % kGroups * 32 + plane / kGroups * 2 + Scores::row_offset(bit);
  }

 private:
  const Arguments& job_;
  int point_;
  float limit_[2];
};

// A warp takes 128 points of one plane. Each lane offers a marked pair at a time.
template <class Real, bool IsFloat32>
__global__ __launch_bounds__(kThreads) void marked_gains_kernel(Trial job,
                                                                const unsigned char* planes) {
  __shared__ int offers[kThreads];
  fix_type<IsFloat32>(job.sample), fix_type<IsFloat32>(job.candidates);
  follow_earlier_kernel();
  const int plane = blockIdx.x % kPlanes, lane = threadIdx.x % kWarp, count = job.sample.count;
  const int first = 4 * (blockIdx.x / kPlanes * kThreads + threadIdx.x - lane);
  const int lanes = lanes_for(ceil_div(job.sample.width, kRun));
  unsigned mine = 0;
  if (first + 4 * lane < count)
    mine = reinterpret_cast<const unsigned*>(planes + plane * plane_bytes(count) + first)[lane];
  int* const offered = offers + threadIdx.x - lane;

  for (unsigned any; (any = __ballot_sync(kAllLanes, mine != 0)); mine &= mine - 1) {
    if (mine) offered[__popc(any & ((1u << lane) - 1))] = 32 * lane + __ffs(mine) - 1;
    __syncwarp();
    const int size = __popc(any), team = team_of(lane, lanes);
    for (int i = team; i - team < size; i += team_of(kWarp, lanes)) {
      const int bit = offered[min(i, size - 1)];
      const int point = first + bit / 8, candidate = MarkCloser::candidate_at(plane, bit % 8);
      const bool is_real = i < size && point < count && candidate < job.candidates.count;
      const Real distance = team_distance<Real>(
          job.metric, {job.sample, row_number(job.sample, is_real ? point : 0)},
          {job.candidates, row_number(job.candidates, is_real ? candidate : 0)}, lanes);
      if (!is_real || lane_in(lanes) != 0) continue;
      const Real before = static_cast<const Real*>(job.costs.distances)[point];
      if (!(distance < before)) continue;
      const double saved = 1 - cost_of(job.costs, distance / before);
      atomicAdd(reinterpret_cast<unsigned long long*>(job.gains) + candidate,
                static_cast<unsigned long long>(saved * kWholeCost));
    }
    __syncwarp();
  }
}

struct Marking {
  Frame frame;
  char *sample, *candidates;
  unsigned char* planes;
  size_t bytes;

  Marking(void* base, int n_sample, int n_candidates, int width) {
    Arena arena(base);
    frame = {arena.take<double>(width), arena.take<double>(2)};
    sample = arena.take<char>(packed_rows_bytes(n_sample, width));
    candidates = arena.take<char>(packed_rows_bytes(n_candidates, width));
    planes = arena.take<unsigned char>(kPlanes * plane_bytes(n_sample));
    bytes = arena.bytes();
  }
};

}  // namespace

void draw_round(Costs costs, Round round, double* sums, Stream stream) {
  sum_costs(costs, sums, stream);
  launch<running_sums_kernel>({1, kThreads}, stream, sums, cost_sums_count(costs.count));
  const Grid grid = grid_for((int64_t{round.n_candidates} + round.n_sample) * kWarp, kThreads);
  with_real(costs.type, [&](auto real) {
    launch<draw_round_kernel<decltype(real)>>(grid, stream, costs, sums, round);
  });
}

size_t add_gains_bytes(int n_sample, int n_candidates, int width) {
  return Marking(nullptr, n_sample, n_candidates, width).bytes;
}

void add_gains(Trial job, TilePlan plan, void* workspace, Stream stream) {
  const int width = job.sample.width, steps = screen_steps(width), count = job.sample.count;
  const Marking work(workspace, count, job.candidates.count, width);
  choose_frame(job.sample, work.frame, stream);
  pack_points(job.sample, job.metric, work.frame, work.sample, stream);
  pack_rows(job.candidates, job.metric, work.frame, work.candidates, stream);
  const Grid grid{int64_t{kPlanes} * ceil_div(count, 4 * kThreads), kThreads};
  for (int first = 0; first < job.candidates.count; first += kRowTile) {
    Trial tile = job;
    tile.candidates.first += first, tile.gains += first;
    tile.candidates.count = std::min(kRowTile, job.candidates.count - first);
    const char* const rows = work.candidates + packed_rows_bytes(first, width);
    run_tile_loop<MarkCloser>(
        packed_product(work.sample, count, rows, tile.candidates.count, steps, plan), plan,
        {job.costs, work.sample, work.frame.scale, steps, 2 * direct_error<float>(width),
         work.planes},
        stream);
    with_float32_apart(job.sample.type, [&](auto real, auto is_float32) {
      launch<marked_gains_kernel<decltype(real), is_float32.value>>(early(grid), stream, tile,
                                                                    work.planes);
    });
  }
}

}  // namespace gpuknn
