// The weighted sum of each cluster's points, and the centres that follow from them.
//
// Sums are in fixed point, so they are exact and the same in any order. That makes results
// repeatable, and lets an iteration touch only the points that changed cluster. A value, scaled by
// its feature's power of two, is cut into three limbs, each with room for every point; limbs that
// are zero, as most are, cost nothing. The weights are summed as one more feature.
//
// Memory: [copy][cluster][limb][feature]. Small tables have several copies, which spread the
// atomics.

#include "common/matrix.cuh"

namespace gpuknn {
namespace {

constexpr int kLimbs = 3;
constexpr int kUpdateThreads = 1024, kMostPerThread = 8;
constexpr int kAhead = 6;
constexpr int kMoveThreads = 128;

struct Counters {
  unsigned long long changed, unanswered;
  unsigned blocks_done;
};

struct Table {
  int clusters, line, copies;
  double base;  // of a limb
  Counters* counters;
  double* shifts;  // of each centre; -1 for an empty cluster
  unsigned long long* limbs;
  size_t bytes;

  Table(void* memory, Matrix points, int clusters) : clusters(clusters) {
    line = round_up(points.width + 1, 4);
    copies = static_cast<int>(std::clamp<int64_t>((1 << 12) / (int64_t{clusters} * line), 1, 16));
    int bits = 62;
    while ((int64_t{1} << (62 - bits)) < points.count) --bits;
    base = std::ldexp(1.0, std::min(bits, 50));
    Carver carver(memory);
    counters = carver.take<Counters>(1);
    shifts = carver.take<double>(clusters);
    limbs = carver.take<unsigned long long>(size_t{kLimbs} * line * clusters * copies);
    bytes = carver.bytes();
  }

  __device__ unsigned long long* at(int copy, int cluster) const {
    return limbs + (int64_t{copy} * clusters + cluster) * kLimbs * line;
  }

  __device__ double total(int cluster, int feature) const {
    unsigned long long sums[kLimbs] = {};
#pragma unroll 4
    for (int copy = 0; copy < copies; ++copy) {
      for (int limb = 0; limb < kLimbs; ++limb)
        sums[limb] += at(copy, cluster)[limb * line + feature];
    }
    double total = 0;
    for (int limb = kLimbs - 1; limb >= 0; --limb) {
      total = (total + static_cast<long long>(sums[limb])) * (1 / base);
    }
    return total;
  }
};

// A sum on its way to `place` in the table. The last limb is so rarely needed that it goes at once.
struct Partial {
  long long limbs[kLimbs - 1] = {};

  // For a value of magnitude about 1 at most.
  __device__ void add(double value, const Table& table, unsigned long long* place) {
    for (long long& limb : limbs) limb += take_limb(value, table.base);
    if (value != 0) send(take_limb(value, table.base), place + (kLimbs - 1) * table.line);
  }

  __device__ void flush(const Table& table, unsigned long long* place) {
#pragma unroll
    for (int i = 0; i < kLimbs - 1; ++i) send(limbs[i], place + i * table.line), limbs[i] = 0;
  }

 private:
  __device__ static long long take_limb(double& value, double base) {
    constexpr double kRounder = 0x1.8p52;  // adding this leaves an integer in the low bits
    const double rounded = fma(value, base, kRounder);
    value = fma(value, base, kRounder - rounded);
    return __double_as_longlong(rounded) - __double_as_longlong(kRounder);
  }

