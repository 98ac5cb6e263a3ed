// The steps of greedy k-means++. Every sum is taken in a fixed order, so a seed gives the same
// bits.
//
// `closest` holds each point's distance to the nearest row chosen so far. Candidates are drawn from
// it in proportion to cost, and each is measured against every point. Larger problems take
// seeding_rounds.cu.
#include "core/distance.cuh"
#include "kmeans/costs.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxTrialBlocks = 1024;

template <class Real>
__global__ __launch_bounds__(kThreads) void cost_sums_kernel(Costs costs, double* sums) {
  follow_earlier_kernel();
  double sum = 0;
#pragma unroll
  for (int j = 0; j < kCostBlock; j += kThreads) {
    const int i = blockIdx.x * kCostBlock + j + threadIdx.x;
    if (i < costs.count) sum += weighted_cost<Real>(costs, i);
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

template <class Real>
__global__ __launch_bounds__(kThreads) void try_kernel(Costs closest, const Real* trials,
                                                       Output out, double* sums) {
  const int blocks = ceil_div(closest.count, kCostBlock), first = blockIdx.x % blocks * kCostBlock;
  const int64_t trial = blockIdx.x / blocks;
  double sum = 0;
  for (int i = first + threadIdx.x; i < min(first + kCostBlock, closest.count); i += kThreads) {
    const Real lower =
        fmin(static_cast<const Real*>(closest.distances)[i], trials[trial * closest.count + i]);
    static_cast<Real*>(out.data)[trial * out.stride + i] = lower;
    sum += weighted(closest, i, cost_of(closest, lower));
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// The first of `count` values at which their running sum reaches `target`, which is left relative
// to that value. Zeros are passed over, and rounding cannot carry it past the last other one.
template <class ValueAt>
__device__ int scan_to_target(int first, int last, double& target, ValueAt value_at) {
  int found = first;
  double taken = 0;
  for (int i = first; i < last; ++i) {
    const double value = value_at(i);
    if (!(value > 0)) continue;
    target -= taken, taken = value, found = i;
    if (target <= value) break;
  }
  return found;
}

// The same, with the block's threads adding up a stretch each. A `share` target is of the total.
template <class ValueAt>
__device__ int find(int count, double& target, bool share, ValueAt value_at) {
  __shared__ double stretches[kThreads], of_warps[kThreads / kWarp];
  const int length = ceil_div(count, kThreads);
  double sum = 0;
  for (int i = threadIdx.x * length; i < min(count, int(threadIdx.x + 1) * length); ++i) {
    sum += value_at(i);
  }
  const double total = block_sum(sum), of_warp = team_sum(sum);
  stretches[threadIdx.x] = sum;
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = of_warp;
  __syncthreads();
  if (share) target *= total;
  const int thread =
      kWarp * scan_to_target(0, kThreads / kWarp, target, [&](int i) { return of_warps[i]; });
  const int first =
      length * scan_to_target(thread, thread + kWarp, target, [&](int i) { return stretches[i]; });
  return scan_to_target(first, min(first + length, count), target, value_at);
}

// A block for each candidate.
template <class Real>
__global__ __launch_bounds__(kThreads) void draw_kernel(Costs costs, const double* sums,
                                                        const double* fractions, int* rows) {
  follow_earlier_kernel();
  double target = fractions[blockIdx.x];
  const int first = kCostBlock * find(ceil_div(costs.count, kCostBlock), target, true,
                                      [&](int i) { return sums[i]; });
  const int row = first + find(min(kCostBlock, costs.count - first), target, false,
                               [&](int i) { return weighted_cost<Real>(costs, first + i); });
  if (threadIdx.x == 0) rows[blockIdx.x] = row;
}

struct Trials {
  Seeding job;
  int block_points, blocks;
  int* candidates;
  double *sums, *totals;  // totals[trial][block] is what that trial would leave of the cost
  size_t bytes;

  Trials(void* base, Seeding job, int count) : job(job) {
    const int teams = kThreads / lanes_for(ceil_div(job.points.width, kRun));
    block_points = teams * ceil_div(job.points.count, teams * kMaxTrialBlocks);
    blocks = ceil_div(job.points.count, block_points);
    Arena arena(base);
    candidates = arena.take<int>(count);
    sums = arena.take<double>(cost_sums_count(job.points.count));
    totals = arena.take<double>(size_t{1} * count * blocks);
    bytes = arena.bytes();
  }

  // Calls body(point, distance) with what a candidate would leave, for one block's points.
  template <class Real, class Body>
  __device__ void measure(int candidate, int block, Body body) const {
    const int first = block * block_points, count = min(block_points, job.points.count - first);
    for_each_in_teams(count, job.points.width, [&](int i, int lanes, bool writes) {
      const Real before = writes ? static_cast<const Real*>(job.costs.distances)[first + i] : 0;
      const Real distance =
          team_distance<Real>(job.metric, {job.points, first + i}, {job.points, candidate}, lanes);
      if (writes) body(first + i, fmin(distance, before));
    });
  }
};

// The trials take turns over the points, so that they share them in the cache.
template <class Real, bool IsFloat32>
__global__ __launch_bounds__(kThreads) void totals_left_kernel(Trials trials, int count) {
  follow_earlier_kernel();
  fix_type<IsFloat32>(trials.job.points);
  const int trial = blockIdx.x % count, block = blockIdx.x / count;
  double total = 0;
  trials.measure<Real>(trials.candidates[trial], block, [&](int point, Real distance) {
    total += weighted(trials.job.costs, point, cost_of(trials.job.costs, distance));
  });
  total = block_sum(total);
  if (threadIdx.x == 0) trials.totals[int64_t{trial} * trials.blocks + block] = total;
}

// One block, with a warp for each trial.
__global__ __launch_bounds__(1024) void pick_kernel(Trials trials, int count, int* chosen) {
  __shared__ Entry<double> best_of_warp[kWarp];
  follow_earlier_kernel();
  const int lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp;
  Entry<double> best = Entry<double>::last();
  for (int trial = threadIdx.x / kWarp; trial < count; trial += warps) {
    double total = 0;
#pragma unroll 8
    for (int i = lane; i < trials.blocks; i += kWarp)
      total += trials.totals[int64_t{trial} * trials.blocks + i];
    if (const Entry<double> mine{team_sum(total), trial}; mine < best) best = mine;
  }
  if (lane == 0) best_of_warp[threadIdx.x / kWarp] = best;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  best = warp_argmin(lane < warps ? best_of_warp[lane] : Entry<double>::last());
  if (lane == 0) *chosen = trials.candidates[best.row < count ? best.row : 0];
}

template <class Real, bool IsFloat32>
__global__ __launch_bounds__(kThreads) void commit_kernel(Trials trials, const int* chosen) {
  follow_earlier_kernel();
  fix_type<IsFloat32>(trials.job.points);
  trials.measure<Real>(*chosen, blockIdx.x, [&](int point, Real distance) {
    static_cast<Real*>(trials.job.costs.distances)[point] = distance;
  });
}

}  // namespace

int cost_sums_count(int points) { return ceil_div(points, kCostBlock); }

void sum_costs(Costs costs, double* sums, Stream stream) {
  with_real(costs.type, [&](auto real) {
    launch<cost_sums_kernel<decltype(real)>>(early({cost_sums_count(costs.count), kThreads}),
                                             stream, costs, sums);
  });
}

void try_costs(Costs closest, const void* trials, int count, Output out, double* sums,
               Stream stream) {
  with_real(closest.type, [&](auto real) {
    using Real = decltype(real);
    launch<try_kernel<Real>>({int64_t{count} * cost_sums_count(closest.count), kThreads}, stream,
                             closest, static_cast<const Real*>(trials), out, sums);
  });
}

void draw_candidates(Costs costs, const double* fractions, int count, double* sums, int* rows,
                     Stream stream) {
  sum_costs(costs, sums, stream);
  with_real(costs.type, [&](auto real) {
    launch<draw_kernel<decltype(real)>>(early({count, kThreads}), stream, costs, sums, fractions,
                                        rows);
  });
}

size_t choose_in_turn_bytes(Seeding job, int trials) { return Trials(nullptr, job, trials).bytes; }

void choose_in_turn(Seeding job, const double* fractions, int count, int trials, int* chosen,
                    void* workspace, Stream stream) {
  const Trials work(workspace, job, trials);
  for (int i = 0; i < count; ++i, fractions += trials) {
    draw_candidates(job.costs, fractions, trials, work.sums, work.candidates, stream);
    with_float32_apart(job.points.type, [&](auto real, auto is_float32) {
      using Real = decltype(real);
      constexpr bool kIsFloat32 = is_float32.value;
      launch<totals_left_kernel<Real, kIsFloat32>>(early({int64_t{trials} * work.blocks, kThreads}),
                                                   stream, work, trials);
      launch<pick_kernel>(early({1, kWarp * std::min(trials, kWarp)}), stream, work, trials,
                          chosen + i);
      launch<commit_kernel<Real, kIsFloat32>>(early({work.blocks, kThreads}), stream, work,
                                              chosen + i);
    });
  }
}

}  // namespace gpuknn
