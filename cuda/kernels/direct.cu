// Exact search that computes every distance: a tile of the matrix at a time, then a selection.
// It serves small problems, a k near the row count, and queries that fp16 cannot screen.
//
// A block of 16 x 16 threads computes 64 queries by 128 rows (64 in double). It stages one run of
// features at a time in shared memory, feature-major, while the next run is in flight.
#include "common/distance.cuh"
#include "common/select.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;
constexpr int kPanel = 64;  // rows that the block loads at once: four features a thread

template <class Real>
constexpr int kRowPanels = sizeof(Real) == 4 ? 2 : 1;

template <class Real>
struct alignas(16) Four {
  Real at[4];
};

template <class Op, class Real>
__global__ __launch_bounds__(kThreads, 2) void distances_kernel(Matrix queries, Matrix rows,
                                                                Metric metric, Real* out,
                                                                int64_t stride) {
  constexpr int kPanels = 1 + kRowPanels<Real>;  // the queries, then the rows
  constexpr int kColumns = 4 * kRowPanels<Real>;
  __shared__ Four<Real> staged[2][kPanels][kRun][kPanel / 4 + 1];
  __shared__ bool no_direction[kPanels][kPanel];
  const int query_tiles = ceil_div(queries.count, kPanel);
  const int first_query = blockIdx.x % query_tiles * kPanel;
  const int first_row = blockIdx.x / query_tiles * kPanel * kRowPanels<Real>;

  // As a loader, a thread has four features of one row in each panel.
  const int loaded_row = threadIdx.x / 4, loaded_feature = threadIdx.x % 4 * 4;
  Row<Real> sources[kPanels];
#pragma unroll
  for (int p = 0; p < kPanels; ++p) {
    const Matrix& matrix = p == 0 ? queries : rows;
    const int i = (p == 0 ? first_query : first_row + (p - 1) * kPanel) + loaded_row;
    sources[p] = Row<Real>(matrix, row_number(matrix, min(i, matrix.count - 1)));
    if (loaded_feature == 0) no_direction[p][loaded_row] = sources[p].has_no_direction();
  }
  Real next[kPanels][4];
  bool saw_tiny = false;
  const auto fetch = [&](int first) {
#pragma unroll
    for (int p = 0; p < kPanels; ++p) sources[p].load(next[p], first + loaded_feature);
  };

  // As a computer, it has four queries, against four rows in each panel.
  const int y = threadIdx.x / 16, x = threadIdx.x % 16;
  const auto query_at = [&](int i) { return first_query + 4 * y + i; };
  const auto row_at = [&](int j) { return first_row + j / 4 * kPanel + 4 * x + j % 4; };

  fetch(0);
  for (int start = 0; start < rows.width; start += kStretch) {
    const int stop = min(start + kStretch, rows.width);
    Real sums[4][kColumns] = {};
    for (int first = start; first < stop; first += kRun) {
      auto& stage = staged[first / kRun % 2];
#pragma unroll
      for (int i = 0; i < 4 * kPanels; ++i) {
        const Real value = next[i / 4][i % 4];
        stage[i / 4][loaded_feature + i % 4][loaded_row / 4].at[loaded_row % 4] = value;
        saw_tiny |= is_tiny(value);
      }
      __syncthreads();
      if (first + kRun < rows.width) fetch(first + kRun);

      Real run[4][kColumns] = {};
#pragma unroll
      for (int feature = 0; feature < kRun; ++feature) {
        if (feature == 4 && first + 4 >= stop) break;
        const Four<Real> a = stage[0][feature][y];
#pragma unroll
        for (int p = 0; p < kRowPanels<Real>; ++p) {
          const Four<Real> b = stage[1 + p][feature][x];
#pragma unroll
          for (int i = 0; i < 16; ++i) {
            Real& sum = run[i / 4][4 * p + i % 4];
            sum = Op::add(sum, a.at[i / 4], b.at[i % 4]);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kColumns; ++i)
        sums[i / kColumns][i % kColumns] += run[i / kColumns][i % kColumns];
    }

    // The sum of the earlier stretches waits in the output.
    const bool may_differ = __syncthreads_or(saw_tiny);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (query_at(i) >= queries.count) break;
      Real* const line = out + query_at(i) * stride;
#pragma unroll
      for (int p = 0; p < kRowPanels<Real>; ++p) {
        if (row_at(4 * p) >= rows.count) break;
        Four<Real>& place = *reinterpret_cast<Four<Real>*>(line + row_at(4 * p));
        Four<Real> result = start > 0 ? place : Four<Real>{};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          Real& value = result.at[j];
          value += sums[i][4 * p + j];
          if (stop < rows.width) continue;
          if (left_range(metric, value, may_differ)) {
            const int row = row_number(rows, min(row_at(4 * p + j), rows.count - 1));
            value = rescaled_row_distance(metric, value,
                                          Row<Real>(queries, row_number(queries, query_at(i))),
                                          Row<Real>(rows, row));
          } else {
            value = distance_of(metric, value,
                                no_direction[0][4 * y + i] || no_direction[1 + p][4 * x + j]);
          }
        }
        place = result;
      }
    }
  }
}

