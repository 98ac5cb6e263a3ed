// Distance matrices by direct subtraction, in the order of common/distance.cuh.
//
// A block of 16 x 16 threads computes 64 queries by 128 rows (64 in double). It stages one run of
// features at a time in shared memory, feature-major, while the next run is in flight.
#include "common/distance.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;
constexpr int kPanel = 64;  // rows that the block loads at once: four features a thread

template <class Real>
struct alignas(16) Four {
  Real at[4];
};

// As a computer, a thread has four queries against four rows of each row panel.
template <class Real>
struct Block {
  static constexpr int kRowPanels = sizeof(Real) == 4 ? 2 : 1;
  static constexpr int kPanels = 1 + kRowPanels;  // the queries come first
  static constexpr int kPairs = 16 * kRowPanels;
  using Stage = Four<Real>[kPanels][kRun][kPanel / 4 + 1];

  __device__ static int y() { return threadIdx.x / 16; }
  __device__ static int x() { return threadIdx.x % 16; }
  // Pair i is of this query and this row of the block.
  __device__ static int query(int i) { return 4 * y() + i / 4 % 4; }
  __device__ static int row(int i) { return i / 16 * kPanel + 4 * x() + i % 4; }
};

template <class Op, class Real>
__device__ __forceinline__ void add_run(Real (&sums)[Block<Real>::kPairs],
                                        const typename Block<Real>::Stage& stage, int features) {
  using B = Block<Real>;
  Real run[B::kPairs] = {};
#pragma unroll 1
  for (int first = 0; first < features; first += 4) {
#pragma unroll
    for (int f = 0; f < 4; ++f) {
      const Four<Real> a = stage[0][first + f][B::y()];
#pragma unroll
      for (int panel = 0; panel < B::kRowPanels; ++panel) {
        const Four<Real> b = stage[1 + panel][first + f][B::x()];
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          run[16 * panel + i] = Op::add(run[16 * panel + i], a.at[i / 4], b.at[i % 4]);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < B::kPairs; ++i) sums[i] += run[i];
}

template <class Op, class Real>
__global__ __launch_bounds__(kThreads, 2) void distances_kernel(Matrix queries, Matrix rows,
                                                                Metric metric, Real* out,
                                                                int64_t stride) {
  using B = Block<Real>;
  constexpr int kColumns = kPanel * B::kRowPanels;
  __shared__ union {
    typename B::Stage stages[2];
    Four<Real> sums[kPanel][kColumns / 4];
  } shared;
  __shared__ Row<Real> sources[B::kPanels * kPanel];
  const int query_tiles = ceil_div(queries.count, kPanel);
  const int first_query = blockIdx.x % query_tiles * kPanel;
  const int first_row = blockIdx.x / query_tiles * kPanel * B::kRowPanels;
  if (const int i = threadIdx.x; i < kPanel) {
    sources[i] = Row<Real>(queries, row_number(queries, min(first_query + i, queries.count - 1)));
  } else if (i < B::kPanels * kPanel) {
    sources[i] = Row<Real>(rows, row_number(rows, min(first_row + i - kPanel, rows.count - 1)));
  }

  // As a loader, a thread has four features of one row in each panel.
  const int my_row = threadIdx.x / 4, my_feature = threadIdx.x % 4 * 4;
  Real next[B::kPanels][4];
  const auto fetch = [&](int first) {
#pragma unroll
    for (int p = 0; p < B::kPanels; ++p) {
      sources[p * kPanel + my_row].load_unscaled(next[p], first + my_feature);
    }
  };

  bool saw_tiny = false;
  for (int start = 0; start < rows.width; start += kStretch) {
    const int stop = min(start + kStretch, rows.width);
    Real sums[B::kPairs] = {};
    __syncthreads();
    fetch(start);
    for (int first = start; first < stop; first += kRun) {
      auto& stage = shared.stages[first / kRun % 2];
#pragma unroll
      for (int i = 0; i < 4 * B::kPanels; ++i) {
        const Real value = sources[i / 4 * kPanel + my_row].scaled(next[i / 4][i % 4]);
        stage[i / 4][my_feature + i % 4][my_row / 4].at[my_row % 4] = value;
        saw_tiny |= is_tiny(value);
      }
      __syncthreads();
      if (first + kRun < stop) fetch(first + kRun);
      add_run<Op>(sums, stage, min(kRun, stop - first));
    }

    // The sums pass through shared memory, so that one short loop finishes them, with a warp on
    // consecutive rows. Those of the earlier stretches wait in the output.
    const bool may_differ = __syncthreads_or(saw_tiny);
#pragma unroll
    for (int i = 0; i < B::kPairs; i += 4) {
      shared.sums[B::query(i)][B::row(i) / 4] = {{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]}};
    }
    __syncthreads();
    const int row = threadIdx.x % kColumns;
    if (first_row + row >= rows.count) continue;
    const bool no_direction = sources[kPanel + row].has_no_direction();
    const int n_queries = min(kPanel, queries.count - first_query);
#pragma unroll 2
    for (int query = threadIdx.x / kColumns; query < n_queries; query += kThreads / kColumns) {
      Real& place = out[(first_query + query) * stride + first_row + row];
      const Real sum = (start > 0 ? place : 0) + shared.sums[query][row / 4].at[row % 4];
      if (stop < rows.width) {
        place = sum;
      } else if (left_range(metric, sum, may_differ)) {
        place = rescaled_row_distance(metric, sum, sources[query], sources[kPanel + row]);
      } else {
        place = distance_of(metric, sum, no_direction || sources[query].has_no_direction());
      }
    }
  }
}

template <class Op, class Real>
void run(Matrix queries, Matrix rows, Metric metric, void* out, int64_t stride, Stream stream) {
  const int64_t blocks = int64_t{ceil_div(queries.count, kPanel)} *
                         ceil_div(rows.count, kPanel * Block<Real>::kRowPanels);
  launch<distances_kernel<Op, Real>>({blocks, kThreads}, stream, queries, rows, metric,
                                     static_cast<Real*>(out), stride);
}

}  // namespace

void direct_distances(Matrix queries, Matrix rows, Metric metric, void* out, int64_t stride,
                      Stream stream) {
  with_real(queries.is_double, [&](auto real) {
    using Real = decltype(real);
    const auto start =
        metric == Metric::inner_product ? run<NegatedProduct, Real> : run<SquaredGap, Real>;
    start(queries, rows, metric, out, stride, stream);
  });
}

}  // namespace gpuknn