  __device__ static void send(long long limb, unsigned long long* to) {
    if (limb != 0) atomicAdd(to, static_cast<unsigned long long>(limb));
  }
};

// Lists the moves of this block's points in dynamic shared memory, with those of one cluster
// together, and returns how many. A move is (cluster, point in the block, whether it leaves).
__device__ int list_moves(const Clusters& job, const Table& table, int point_bits,
                          unsigned* moves) {
  __shared__ int ends[kUpdateThreads], warp_ends[kWarp];
  const int first = blockIdx.x * job.block_points;
  const int count = min(job.block_points, job.points.count - first);
  int to[kMostPerThread], from[kMostPerThread];
  int changed = 0;
  bool unanswered = false;
#pragma unroll
  for (int j = 0; j < kMostPerThread; ++j) {
    const int i = first + min(j * kUpdateThreads + int(threadIdx.x), count - 1);
    to[j] = static_cast<int>(job.nearest[i]), from[j] = job.labels[i];
  }
  ends[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kMostPerThread; ++j) {
    unanswered |= to[j] == kUnanswered;
    if (j * kUpdateThreads + threadIdx.x >= count || to[j] == from[j] || to[j] == kUnanswered) {
      to[j] = from[j] = -1;
      continue;
    }
    job.labels[first + j * kUpdateThreads + threadIdx.x] = to[j], ++changed;
    atomicAdd(&ends[to[j] % kUpdateThreads], 1);
    if (from[j] >= 0) atomicAdd(&ends[from[j] % kUpdateThreads], 1);
  }
  if (__syncthreads_or(unanswered) && threadIdx.x == 0)
    atomicAdd(&table.counters->unanswered, 1ull);

  // A counting sort, with a bucket for each thread.
  const int end = running_sum(ends[threadIdx.x]);
  if (threadIdx.x % kWarp == kWarp - 1) warp_ends[threadIdx.x / kWarp] = end;
  __syncthreads();
  const int mine = warp_ends[threadIdx.x % kWarp], total = team_sum(mine);
  ends[threadIdx.x] = end + team_sum(threadIdx.x % kWarp < threadIdx.x / kWarp ? mine : 0);
  const double all_changed = block_sum(changed);
  if (threadIdx.x == 0)
    atomicAdd(&table.counters->changed, static_cast<unsigned long long>(all_changed));
#pragma unroll
  for (int j = 0; j < 2 * kMostPerThread; ++j) {
    const int cluster = j % 2 ? from[j / 2] : to[j / 2];
    if (cluster < 0) continue;
    const unsigned point = unsigned(cluster) << point_bits | (j / 2 * kUpdateThreads + threadIdx.x);
    moves[atomicAdd(&ends[cluster % kUpdateThreads], -1) - 1] = 2 * point + j % 2;
  }
  __syncthreads();
  return total;
}

// Atomics on the table are the slow part, so each team of lanes takes a stretch of the sorted
// moves, four features a lane, and adds up those of one cluster in its registers.
template <class Real>
__global__ __launch_bounds__(kUpdateThreads) void update_kernel(Clusters job, Table table,
                                                                int point_bits) {
  follow_earlier_kernel();
  unsigned* const moves = reinterpret_cast<unsigned*>(dynamic_shared());
  const int total = list_moves(job, table, point_bits, moves);
  const int width = job.points.width, lanes = lanes_for(ceil_div(width, 4));
  const int share = ceil_div(total, kUpdateThreads / lanes), team = threadIdx.x / lanes;
  const int start = team * share, stop = min(start + share, total);
  const int copy = (blockIdx.x + team) % table.copies;
  const int lane = threadIdx.x % lanes, first_point = blockIdx.x * job.block_points;
  const auto point_of = [&](unsigned move) {
    return first_point + (move / 2 & ((1 << point_bits) - 1));
  };

  for (int first = 0; first < width; first += 4 * lanes) {
    const auto part_of = [&](unsigned move) {
      return static_cast<const Real*>(job.points.data) + int64_t{width} * point_of(move) + first;
    };
    const int features = width - first;
    const auto prefetch = [&](int i) {
      if (i < stop && 4 * lane < features) prefetch_line(part_of(moves[i]) + 4 * lane);
    };
    double shrinks[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) shrinks[j] = job.shrinks[min(first + lane + j * lanes, width - 1)];
    for (int i = 1; i < kAhead; ++i) prefetch(start + i);

    Partial sums[4], weights;
    for (int i = start; i < stop; ++i) {
      const unsigned move = moves[i], cluster = move / 2 >> point_bits;
      const Real* const part = part_of(move) + lane;
      Real values[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) values[j] = lane + j * lanes < features ? part[j * lanes] : 0;
      prefetch(i + kAhead);
      double weight = move % 2 ? -1 : 1, factor = 1;
      if (job.weights) weight *= job.weights[point_of(move)] * job.weight_shrink;
      if (job.points.normalisers) factor = job.points.normalisers[point_of(move)].factor;
      unsigned long long* const place = table.at(copy, cluster) + first + lane;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums[j].add(values[j] * factor * shrinks[j] * weight, table, place + j * lanes);
      }
      if (first + lane == 0) weights.add(weight, table, place + width);

      if (i + 1 < stop && moves[i + 1] / 2 >> point_bits == cluster) continue;
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[j].flush(table, place + j * lanes);
      if (first + lane == 0) weights.flush(table, place + width);
    }
  }
}

// A block for each cluster. The last one to finish reports on them all.
template <class Real>
__global__ __launch_bounds__(kMoveThreads) void move_kernel(Clusters job, Table table, bool unit,
                                                            const Real* from, Real* to,
                                                            Status* status) {
  follow_earlier_kernel();
  const int width = job.points.width, cluster = blockIdx.x;
  from += int64_t{cluster} * width, to += int64_t{cluster} * width;
  const double weight = table.total(cluster, width);
  const auto mean = [&](int f) { return table.total(cluster, f) / weight / job.shrinks[f]; };
  double norm = 1, shift = 0;
  if (unit) {
    double square = 0;
    for (int f = threadIdx.x; f < width; f += kMoveThreads) square += mean(f) * mean(f);
    square = block_sum(square);
    if (square > 0) norm = sqrt(square);
  }
  for (int f = threadIdx.x; f < width; f += kMoveThreads) {
    to[f] = weight != 0 ? static_cast<Real>(mean(f) / norm) : from[f];
    shift += (double{to[f]} - from[f]) * (double{to[f]} - from[f]);
  }
  shift = block_sum(shift);

  bool last = false;
  if (threadIdx.x == 0) {
    table.shifts[cluster] = weight != 0 ? shift : -1;
    __threadfence();
    last = atomicAdd(&table.counters->blocks_done, 1u) == gridDim.x - 1;
  }
  if (!__syncthreads_or(last)) return;
  __threadfence();
  double total = 0, empty = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < table.clusters; i += kMoveThreads) {
    const double moved = __ldcg(table.shifts + i);
    total += fmax(moved, 0.0), empty += moved < 0;
  }
  total = block_sum(total), empty = block_sum(empty);
  if (threadIdx.x != 0) return;
  Counters& counters = *table.counters;
  status->report[0] = static_cast<double>(counters.changed);
  status->report[1] = total;
  status->report[2] = empty;
  status->report[3] = static_cast<double>(counters.unanswered);
  // With points left out the step will be taken again, and must still count these changes.
  counters = {counters.unanswered ? counters.changed : 0, 0, 0};
}

