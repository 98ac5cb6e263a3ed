// The steps of greedy k-means++. Every sum is taken in a fixed order, so a seed gives the same
// bits.
//
// `closest` holds each point's distance to the nearest row chosen so far. Candidates are drawn from
// it in proportion to cost. For many points, one pass of the tile loop then sets a bit for each
// (point, candidate) pair in which the candidate could be closer still, and only those pairs are
// ever measured. Bits are stored as [plane][point] bytes, with eight candidates to a plane.
#include "core/bound.cuh"
#include "core/epilogues.cuh"
#include "core/event.cuh"
#include "core/tile_loop.cuh"
#include "kmeans/api.h"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;
constexpr int kCostBlock = 1024;  // points that share a partial sum of costs
constexpr int kTrialThreads = 128;
constexpr int kWideLane = 16;  // points that a lane looks at, if there are bits to skip them by

template <class T, int N>
struct Few {
  static constexpr int kMax = N;
  T at[N];
};

template <class Real>
__device__ double cost_of(const Costs& costs, Real distance) {
  return costs.squared ? double{distance} * distance : distance;
}

// A point of no weight adds nothing, even if its cost has overflowed.
__device__ double weighted(const Costs& costs, int64_t i, double cost) {
  const double weight = costs.weights ? costs.weights[i] : 1;
  return weight != 0 ? weight * cost : 0;
}

template <class Real>
__device__ double weighted_cost(const Costs& costs, int64_t i) {
  return weighted(costs, i, cost_of(costs, static_cast<const Real*>(costs.distances)[i]));
}

template <class Real>
__global__ __launch_bounds__(kThreads) void cost_sums_kernel(Costs costs, double* sums) {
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
  __shared__ double stretches[kThreads];
  const int length = ceil_div(count, kThreads);
  double sum = 0;
  for (int i = threadIdx.x * length; i < min(count, int(threadIdx.x + 1) * length); ++i) {
    sum += value_at(i);
  }
  const double total = block_sum(sum);
  stretches[threadIdx.x] = sum;
  __syncthreads();
  if (share) target *= total;
  const int first =
      length * scan_to_target(0, kThreads, target, [&](int i) { return stretches[i]; });
  return scan_to_target(first, min(first + length, count), target, value_at);
}

using Fractions = Few<double, 256>;

// A block for each candidate. `drawn` gets its row number and its cost.
template <class Real>
__global__ __launch_bounds__(kThreads) void draw_kernel(Costs costs, const double* sums,
                                                        const __grid_constant__ Fractions fractions,
                                                        int* rows, double* drawn) {
  double target = fractions.at[blockIdx.x];
  const int first = kCostBlock * find(ceil_div(costs.count, kCostBlock), target, true,
                                      [&](int i) { return sums[i]; });
  const int row = first + find(min(kCostBlock, costs.count - first), target, false,
                               [&](int i) { return weighted_cost<Real>(costs, first + i); });
  if (threadIdx.x != 0) return;
  rows[blockIdx.x] = row;
  drawn[2 * blockIdx.x] = row;
  drawn[2 * blockIdx.x + 1] = cost_of(costs, static_cast<const Real*>(costs.distances)[row]);
}

__host__ __device__ int64_t plane_bytes(int points) { return round_up(int64_t{points}, kWideLane); }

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

  // Where process_tile puts a candidate's bits.
  __device__ static int plane_of(int slot) { return slot % 8 / 2 * kGroups + slot / 32; }
  __device__ static int bit_of(int slot) { return slot % 32 / 8 * 2 + slot % 2; }

 private:
  const Arguments& job_;
  int point_;
  float limit_[2];
};

struct Trials {
  Seeding job;
  const unsigned char* planes;  // null if every pair is to be measured
  int per_lane, blocks;
  int* slots;     // of each trial
  double* gains;  // [trial][block]
};

