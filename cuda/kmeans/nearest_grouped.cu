// Many small nearest-centre problems in one launch: the parts of product quantisation.
//
// A block holds one group's centres in shared memory, and a thread a few of its points in
// registers. It finds the best run of 16 centres by |c|^2 / 2 - x.c, which takes half the
// instructions of subtracting, and then looks into that run by subtraction. Residuals lie about the
// origin, so the expanded form can only mistake near-ties. In one dimension, where centres crowd,
// it subtracts throughout, which is as quick there.
#include "core/matrix.cuh"
#include "kmeans/api.h"

namespace gpuknn {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxCentres = 256;
constexpr int kCentreRun = 16;

template <int Width>
constexpr int kPoints = Width <= 4 ? 8 : 32 / Width;

template <int Width>
struct Point : Vector<float, Width> {
  __device__ static Point of(const Matrix& matrix, int64_t number) {
    const float* const row = static_cast<const float*>(matrix.data) + number * matrix.width;
    if (matrix.width == Width) return *reinterpret_cast<const Point*>(row);
    Point point;
#pragma unroll
    for (int f = 0; f < Width; ++f) point.at[f] = f < matrix.width ? row[f] : 0;
    return point;
  }
};

// The counts in `job` are those of one group.
template <int Width>
__global__ __launch_bounds__(kThreads) void grouped_kernel(Nearest job, int blocks_each) {
  using P = Point<Width>;
  constexpr int kMine = kPoints<Width>;
  __shared__ __align__(16) P centres[kMaxCentres];
  __shared__ __align__(16) float biases[kMaxCentres];
  const int64_t group = blockIdx.x / blocks_each;
  const int first = blockIdx.x % blocks_each * kThreads * kMine + threadIdx.x;
  // The last run is filled up with copies of the last centre.
  const int count = round_up(job.centres.count, kCentreRun);
  for (int i = threadIdx.x; i < count; i += kThreads) {
    const P centre = P::of(job.centres, group * job.centres.count + min(i, job.centres.count - 1));
    float square = 0;
    for (const float value : centre.at) square = fmaf(value, value, square);
    centres[i] = centre, biases[i] = square / 2;
  }
  P points[kMine];
  float best[kMine];
  int best_run[kMine] = {};
#pragma unroll
  for (int p = 0; p < kMine; ++p) {
    points[p] = P::of(job.points,
                      group * job.points.count + min(first + p * kThreads, job.points.count - 1));
    best[p] = kInfinity<float>;
  }
  __syncthreads();

#pragma unroll 1
  for (int run = 0; run < count; run += kCentreRun) {
    float lowest[kMine];
#pragma unroll
    for (int p = 0; p < kMine; ++p) lowest[p] = best[p];
#pragma unroll(Width <= 4 ? kCentreRun : 4)
    for (int i = 0; i < kCentreRun; ++i) {
      const P centre = centres[run + i];
#pragma unroll
      for (int p = 0; p < kMine; ++p) {
        float score = biases[run + i];
#pragma unroll
        for (int f = 0; f < Width; ++f) score = fmaf(-points[p].at[f], centre.at[f], score);
        if (Width == 1) score = fabsf(points[p].at[0] - centre.at[0]);
        lowest[p] = fminf(lowest[p], score);
      }
    }
#pragma unroll
    for (int p = 0; p < kMine; ++p) {
      if (lowest[p] < best[p]) best[p] = lowest[p], best_run[p] = run;
    }
  }

#pragma unroll
  for (int p = 0; p < kMine; ++p) {
    float min_sum = kInfinity<float>;
    int nearest = best_run[p];
#pragma unroll 4
    for (int i = 0; i < kCentreRun; ++i) {
      // Lanes start at different places, since all runs begin in the same bank.
      const int at = best_run[p] + (i + threadIdx.x) % kCentreRun;
      const P centre = centres[at];
      float sum = 0;
#pragma unroll
      for (int f = 0; f < Width; ++f) {
        const float gap = points[p].at[f] - centre.at[f];
        sum = fmaf(gap, gap, sum);
      }
      if ((sum < min_sum) | ((sum == min_sum) & (at < nearest))) min_sum = sum, nearest = at;
    }
    if (first + p * kThreads >= job.points.count) break;
    job.out[group * job.points.count + first + p * kThreads] = group * job.centres.count + nearest;
  }
}

template <int Width = 1>
void start(Nearest job, int groups, Stream stream) {
  if constexpr (Width < 16) {
    if (job.points.width > Width) return start<2 * Width>(job, groups, stream);
  }
  const int blocks = ceil_div(job.points.count, kThreads * kPoints<Width>);
  launch<grouped_kernel<Width>>({int64_t{groups} * blocks, kThreads}, stream, job, blocks);
}

__global__ void number_through_kernel(int64_t* out, int count, int points_each, int centres_each) {
  if (const int64_t i = global_thread(); i < count) out[i] += i / points_each * centres_each;
}

}  // namespace

void nearest_grouped(Nearest job, int groups, Stream stream) {
  job.points.count /= groups, job.centres.count /= groups;
  start(job, groups, stream);
}

void number_through_groups(Nearest job, int groups, Stream stream) {
  launch<number_through_kernel>(grid_for(job.points.count, kThreads), stream, job.out,
                                job.points.count, job.points.count / groups,
                                job.centres.count / groups);
}

}  // namespace gpuknn
