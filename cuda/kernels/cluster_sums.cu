// The weighted sum of each cluster's points, and the centres that follow from them.
//
// Sums are in fixed point, so they are exact and the same in any order. That makes results
// repeatable, and lets an iteration touch only the points that changed cluster. A value, scaled by
// its feature's power of two, is cut into three limbs, each with room for every point; limbs that
// are zero, as most are, cost nothing. The weights are summed as one more feature.
//
// Memory: [copy][cluster][limb][feature]. Small tables have several copies, which spread the
// atomics.
#include "common/gather.cuh"
#include "common/matrix.cuh"

namespace gpuknn {
namespace {

constexpr int kLimbs = 3;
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
    copies = static_cast<int>(std::clamp<int64_t>((1 << 15) / (int64_t{clusters} * line), 1, 64));
    int bits = 62;
    while ((int64_t{1} << (62 - bits)) < points.count) --bits;
    base = std::ldexp(1.0, std::min(bits, 52));
    Carver carver(memory);
    counters = carver.take<Counters>(1);
    shifts = carver.take<double>(clusters);
    limbs = carver.take<unsigned long long>(size_t{kLimbs} * line * clusters * copies);
    bytes = carver.bytes();
  }

  __device__ unsigned long long* at(int copy, int cluster) const {
    return limbs + (int64_t{copy} * clusters + cluster) * kLimbs * line;
  }

  // Moves a value of magnitude at most 1 from one cluster, if any, to another.
  __device__ void move(double value, unsigned long long* from, unsigned long long* to) const {
    for (int limb = 0; limb < kLimbs && value != 0; ++limb) {
      const double whole = rint(value *= base);
      value -= whole;
      if (whole == 0) continue;
      const auto amount = static_cast<unsigned long long>(static_cast<long long>(whole));
      atomicAdd(to + limb * line, amount);
      if (from) atomicAdd(from + limb * line, -amount);
    }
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

// A block lists its points whose nearest centre is not the one they are counted in, and gives each
// a team of lanes.
template <class Real>
__global__ __launch_bounds__(kGatherThreads) void update_kernel(Clusters job, Table table) {
  __shared__ int moved[kMostGathered];
  bool unanswered = false;
  const int count = gather_rows(
      job.points.count, moved,
      [&](int i) { return make_int2(static_cast<int>(job.nearest[i]), job.labels[i]); },
      [&](int, int2 labels) {
        unanswered |= labels.x == kUnanswered;
        return labels.x != labels.y && labels.x != kUnanswered;
      });
  if (__syncthreads_or(unanswered) && threadIdx.x == 0)
    atomicAdd(&table.counters->unanswered, 1ull);
  if (threadIdx.x == 0 && count > 0) atomicAdd(&table.counters->changed, 1ull * count);

  const int width = job.points.width, lanes = lanes_for(width + 1);
  for (int i = threadIdx.x / lanes; i < count; i += kGatherThreads / lanes) {
    const int point = moved[i], old = job.labels[point], copy = point % table.copies;
    const Row<Real> row(job.points, point);
    const double weight = job.weights ? job.weights[point] * job.weight_shrink : 1;
    unsigned long long* const from = old >= 0 ? table.at(copy, old) : nullptr;
    unsigned long long* const to = table.at(copy, static_cast<int>(job.nearest[point]));
    for (int first = threadIdx.x % lanes; first <= width; first += 4 * lanes) {
      double values[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int feature = first + j * lanes;
        values[j] =
            feature < width ? row[feature] * __ldg(job.shrinks + feature) : feature == width;
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int feature = first + j * lanes;
        table.move(values[j] * weight, from ? from + feature : nullptr, to + feature);
      }
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += kGatherThreads) {
    job.labels[moved[i]] = static_cast<int>(job.nearest[moved[i]]);
  }
}

// A block for each cluster. The last one to finish reports on them all.
template <class Real>
__global__ __launch_bounds__(kMoveThreads) void move_kernel(Clusters job, Table table, bool unit,
                                                            const Real* from, Real* to,
                                                            Status* status) {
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

Table table_of(const Clusters& job) { return {job.table, job.points, job.count}; }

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
  with_real(job.points.is_double, [&](auto real) {
    launch<update_kernel<decltype(real)>>(gather_grid(job.points.count), stream, job,
                                          table_of(job));
  });
}

void move_centres(Clusters job, bool unit, const void* from, void* to, Status* status,
                  Stream stream) {
  with_real(job.points.is_double, [&](auto real) {
    using Real = decltype(real);
    launch<move_kernel<Real>>({job.count, kMoveThreads}, stream, job, table_of(job), unit,
                              static_cast<const Real*>(from), static_cast<Real*>(to), status);
  });
}

void read_sums(Clusters job, int first_feature, double* out, Stream stream) {
  const int64_t count = int64_t{job.count} * (job.points.width + 1 - first_feature);
  launch<totals_kernel>({ceil_div(count, 256), 256}, stream, job, table_of(job), first_feature,
                        out);
}

}  // namespace gpuknn