// Measures a candidate against those points of this block that it could be closest to. Returns what
// that would take off the total cost in this thread's share, and with Commit, does so.
template <bool Commit, class Real>
__device__ double try_candidate(const Trials& trials, int slot, int block) {
  __shared__ int listed[kTrialThreads / kWarp][kWarp * kWideLane];
  const Seeding& job = trials.job;
  const int lane = threadIdx.x % kWarp, count = job.points.count;
  const int64_t first = (int64_t{block} * kTrialThreads + threadIdx.x) * trials.per_lane;
  unsigned mine = first < count;
  if (trials.planes && mine) {
    const auto bytes = *reinterpret_cast<const Vector<unsigned>*>(
        trials.planes + MarkCloser::plane_of(slot) * plane_bytes(count) + first);
    mine = 0;
#pragma unroll
    for (int i = 0; i < kWideLane; ++i) {
      const bool set = bytes.at[i / 4] >> (i % 4 * 8 + MarkCloser::bit_of(slot)) & 1;
      mine |= (set && first + i < count) << i;
    }
  }
  int* const list = listed[threadIdx.x / kWarp];
  int size = 0;
  for (unsigned any; (any = __ballot_sync(kAllLanes, mine != 0)); mine &= mine - 1) {
    if (mine)
      list[size + __popc(any & ((1u << lane) - 1))] = static_cast<int>(first) + __ffs(mine) - 1;
    size += __popc(any);
  }
  __syncwarp();

  Real* const closest = static_cast<Real*>(job.costs.distances);
  const Row<Real> candidate(job.points, job.candidates[slot]);
  const int lanes = lanes_for(ceil_div(job.points.width, kRun));
  double gain = 0;
  for (int i = team_of(lane, lanes); i - team_of(lane, lanes) < size; i += team_of(kWarp, lanes)) {
    const int point = list[min(i, size - 1)];
    const bool counts = i < size && lane_in(lanes) == 0;
    const Real before = counts ? closest[point] : 0;
    const Real distance = team_distance(job.metric, {job.points, point}, candidate, lanes);
    if (!counts) continue;
    // If every point is measured, the costs that remain rank the candidates with no cancellation.
    const double saved = trials.planes ? cost_of(job.costs, before) : 0;
    if (distance < before || !trials.planes) {
      gain += weighted(job.costs, point, saved - cost_of(job.costs, fmin(distance, before)));
    }
    if (Commit && distance < before) closest[point] = distance;
  }
  return gain;
}

using Slots = Few<int, 32>;

// The trials take turns over the points, so that they share them in the cache.
template <class Real, bool IsFloat32>
__global__ __launch_bounds__(kTrialThreads) void gains_kernel(Trials trials, int first, int count,
                                                              const __grid_constant__ Slots slots) {
  follow_earlier_kernel();
  fix_type<IsFloat32>(trials.job.points);
  const int trial = blockIdx.x % count, block = blockIdx.x / count;
  const double gain = block_sum(try_candidate<false, Real>(trials, slots.at[trial], block));
  if (threadIdx.x != 0) return;
  trials.gains[int64_t{first + trial} * trials.blocks + block] = gain;
  if (block == 0) trials.slots[first + trial] = slots.at[trial];
}

// One block, with a warp for each trial. Moves the best trial's slot to the front, and reports it.
__global__ __launch_bounds__(1024) void pick_kernel(Trials trials, int count, Status* status) {
  __shared__ Entry<double> best_of_warp[kWarp];
  follow_earlier_kernel();
  const int lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp;
  Entry<double> best = Entry<double>::last();
  for (int trial = threadIdx.x / kWarp; trial < count; trial += warps) {
    double gain = 0;
#pragma unroll 8
    for (int i = lane; i < trials.blocks; i += kWarp)
      gain += trials.gains[int64_t{trial} * trials.blocks + i];
    if (const Entry<double> mine{-team_sum(gain), trial}; mine < best) best = mine;
  }
  if (lane == 0) best_of_warp[threadIdx.x / kWarp] = best;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  best = warp_argmin(lane < warps ? best_of_warp[lane] : Entry<double>::last());
  if (lane == 0)
    status->report[0] = trials.slots[0] = trials.slots[best.row < count ? best.row : 0];
}

