// The steps of mini-batch k-means. Every sum is taken in a fixed order, so a seed gives the same
// bits.
#include "core/matrix.cuh"
#include "core/sort.cuh"
#include "distances/api.h"
#include "kmeans/costs.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarp;
constexpr int kEach = 4, kSlab = kEach * kWarp;  // features of a lane, and of a block
constexpr int kLabelsEach = 8;

// A warp for each row.
template <class Real>
__global__ __launch_bounds__(kThreads) void row_minima_kernel(Nearest job, const Real* matrix,
                                                              Real* distances, int* labels) {
  follow_earlier_kernel();
  const int64_t row = global_thread() / kWarp;
  if (row >= job.points.count) return;
  const int columns = job.centres.count;
  Entry<Real> best = Entry<Real>::last();
#pragma unroll 8
  for (int i = threadIdx.x % kWarp; i < columns; i += kWarp) {
    if (const Entry<Real> entry{matrix[row * columns + i], i}; entry < best) best = entry;
  }
  best = warp_argmin(best);
  if (threadIdx.x % kWarp != 0) return;
  const int number = row_number(job.points, row);
  distances[number] = best.value, job.out[number] = best.row;
  if (labels) labels[number] = best.row;
}

// A block for each slab of each centre. Its warps look for the centre's rows among all the labels.
template <class Real>
__global__ __launch_bounds__(kThreads) void average_kernel(Averaging job, int step) {
  static_assert(kSlab == kThreads);
  __shared__ double parts[kWarps][kSlab];
  follow_earlier_kernel();
  const int width = job.rows.width, slabs = ceil_div(width, kSlab), lane = threadIdx.x % kWarp;
  const int centre = blockIdx.x / slabs, first = blockIdx.x % slabs * kSlab;
  const int first_row = step * job.size;
  const int64_t set = int64_t{step} * job.centres.count + centre;
  Matrix raw = job.rows;
  raw.normalisers = nullptr;
  double sums[kEach] = {};
  double gained = 0;
  for (int start = (threadIdx.x - lane) * kLabelsEach; start < job.size;
       start += kThreads * kLabelsEach) {
    unsigned mine = 0;
#pragma unroll
    for (int j = 0; j < kLabelsEach; ++j) {
      const int i = start + j * kWarp + lane;
      mine |= (i < job.size && job.nearest.indices[first_row + i] == centre) << j;
    }
    for (unsigned any; (any = __ballot_sync(kAllLanes, mine != 0));) {
      const int owner = __ffs(any) - 1;
      const int j = __shfl_sync(kAllLanes, __ffs(mine) - 1, owner);
      if (lane == owner) mine &= mine - 1;
      const int number = first_row + start + j * kWarp + owner;
      const double factor = job.rows.normalisers ? job.rows.normalisers[number].factor : 1;
      const double weight = job.row_weights ? job.row_weights[number] : 1;
      if (lane == 0) gained += weight;
      Real values[kEach];
      Row<Real>(raw, number).load_raw(values, first + kEach * lane);
#pragma unroll
      for (int f = 0; f < kEach; ++f) sums[f] += values[f] * factor * weight;
    }
  }
#pragma unroll
  for (int f = 0; f < kEach; ++f) parts[threadIdx.x / kWarp][kEach * lane + f] = sums[f];
  gained = block_sum(gained);
  const int64_t last_set = set - job.centres.count;
  const double held = step ? job.weights[last_set] : job.first_weights[centre];
  const double weight = held + gained;

  double shift = 0;
  if (first + threadIdx.x < width) {
    const int feature = first + threadIdx.x;
    double sum = 0;
    for (const auto& part : parts) sum += part[threadIdx.x];
    const double before =
        step ? job.means[last_set * width + feature] : job.first_means[set * width + feature];
    const double after = gained > 0 ? held / weight * before + sum / weight : before;
    job.means[set * width + feature] = after;
    static_cast<Real*>(const_cast<void*>(job.centres.data))[int64_t{centre} * width + feature] =
        static_cast<Real>(after);
    shift = (after - before) * (after - before);
  }
  shift = block_sum(shift);
  if (threadIdx.x != 0) return;
  if (job.shifts) job.shifts[int64_t{step} * gridDim.x + blockIdx.x] = shift;
  if (first == 0) job.weights[set] = weight;
}

// A block for each step.
template <class Real>
__global__ __launch_bounds__(kThreads) void summary_kernel(Averaging job, Costs costs,
                                                           double* out) {
  __shared__ double lightest[kWarps], heaviest[kWarps];
  const int64_t step = blockIdx.x;
  const int count = job.centres.count, n_shifts = count * ceil_div(job.rows.width, kSlab);
  double cost = 0, shift = 0, low = kInfinity<double>, high = 0;
  for (int i = threadIdx.x; i < job.size; i += kThreads)
    cost += weighted_cost<Real>(costs, step * job.size + i);
  for (int i = threadIdx.x; i < n_shifts; i += kThreads) shift += job.shifts[step * n_shifts + i];
  for (int i = threadIdx.x; i < count; i += kThreads) {
    const double weight = job.weights[step * count + i];
    low = fmin(low, weight), high = fmax(high, weight);
  }
  low = team_min(low), high = team_max(high);
  if (threadIdx.x % kWarp == 0)
    lightest[threadIdx.x / kWarp] = low, heaviest[threadIdx.x / kWarp] = high;
  cost = block_sum(cost), shift = block_sum(shift);
  if (threadIdx.x != 0) return;
  for (int i = 0; i < kWarps; ++i) low = fmin(low, lightest[i]), high = fmax(high, heaviest[i]);
  out += 4 * step;
  out[0] = cost, out[1] = shift, out[2] = low, out[3] = high;
}

}  // namespace

void nearest_of_all(Nearest job, void* matrix, void* distances, int* labels, Stream stream) {
  direct_distances(job.points, job.centres, {job.metric, 2}, {matrix, job.centres.count}, stream);
  with_real(job.points.type, [&](auto real) {
    using Real = decltype(real);
    launch<row_minima_kernel<Real>>(early(grid_for(int64_t{job.points.count} * kWarp, kThreads)),
                                    stream, job, static_cast<const Real*>(matrix),
                                    static_cast<Real*>(distances), labels);
  });
}

int shifts_count(int centres, int width) { return centres * ceil_div(width, kSlab); }

void average_batches(Averaging job, int first_step, int steps, Stream stream) {
  Matrix batch = job.rows, raw = job.centres;
  batch.count = job.size, raw.normalisers = nullptr;
  for (int step = first_step; step < first_step + steps; ++step) {
    batch.first = step * job.size;
    if (job.distances) {
      nearest_of_all({batch, job.centres, job.metric, job.nearest.indices}, job.distances,
                     job.nearest.distances, nullptr, stream);
    }
    with_real(job.rows.type, [&](auto real) {
      using Real = decltype(real);
      launch<average_kernel<Real>>(early({shifts_count(raw.count, raw.width), kThreads}), stream,
                                   job, step);
    });
    if (auto* const normalisers = const_cast<Normaliser*>(job.centres.normalisers))
      find_normalisers(raw, Normalising::unit, normalisers, nullptr, stream);
  }
}

void summarise_batches(Averaging job, double* out, Stream stream) {
  const Costs costs{job.nearest.distances, job.centres.type, job.metric == Metric::euclidean,
                    job.rows.count, nullptr};
  with_real(costs.type, [&](auto real) {
    launch<summary_kernel<decltype(real)>>({job.rows.count / job.size, kThreads}, stream, job,
                                           costs, out);
  });
}

}  // namespace gpuknn