__global__ void totals_kernel(Clusters job, Table table, int first, double* out) {
  const int count = job.points.width + 1 - first;
  const int64_t i = global_thread();
  if (i >= int64_t{table.clusters} * count) return;
  const int feature = first + i % count;
  const double shrink = feature < job.points.width ? job.shrinks[feature] : 1;
  out[i] = table.total(i / count, feature) / shrink / job.weight_shrink;
}

Table table_of(const Clusters& job) {
  Matrix all = job.points;
  all.count = std::max(all.count, job.all_points);
  return {job.table, all, job.count};
}

}  // namespace

size_t cluster_table_bytes(Matrix points, int clusters) {
  return Table(nullptr, points, clusters).bytes;
}

void clear_sums(Clusters job, Stream stream) {
  const auto cuda_stream = static_cast<cudaStream_t>(stream);
  check(cudaMemsetAsync(job.table, 0, table_of(job).bytes, cuda_stream));
  check(cudaMemsetAsync(job.labels, 0xff, sizeof(int) * job.points.count, cuda_stream));
}

void update_sums(Clusters job, Stream stream) {
  int point_bits = 0;
  while (1 << point_bits < job.block_points) ++point_bits;
  const Grid grid{ceil_div(job.points.count, job.block_points), kUpdateThreads,
                  2 * sizeof(unsigned) * job.block_points};
  with_real(job.points.is_double, [&](auto real) {
    launch<update_kernel<decltype(real)>>(early(grid), stream, job, table_of(job), point_bits);
  });
}

void move_centres(Clusters job, bool unit, const void* from, void* to, Status* status,
                  Stream stream) {
  with_real(job.points.is_double, [&](auto real) {
    using Real = decltype(real);
    launch<move_kernel<Real>>(early({job.count, kMoveThreads}), stream, job, table_of(job), unit,
                              static_cast<const Real*>(from), static_cast<Real*>(to), status);
  });
}

void read_sums(Clusters job, int first_feature, double* out, Stream stream) {
  const int64_t count = int64_t{job.count} * (job.points.width + 1 - first_feature);
  launch<totals_kernel>({ceil_div(count, 256), 256}, stream, job, table_of(job), first_feature,
                        out);
}

}  // namespace gpuknn