template <class Real, bool IsFloat32>
__global__ __launch_bounds__(kTrialThreads) void commit_kernel(Trials trials) {
  follow_earlier_kernel();
  fix_type<IsFloat32>(trials.job.points);
  try_candidate<true, Real>(trials, trials.slots[0], blockIdx.x);
}

struct Marking {
  char* packed;
  unsigned char* planes;
  size_t bytes;

  Marking(void* base, Matrix points) {
    Arena arena(base);
    packed = arena.take<char>(packed_rows_bytes(kRowTile, points.width));
    planes = arena.take<unsigned char>(kRowTile / 8 * plane_bytes(points.count));
    bytes = arena.bytes();
  }
};

}  // namespace

int cost_sums_count(int points) { return ceil_div(points, kCostBlock); }

void sum_costs(Costs costs, double* sums, Stream stream) {
  with_real(costs.type, [&](auto real) {
    launch<cost_sums_kernel<decltype(real)>>({cost_sums_count(costs.count), kThreads}, stream,
                                             costs, sums);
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

void draw_candidates(Seeding job, const double* fractions, int count, double* sums, double* drawn,
                     Stream stream) {
  sum_costs(job.costs, sums, stream);
  for (int first = 0; first < count; first += Fractions::kMax) {
    Fractions some{};
    const int size = std::min(count - first, Fractions::kMax);
    std::copy_n(fractions + first, size, some.at);
    with_real(job.costs.type, [&](auto real) {
      launch<draw_kernel<decltype(real)>>({size, kThreads}, stream, job.costs, sums, some,
                                          job.candidates + first, drawn + 2 * first);
    });
  }
}

size_t mark_candidates_bytes(Matrix points) { return Marking(nullptr, points).bytes; }

void mark_candidates(Seeding job, int count, Frame frame, const void* packed_points, TilePlan plan,
                     void* marks, Stream stream) {
  const Marking marking(marks, job.points);
  const int width = job.points.width, steps = screen_steps(width);
  Matrix candidates = job.points;
  candidates.ids = job.candidates, candidates.count = count;
  pack_rows(candidates, job.metric, frame, marking.packed, stream);
  run_tile_loop<MarkCloser>(
      packed_product(packed_points, job.points.count, marking.packed, count, steps, plan), plan,
      {job.costs, packed_points, frame.scale, steps, 2 * direct_error<float>(width),
       marking.planes},
      stream);
}

size_t choose_candidate_bytes(int points, int trials) {
  return 512 + trials * (sizeof(int) + sizeof(double) * ceil_div(points, kTrialThreads));
}

void choose_candidate(Seeding job, const int* slots, int count, void* marks, void* workspace,
                      Status* status, Stream stream) {
  Arena arena(workspace);
  Trials trials{job, marks ? Marking(marks, job.points).planes : nullptr, marks ? kWideLane : 1};
  trials.blocks = ceil_div(job.points.count, kTrialThreads * trials.per_lane);
  trials.slots = arena.take<int>(count);
  trials.gains = arena.take<double>(0);
  with_float32_apart(job.points.type, [&](auto real, auto is_float32) {
    using Real = decltype(real);
    constexpr bool kIsFloat32 = is_float32.value;
    for (int first = 0; first < count; first += Slots::kMax) {
      Slots some{};
      const int size = std::min(count - first, Slots::kMax);
      std::copy_n(slots + first, size, some.at);
      launch<gains_kernel<Real, kIsFloat32>>(early({int64_t{size} * trials.blocks, kTrialThreads}),
                                             stream, trials, first, size, some);
    }
    launch<pick_kernel>(early({1, kWarp * std::min(count, kWarp)}), stream, trials, count, status);
    const Event picked(stream);
    launch<commit_kernel<Real, kIsFloat32>>({trials.blocks, kTrialThreads}, stream, trials);
    picked.wait();
  });
}

}  // namespace gpuknn