// A block for each query merges its distances to `rows` with its answer for the rows before them.
template <class Real>
__global__ __launch_bounds__(512) void merge_kernel(const Real* distances, int64_t stride,
                                                    Matrix rows, Matrix queries, Answers answers,
                                                    SelectPlan plan, void* spilled) {
  const int number = row_number(queries, blockIdx.x);
  const int64_t line = int64_t{number} * answers.k;
  const int earlier = min(rows.first, answers.k);
  distances += blockIdx.x * stride;
  Best<Real> best(answers.k, plan, spilled);
  best.offer_all(earlier + rows.count, [&](int i) {
    if (i >= earlier) return Entry<Real>{distances[i - earlier], rows.first + i - earlier};
    return Entry<Real>{static_cast<const Real*>(answers.distances)[line + i],
                       static_cast<int>(answers.indices[line + i])};
  });
  best.settle();
  best.write(answers, number);
}

struct Workspace {
  int64_t stride;
  void* distances;
  void* spilled;
  size_t bytes;

  Workspace(void* base, Matrix queries, int chunk, SelectPlan plan) {
    Carver carver(base);
    stride = round_up(chunk, 4);
    distances = carver.take<char>(stride * queries.count * (queries.is_double ? 8 : 4));
    spilled = carver.take<char>(spilled_bytes(queries.count, plan, queries.is_double));
    bytes = carver.bytes();
  }
};

}  // namespace

size_t direct_search_bytes(Matrix queries, int chunk, SelectPlan plan) {
  return Workspace(nullptr, queries, chunk, plan).bytes;
}

void direct_search(Matrix rows, Metric metric, Matrix queries, Answers answers, int chunk,
                   SelectPlan plan, void* workspace, Stream stream) {
  const Workspace work(workspace, queries, chunk, plan);
  with_real(queries.is_double, [&](auto real) {
    using Real = decltype(real);
    Real* const distances = static_cast<Real*>(work.distances);
    for (Matrix part = rows; part.first < rows.count; part.first += part.count) {
      part.count = std::min(chunk, rows.count - part.first);
      const Grid grid{int64_t{ceil_div(queries.count, kPanel)} *
                          ceil_div(part.count, kPanel * kRowPanels<Real>),
                      kThreads};
      if (metric == Metric::inner_product) {
        launch<distances_kernel<NegatedProduct, Real>>(grid, stream, queries, part, metric,
                                                       distances, work.stride);
      } else {
        launch<distances_kernel<SquaredGap, Real>>(grid, stream, queries, part, metric, distances,
                                                   work.stride);
      }
      launch<merge_kernel<Real>>(select_grid<Real>(queries.count, plan), stream, distances,
                                 work.stride, part, queries, answers, plan, work.spilled);
    }
  });
}

}  // namespace gpuknn
