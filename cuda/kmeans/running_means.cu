// The steps of mini-batch k-means. Every sum is taken in a fixed order, so a seed gives the same
// bits.
#include "core/matrix.cuh"
#include "core/sort.cuh"
#include "kmeans/costs.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / kWarp;
constexpr int kEach = 4, kSlab = kEach * kWarp;  // features of a lane, and of a block
constexpr int kLabelsEach = 8;

// A warp for each row.
template <class Real>
__global__ __launch_bounds__(kThreads) void row_minima_kernel(const Real* matrix, int rows,
                                                              int columns, Answers answers) {
  follow_earlier_kernel();
  const int64_t row = global_thread() / kWarp;
  if (row >= rows) return;
  Entry<Real> best = Entry<Real>::last();
#pragma unroll 8
  for (int i = threadIdx.x % kWarp; i < columns; i += kWarp) {
    if (const Entry<Real> entry{matrix[row * columns + i], i}; entry < best) best = entry;
  }
  best = warp_argmin(best);
  if (threadIdx.x % kWarp != 0) return;
  static_cast<Real*>(answers.distances)[row] = best.value, answers.indices[row] = best.row;
}

// A block for each slab of each centre. Its warps look for the centre's rows among all the labels.
template <class Real>
__global__ __launch_bounds__(kThreads) void average_kernel(Averaging job) {
  static_assert(kSlab == kThreads);
  __shared__ double parts[kWarps][kSlab];
  follow_earlier_kernel();
  const int width = job.batch.width, slabs = ceil_div(width, kSlab), lane = threadIdx.x % kWarp;
  const int centre = blockIdx.x / slabs, first = blockIdx.x % slabs * kSlab;
  Matrix raw = job.batch;
  raw.normalisers = nullptr;
  double sums[kEach] = {};
  int count = 0;
  for (int start = (threadIdx.x - lane) * kLabelsEach; start < job.batch.count;
       start += kThreads * kLabelsEach) {
    unsigned mine = 0;
#pragma unroll
    for (int j = 0; j < kLabelsEach; ++j) {
      const int i = start + j * kWarp + lane;
      mine |= (i < job.batch.count && job.nearest[row_number(raw, i)] == centre) << j;
    }
    count += __popc(mine);
    for (unsigned any; (any = __ballot_sync(kAllLanes, mine != 0));) {
      const int owner = __ffs(any) - 1;
      const int j = __shfl_sync(kAllLanes, __ffs(mine) - 1, owner);
      if (lane == owner) mine &= mine - 1;
      const int number = row_number(raw, start + j * kWarp + owner);
      const double factor = job.batch.normalisers ? job.batch.normalisers[number].factor : 1;
      Real values[kEach];
      Row<Real>(raw, number).load_raw(values, first + kEach * lane);
#pragma unroll
      for (int f = 0; f < kEach; ++f) sums[f] += values[f] * factor;
    }
  }
#pragma unroll
  for (int f = 0; f < kEach; ++f) parts[threadIdx.x / kWarp][kEach * lane + f] = sums[f];
  const double gained = block_sum(count), held = job.weights[centre], weight = held + gained;

  double shift = 0;
  if (first + threadIdx.x < width) {
    const int64_t place = int64_t{centre} * width + first + threadIdx.x;
    double sum = 0;
    for (const auto& part : parts) sum += part[threadIdx.x];
    const double before = job.before[place];
    const double after = gained > 0 ? held / weight * before + sum / weight : before;
    job.after[place] = after, static_cast<Real*>(job.centres)[place] = static_cast<Real>(after);
    shift = (after - before) * (after - before);
  }
  shift = block_sum(shift);
  if (threadIdx.x != 0) return;
  job.shifts[blockIdx.x] = shift;
  if (first == 0) job.weights[job.count + centre] = weight;
}

// A block for each step.
template <class Real>
__global__ __launch_bounds__(kThreads) void summary_kernel(Averaging job, Costs costs,
                                                           double* out) {
  __shared__ double lightest[kWarps], heaviest[kWarps];
  const int64_t step = blockIdx.x;
  const int n_shifts = job.count * ceil_div(job.batch.width, kSlab);
  double cost = 0, shift = 0, low = kInfinity<double>, high = 0;
  for (int i = threadIdx.x; i < job.batch.count; i += kThreads)
    cost += weighted_cost<Real>(costs, step * job.batch.count + i);
  for (int i = threadIdx.x; i < n_shifts; i += kThreads) shift += job.shifts[step * n_shifts + i];
  for (int i = threadIdx.x; i < job.count; i += kThreads) {
    const double weight = job.weights[(step + 1) * job.count + i];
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

void row_minima(const void* matrix, Element type, int rows, int columns, Answers answers,
                Stream stream) {
  with_real(type, [&](auto real) {
    using Real = decltype(real);
    launch<row_minima_kernel<Real>>(early(grid_for(int64_t{rows} * kWarp, kThreads)), stream,
                                    static_cast<const Real*>(matrix), rows, columns, answers);
  });
}

int shifts_count(int centres, int width) { return centres * ceil_div(width, kSlab); }

void average_batch(Averaging job, Stream stream) {
  with_real(job.batch.type, [&](auto real) {
    launch<average_kernel<decltype(real)>>(
        early({shifts_count(job.count, job.batch.width), kThreads}), stream, job);
  });
}

void summarise_batches(Averaging first, Costs costs, double* out, Stream stream) {
  with_real(costs.type, [&](auto real) {
    launch<summary_kernel<decltype(real)>>({costs.count / first.batch.count, kThreads}, stream,
                                           first, costs, out);
  });
}

}  // namespace gpuknn
