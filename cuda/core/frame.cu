// Chooses the centre and scale in which rows are rounded, from a sample of them.
//
// Any frame gives exact answers; a good one gives tight bounds. Both statistics therefore ignore
// outliers, which would otherwise cost every other row its precision.
#include "core/matrix.cuh"
#include "core/sort.cuh"

namespace gpuknn {
namespace {

constexpr int kSample = 256;

// The golden ratio spreads a sample evenly, however the rows are sorted or repeat.
template <class Real>
__device__ Row<Real> sampled_row(const Matrix& rows, int i) {
  return Row<Real>(rows, row_number(rows, uint64_t{i * 0x9e3779b9u} * rows.count >> 32));
}

// A warp for each feature: the mean of 32 rows, without the highest and the lowest four.
template <class Real>
__global__ void centre_kernel(Matrix rows, Real* centre) {
  follow_earlier_kernel();
  const int64_t feature = global_thread() / kWarp;
  if (feature >= rows.width) return;
  const int lane = threadIdx.x % kWarp;
  const Real value = sampled_row<Real>(rows, lane)[feature];
  int rank = 0;
  for (int i = 0; i < kWarp; ++i) {
    const Real other = __shfl_sync(kAllLanes, value, i);
    rank += other < value || (other == value && i < lane);
  }
  const bool kept = rank >= 4 && rank < kWarp - 4;
  const Real low = team_min(kept ? value : kMaxFinite<Real>);
  const Real high = team_max(kept ? value : -kMaxFinite<Real>);
  const Real mean = team_sum(kept ? value * (Real{1} / 24) : 0);
  if (lane == 0) centre[feature] = fmin(fmax(mean, low), high);  // exact for a constant feature
}

// One block, with four lanes for each row. Brings the sample's norms to at most 2^7, which leaves
// the other rows a factor of 256.
template <class Real>
__global__ __launch_bounds__(4 * kSample) void scale_kernel(Matrix rows, const Real* centre,
                                                            double* scale) {
  __shared__ Entry<Real> extents[kSample];
  __shared__ double squares[kSample];
  const int i = threadIdx.x / 4;
  const Row<Real> row = sampled_row<Real>(rows, i);
  const Row<Real> middle(matrix_of(centre, 1, rows.width, real_type(rows.type)), 0);
  Real reach = 0, square = 0;
  for (int first = threadIdx.x % 4 * 8; first < rows.width; first += 32) {
    Real values[8], middles[8];
    row.load(values, first), middle.template load<kRealTypes<Real>>(middles, first);
    for (int j = 0; j < 8; ++j) {
      const Real gap = values[j] - middles[j];
      reach = fmax(reach, fabs(gap)), square = fma(gap, gap, square);
    }
  }
  reach = team_max(reach, 4), square = team_sum(square, 4);
  if (threadIdx.x % 4 == 0) extents[i] = {fmin(reach, kMaxFinite<Real>), i}, squares[i] = square;
  __syncthreads();
  block_sort(extents, kSample, kSample);
  if (threadIdx.x != 0) return;
  const Real usual = extents[kSample * 7 / 8].value, largest = extents[kSample - 1].value;
  const Real extent = usual > 0 ? fmin(largest, 64 * usual) : largest;
  constexpr int kLimit = std::numeric_limits<Real>::max_exponent - 2;
  const int exponent = extent > 0 ? 6 - ilogb(extent) - (ilogb(double(rows.width)) + 2) / 2 : 0;
  scale[0] = ldexp(1.0, max(-kLimit, min(exponent, kLimit)));
  const double norm = sqrt(squares[extents[kSample * 7 / 8].row]) * scale[0];
  scale[1] = norm > 0x1p-20 && norm < 0x1p20 ? norm : 32;
}

}  // namespace

void choose_centre(Matrix rows, void* centre, Stream stream) {
  with_real(rows.type, [&](auto real) {
    using Real = decltype(real);
    launch<centre_kernel<Real>>({ceil_div(rows.width, 8), 8 * kWarp}, stream, rows,
                                static_cast<Real*>(centre));
  });
}

void choose_frame(Matrix rows, Frame frame, Stream stream) {
  choose_centre(rows, frame.centre, stream);
  with_real(rows.type, [&](auto real) {
    using Real = decltype(real);
    launch<scale_kernel<Real>>({1, 4 * kSample}, stream, rows,
                               static_cast<const Real*>(frame.centre), frame.scale);
  });
}

}  // namespace gpuknn
