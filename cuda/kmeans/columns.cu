// Each feature's mean and variance, and a power of two above its magnitude, in one pass and a fixed
// order.
//
// A block takes up to 256 features of a slice of the rows, with neighbouring threads on
// neighbouring features. A second kernel gives each feature a warp, to join the slices.
#include "core/matrix.cuh"
#include "kmeans/api.h"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocks = 1024;

// Sums are taken about the first row, so that an offset costs no accuracy.
struct Moments {
  double sum, square, largest;

  __device__ void join(const Moments& other) {
    sum += other.sum, square += other.square, largest = fmax(largest, other.largest);
  }
};

struct Slicing {
  int features, chunks, slices;

  explicit Slicing(Matrix rows) {
    features = 1;
    while (features < rows.width && features < kThreads) features *= 2;
    chunks = ceil_div(rows.width, features);
    slices = std::min(ceil_div(kBlocks, chunks), ceil_div(rows.count, 8 * kThreads / features));
  }
};

template <class Real>
__global__ __launch_bounds__(kThreads) void moments_kernel(Matrix rows, Slicing slicing,
                                                           Moments* out) {
  __shared__ Moments parts[kThreads];
  const int slice = blockIdx.x / slicing.chunks, abreast = kThreads / slicing.features;
  const int feature =
      blockIdx.x % slicing.chunks * slicing.features + threadIdx.x % slicing.features;
  Moments mine{};
  if (feature < rows.width) {
    const auto value_at = [&](int64_t i) { return Row<Real>(rows, rows.first + i)[feature]; };
    const double origin = value_at(0);
    const int64_t step = int64_t{slicing.slices} * abreast;
    Real largest = 0;
    for (int64_t i = slice * abreast + threadIdx.x / slicing.features; i < rows.count;
         i += 8 * step) {
      Real values[8];  // past the end, the first row, which adds nothing
#pragma unroll
      for (int j = 0; j < 8; ++j)
        values[j] = value_at(i + j * step < rows.count ? i + j * step : 0);
#pragma unroll
      for (const Real value : values) {
        const double gap = value - origin;
        mine.sum += gap, mine.square = fma(gap, gap, mine.square);
        largest = fmax(largest, fabs(value));
      }
    }
    mine.largest = largest;
  }
  parts[threadIdx.x] = mine;
  __syncthreads();
  if (threadIdx.x >= slicing.features || feature >= rows.width) return;
  for (int i = 1; i < abreast; ++i) mine.join(parts[threadIdx.x + i * slicing.features]);
  out[int64_t{feature} * slicing.slices + slice] = mine;
}

template <class Real>
__global__ void columns_kernel(const Moments* moments, int slices, Matrix rows, double* out,
                               double* shrinks) {
  const int64_t feature = global_thread() / kWarp;
  if (feature >= rows.width) return;
  Moments mine{};
  for (int i = threadIdx.x % kWarp; i < slices; i += kWarp)
    mine.join(moments[feature * slices + i]);
  const double mean = team_sum(mine.sum) / rows.count, square = team_sum(mine.square) / rows.count;
  const double largest = team_max(mine.largest);
  if (threadIdx.x % kWarp != 0) return;
  out[feature] = square - mean * mean;
  out[rows.width + feature] = Row<Real>(rows, rows.first)[feature] + mean;
  shrinks[feature] = largest > 0 ? ldexp(1.0, -max(-1022, min(ilogb(largest), 1023) + 1)) : 1;
}

}  // namespace

size_t describe_columns_bytes(Matrix rows) {
  return sizeof(Moments) * Slicing(rows).slices * rows.width;
}

void describe_columns(Matrix rows, double* moments, double* shrinks, void* workspace,
                      Stream stream) {
  const Slicing slicing(rows);
  auto* const parts = static_cast<Moments*>(workspace);
  with_real(rows.type, [&](auto real) {
    using Real = decltype(real);
    launch<moments_kernel<Real>>({slicing.chunks * slicing.slices, kThreads}, stream, rows, slicing,
                                 parts);
    launch<columns_kernel<Real>>({ceil_div(rows.width, kThreads / kWarp), kThreads}, stream, parts,
                                 slicing.slices, rows, moments, shrinks);
  });
}

}  // namespace gpuknn
