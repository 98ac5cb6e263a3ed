// The weighted sum of each cluster's points, and the centres that follow from them.
//
// Sums are in fixed point, so they are exact and the same in any order. That makes results
// repeatable, and lets an iteration touch only the points that changed cluster. A value, scaled by
// its feature's power of two, is cut into three limbs, each with room for every point; limbs that
// are zero, as most are, cost nothing. The weights are summed as one more feature.
//
// Memory: [copy][cluster][limb][column]. Small tables have several copies, which spread the
// atomics. A lane takes four features in a row, so the columns are in the order of feature % 4:
// neighbouring lanes then add to neighbouring places. The weights come last.

#include "core/matrix.cuh"
#include "kmeans/api.h"

namespace gpuknn {
namespace {

constexpr int kLimbs = 3;
constexpr int kUpdateThreads = 1024, kMaxPerThread = 8;
constexpr int kWeighingThreads = 256;
constexpr int kAhead = 6;
constexpr int kMoveThreads = 128;

struct Counters {
  unsigned long long changed, unanswered;
  unsigned blocks_done;
};

struct Table {
  int clusters, quarter, stride, copies;
  double base;  // of a limb
  Counters* counters;
  double* shifts;  // of each centre; -1 for an empty cluster
  unsigned long long* limbs;
  size_t bytes;

  Table(void* memory, Matrix points, int clusters) : clusters(clusters) {
    quarter = ceil_div(points.width, 4), stride = 4 * quarter + 4;
    copies = static_cast<int>(std::clamp<int64_t>((1 << 12) / (int64_t{clusters} * stride), 1, 16));
    int bits = 62;
    while ((int64_t{1} << (62 - bits)) < points.count) --bits;
    base = std::ldexp(1.0, std::min(bits, 50));
    Arena arena(memory);
    counters = arena.take<Counters>(1);
    shifts = arena.take<double>(clusters);
    limbs = arena.take<unsigned long long>(size_t{kLimbs} * stride * clusters * copies);
    bytes = arena.bytes();
  }

  __device__ unsigned long long* at(int copy, int cluster) const {
    return limbs + uint64_t{unsigned(copy * clusters + cluster)} * unsigned(kLimbs * stride);
  }

  __device__ int column_of(int feature) const { return feature % 4 * quarter + feature / 4; }
  __device__ int weights_column() const { return 4 * quarter; }

