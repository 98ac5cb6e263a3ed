// Chooses the centre and scale in which rows are rounded to fp16, from the first 256 rows of a
// view.
//
// Any frame gives exact answers; a good one gives tight bounds. Both statistics therefore ignore
// outliers, which would otherwise cost every other row its precision.
#include "common/matrix.cuh"

namespace gpuknn {
namespace {

constexpr int kSample = 256;

// Sorts the first `count` of the values, one for each thread, by counting.
template <class Real>
__device__ void sort_sample(Real (&values)[kSample], int count) {
  __syncthreads();
  const int mine = threadIdx.x;
  const Real value = mine < count ? values[mine] : 0;
  int rank = 0;
  for (int i = 0; i < count && mine < count; ++i) {
    rank += values[i] < value || (values[i] == value && i < mine);
  }
  __syncthreads();
  if (mine < count) values[rank] = value;
  __syncthreads();
}

// A block for each feature: its mean without the highest and the lowest sixteenth.
template <class Real>
__global__ __launch_bounds__(kSample) void centre_kernel(Matrix rows, Real* centre) {
  __shared__ Real values[kSample];
  const int count = min(rows.count, kSample);
  if (threadIdx.x < count) {
    values[threadIdx.x] = Row<Real>(rows, row_number(rows, threadIdx.x))[blockIdx.x];
  }
  sort_sample(values, count);
  if (threadIdx.x >= kWarp) return;
  const int low = count / 16, high = count - low;
  double mean = 0;
  for (int i = low + threadIdx.x; i < high; i += kWarp) mean += values[i] * (1.0 / (high - low));
  mean = team_sum(mean);
  if (threadIdx.x == 0) {
    centre[blockIdx.x] = fmin(fmax(static_cast<Real>(mean), values[low]), values[high - 1]);
  }
}

// One block. Brings the sample's norms to at most 2^10, which leaves the other rows a factor of 32.
template <class Real>
__global__ __launch_bounds__(1024) void scale_kernel(Matrix rows, const Real* centre,
                                                     double* scale) {
  __shared__ Real extents[kSample];
  const int count = min(rows.count, kSample);
  for (int i = threadIdx.x / kWarp; i < count; i += blockDim.x / kWarp) {
    const Row<Real> row(rows, row_number(rows, i));
    Real extent = 0;
    for (int feature = threadIdx.x % kWarp; feature < rows.width; feature += kWarp) {
      extent = fmax(extent, fabs(row[feature] - centre[feature]));
    }
    extent = team_max(extent);
    if (threadIdx.x % kWarp == 0) extents[i] = fmin(extent, kLargest<Real>);
  }
  sort_sample(extents, count);
  if (threadIdx.x != 0) return;
  const Real usual = extents[count * 7 / 8], largest = extents[count - 1];
  const Real extent = usual > 0 ? fmin(largest, 64 * usual) : largest;
  constexpr int kLimit = std::numeric_limits<Real>::max_exponent - 2;
  const int exponent = extent > 0 ? 9 - ilogb(extent) - (ilogb(double(rows.width)) + 2) / 2 : 0;
  *scale = ldexp(1.0, max(-kLimit, min(exponent, kLimit)));
}

}  // namespace

void choose_frame(Matrix rows, Frame frame, Stream stream) {
  with_real(rows.is_double, [&](auto real) {
    using Real = decltype(real);
    Real* const centre = static_cast<Real*>(frame.centre);
    launch<centre_kernel<Real>>({rows.width, kSample}, stream, rows, centre);
    launch<scale_kernel<Real>>({1, 1024}, stream, rows, centre, frame.scale);
  });
}

}  // namespace gpuknn