  __device__ double total(int cluster, int column) const {
    unsigned long long sums[kLimbs] = {};
#pragma unroll 4
    for (int copy = 0; copy < copies; ++copy) {
      for (int limb = 0; limb < kLimbs; ++limb)
        sums[limb] += at(copy, cluster)[limb * stride + column];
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

  // Adds the first limb of a value of magnitude about 1 at most, and returns what is left of it.
  // With the base negated, it subtracts.
  __device__ double add(double value, double base) {
    limbs[0] += take_limb(value, base);
    return value;
  }

  __device__ void add_rest(double rest, const Table& table, unsigned long long* place) {
    limbs[1] += take_limb(rest, table.base);
    if (rest != 0) send(take_limb(rest, table.base), place + (kLimbs - 1) * table.stride);
  }

  __device__ void flush(const Table& table, unsigned long long* place) {
#pragma unroll
    for (int i = 0; i < kLimbs - 1; ++i) send(limbs[i], place + i * table.stride), limbs[i] = 0;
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

// The moves of a block's points. Each is (cluster, point in the block, whether it leaves).
struct Moves {
  unsigned* all;
  int point_bits, first_point;

  __device__ unsigned cluster(int i) const { return all[i] / 2 >> point_bits; }
  __device__ int point(int i) const { return first_point + (all[i] / 2 & ((1 << point_bits) - 1)); }
  __device__ double signed_base(int i, double base) const { return all[i] % 2 ? -base : base; }
  __device__ bool ends_run(int i, int stop) const {
    return i + 1 == stop || cluster(i + 1) != cluster(i);
  }
};

// Lists the moves, with those of one cluster together, and returns how many.
__device__ int list_moves(const Clusters& job, const Table& table, const Moves& moves) {
  __shared__ int ends[kUpdateThreads], warp_ends[kWarp];
  const int first = moves.first_point;
  const int count = min(job.block_points, job.points.count - first);
  int to[kMaxPerThread], from[kMaxPerThread];
  int changed = 0;
  bool unanswered = false;
#pragma unroll
  for (int j = 0; j < kMaxPerThread; ++j) {
    const int i = first + min(j * kUpdateThreads + int(threadIdx.x), count - 1);
    to[j] = static_cast<int>(job.nearest[i]), from[j] = job.labels[i];
  }
  ends[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kMaxPerThread; ++j) {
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
  const int end = warp_inclusive_sum(ends[threadIdx.x]);
  if (threadIdx.x % kWarp == kWarp - 1) warp_ends[threadIdx.x / kWarp] = end;
  __syncthreads();
  const int mine = warp_ends[threadIdx.x % kWarp], total = team_sum(mine);
  ends[threadIdx.x] = end + team_sum(threadIdx.x % kWarp < threadIdx.x / kWarp ? mine : 0);
  const double all_changed = block_sum(changed);
  if (threadIdx.x == 0)
    atomicAdd(&table.counters->changed, static_cast<unsigned long long>(all_changed));
#pragma unroll
  for (int j = 0; j < 2 * kMaxPerThread; ++j) {
    const int cluster = j % 2 ? from[j / 2] : to[j / 2];
    if (cluster < 0) continue;
    const unsigned point =
        unsigned(cluster) << moves.point_bits | (j / 2 * kUpdateThreads + threadIdx.x);
    moves.all[atomicAdd(&ends[cluster % kUpdateThreads], -1) - 1] = 2 * point + j % 2;
  }
  __syncthreads();
  return total;
}

// A thread for each stretch of the moves.
__device__ void add_weights(const Clusters& job, const Table& table, const Moves& moves,
                            int total) {
  const int share = ceil_div(total, kWeighingThreads);
  const int start = threadIdx.x * share, stop = min(start + share, total);
  Partial sum;
  for (int i = start; i < stop; ++i) {
    const double weight = job.weights ? job.weights[moves.point(i)] * job.weight_shrink : 1;
    unsigned long long* const place =
        table.at(threadIdx.x % table.copies, moves.cluster(i)) + table.weights_column();
    sum.add_rest(sum.add(weight, moves.signed_base(i, table.base)), table, place);
    if (moves.ends_run(i, stop)) sum.flush(table, place);
  }
}

// Atomics on the table are the slow part, so each team of lanes takes a stretch of the sorted
// moves, four features a lane, and adds up those of one cluster in its registers.
template <class Stored, class Real>
__global__ __launch_bounds__(kUpdateThreads) void update_kernel(Clusters job, Table table,
                                                                int point_bits) {
  follow_earlier_kernel();
  const Moves moves{reinterpret_cast<unsigned*>(dynamic_shared()), point_bits,
                    static_cast<int>(blockIdx.x) * job.block_points};
  const int total = list_moves(job, table, moves);
  add_weights(job, table, moves, total);
  const int width = job.points.width, lanes = lanes_for(ceil_div(width, 4));
  const int share = ceil_div(total, kUpdateThreads / lanes), team = threadIdx.x / lanes;
  const int start = team * share, stop = min(start + share, total);
  const int copy = (blockIdx.x + team) % table.copies, lane = threadIdx.x % lanes;
  const bool aligned = width % 4 == 0 && reinterpret_cast<uintptr_t>(job.points.data) % 16 == 0;

  for (int first = 4 * lane; first < width && start < stop; first += 4 * lanes) {
    const Stored* const features = static_cast<const Stored*>(job.points.data) + first;
    const auto part_of = [&](int point) {
      return features + uint64_t{unsigned(width)} * unsigned(point);
    };
    const auto prefetch = [&](int i) { prefetch_l2(part_of(moves.point(min(i, stop - 1)))); };
    const auto place = [&](int i) { return table.at(copy, moves.cluster(i)) + first / 4; };
    double shrinks[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) shrinks[j] = job.shrinks[min(first + j, width - 1)];
    for (int i = 0; i < kAhead; ++i) prefetch(start + i);

    Partial sums[4];
    for (int i = start; i < stop; ++i) {
      const int point = moves.point(i);
      Vector<Stored, 4> loaded;
      if (const Stored* const part = part_of(point); aligned) {
        loaded = *reinterpret_cast<const decltype(loaded)*>(part);
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) loaded.at[j] = first + j < width ? part[j] : Stored{};
      }
      prefetch(i + kAhead);
      double values[4];
      if (job.weights || job.points.normalisers) {
        const double weight = job.weights ? job.weights[point] * job.weight_shrink : 1;
        const double factor = job.points.normalisers ? job.points.normalisers[point].factor : 1;
#pragma unroll
        for (int j = 0; j < 4; ++j)
          values[j] = widen<Real>(loaded.at[j]) * factor * shrinks[j] * weight;
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) values[j] = widen<Real>(loaded.at[j]) * shrinks[j];
      }

      const double base = moves.signed_base(i, table.base);
      bool has_rest = false;
#pragma unroll
      for (int j = 0; j < 4; ++j) has_rest |= (values[j] = sums[j].add(values[j], base)) != 0;
      if (has_rest) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          sums[j].add_rest(values[j], table, place(i) + j * table.quarter);
      }
      if (!moves.ends_run(i, stop)) continue;
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[j].flush(table, place(i) + j * table.quarter);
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
  const double weight = table.total(cluster, table.weights_column());
  const auto mean = [&](int f) {
    return table.total(cluster, table.column_of(f)) / weight / job.shrinks[f];
  };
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

__global__ void totals_kernel(Clusters job, Table table, int first, double* out, Status* status) {
  const int count = job.points.width + 1 - first;
  const int64_t i = global_thread();
  if (i >= int64_t{table.clusters} * count) return;
  if (i == 0) out[int64_t{table.clusters} * count] = static_cast<double>(table.counters->changed);
  if (i == 0 && table.counters->unanswered) {
    status->has_unanswered = true, table.counters->unanswered = 0;
  }
  const int feature = first + i % count;
  const bool is_weight = feature == job.points.width;
  const double total =
      table.total(i / count, is_weight ? table.weights_column() : table.column_of(feature));
  out[i] = total / (is_weight ? 1 : job.shrinks[feature]) / job.weight_shrink;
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
  fill_bytes(job.table, 0, table_of(job).bytes, stream);
  fill_bytes(job.labels, 0xff, sizeof(int) * job.points.count, stream);
}

void update_sums(Clusters job, Stream stream) {
  int point_bits = 0;
  while (1 << point_bits < job.block_points) ++point_bits;
  const Grid grid{ceil_div(job.points.count, job.block_points), kUpdateThreads,
                  2 * sizeof(unsigned) * job.block_points};
  with_stored(job.points.type, [&](auto stored, auto real) {
    launch<update_kernel<decltype(stored), decltype(real)>>(early(grid), stream, job, table_of(job),
                                                            point_bits);
  });
}

void move_centres(Clusters job, bool unit, const void* from, void* to, Status* status,
                  Stream stream) {
  with_real(job.points.type, [&](auto real) {
    using Real = decltype(real);
    launch<move_kernel<Real>>(early({job.count, kMoveThreads}), stream, job, table_of(job), unit,
                              static_cast<const Real*>(from), static_cast<Real*>(to), status);
  });
}

void read_sums(Clusters job, int first_feature, double* out, Status* status, Stream stream) {
  const int64_t count = int64_t{job.count} * (job.points.width + 1 - first_feature);
  launch<totals_kernel>(grid_for(count, 256), stream, job, table_of(job), first_feature, out,
                        status);
}

}  // namespace gpuknn
