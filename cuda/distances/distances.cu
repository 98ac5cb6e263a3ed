// Distance matrices from the rows themselves, for every metric, summed in the order of
// core/distance.cuh.
//
// A block of 16 x 16 threads computes 64 queries by 128 rows (64 in double). It stages one run of
// features at a time in shared memory, transposed, while the next run is in flight. The two
// commonest operators have kernels of their own; the others share one, and branch once a run.
#include <type_traits>

#include "distances/api.h"
#include "distances/formula.cuh"
#include "distances/marks.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;
constexpr int kPanel = 64;  // rows that the block loads at once: four features a thread

// A Turing multiprocessor has 64 KB of shared memory. Two blocks fit if each has one stage, and
// finishes half of its queries at a time.
#if __CUDA_ARCH__ == 750
constexpr bool kHasLittleShared = true;
#else
constexpr bool kHasLittleShared = false;
#endif

struct AnyOperator {};

// No other kernel must match the bits of a Manhattan distance, and its rows need no preparing. So
// it keeps one sum for each pair, over shorter stretches, and has registers left for a third block.
template <class Op>
constexpr bool kIsLean = std::is_same_v<Op, AbsoluteGap>;

struct Job {
  Matrix queries, rows;
  Formula formula;
  Output out;
  Marks marks;  // if it has counts, only marked entries are written
};

template <class Real>
using Four = Vector<Real, 4>;

// As a computer, a thread has four queries against four rows of each row panel.
template <class Real>
struct Block {
  static constexpr int kRowPanels = sizeof(Real) == 4 ? 2 : 1;
  static constexpr int kPanels = 1 + kRowPanels;  // the queries come first
  static constexpr int kColumns = kRowPanels * kPanel;
  static constexpr int kPairs = 16 * kRowPanels;
  // A Four of a stage is two features of two rows. Those of a panel's rows 4i and 4i + 1 are at i,
  // and the next two at kSecond + i. The padding spreads the stores over the banks.
  static constexpr int kSecond = kPanel / 4 + 1;
  using Stage = Four<Real>[kPanels][kRun / 2][2 * kSecond + 1];
  static constexpr int kStages = kHasLittleShared && sizeof(Real) == 4 ? 1 : 2;
  static constexpr int kFinished = kPanel / 2 * kStages;  // queries at a time

  union {
    Stage stages[kStages];
    Four<Real> sums[kFinished][kColumns / 4];
  };
  Row<Real> sources[kPanels * kPanel];

  // Shared memory serves a 16-byte load twice as fast if close lanes share its addresses.
  __device__ static int y() { return threadIdx.x / kWarp * 2 + threadIdx.x % 2; }
  __device__ static int x() { return threadIdx.x % kWarp / 2; }
  // Pair i is of this query and this row of the block.
  __device__ static int query(int i) { return 4 * y() + i / 4 % 4; }
  __device__ static int row(int i) { return i / 16 * kPanel + 4 * x() + i % 4; }
};

// Adds a staged run to the sums, in groups of Unrolled features. Those past the width are zeros.
// The run starts from -0, since adding to that changes nothing and so costs nothing.
template <int Unrolled, bool Lean, class Op, class Real>
__device__ __forceinline__ void add_run(Op op, Real (&sums)[Block<Real>::kPairs],
                                        const typename Block<Real>::Stage& stage, int features) {
  using B = Block<Real>;
  Real run[B::kPairs];
#pragma unroll
  for (int i = 0; i < B::kPairs; ++i) run[i] = Lean ? sums[i] : -Real{0};
#pragma unroll 1
  for (int first = 0; first < (Unrolled == kRun ? 1 : features); first += Unrolled) {
#pragma unroll
    for (int step = 0; step < Unrolled / 2; ++step) {
      const int two = first / 2 + step;
      const Four<Real> a[2] = {stage[0][two][B::y()], stage[0][two][B::kSecond + B::y()]};
#pragma unroll
      for (int j = 0; j < 2 * B::kRowPanels; ++j) {
        const Four<Real> b = stage[1 + j / 2][two][j % 2 * B::kSecond + B::x()];
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int feature = i / 8, query = i % 4, row = i / 4 % 2;
          Real& sum = run[j / 2 * 16 + 4 * query + j % 2 * 2 + row];
          sum = op.add(sum, a[query / 2].at[query % 2 * 2 + feature], b.at[2 * row + 1 - feature]);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < B::kPairs; ++i) sums[i] = Lean ? run[i] : op.join(sums[i], run[i]);
}

// Adds up features `start` to `stop`. Returns whether this thread staged a tiny value.
template <class Op, unsigned Types, class Real>
__device__ __forceinline__ bool add_features(Block<Real>& block, Real (&sums)[Block<Real>::kPairs],
                                             const Job& job, bool denominator, int start,
                                             int stop) {
  using B = Block<Real>;
  // As a loader, a thread has four features of one row in each panel.
  const int my_row = threadIdx.x / 4, my_feature = threadIdx.x % 4 * 4;
  Real next[B::kPanels][4];
  const auto source = [&](int panel) -> const Row<Real>& {
    return block.sources[panel * kPanel + my_row];
  };
  // The loop is bound by its instructions, so whole runs of aligned rows skip each row's checks.
  const int aligned_stop = is_aligned<Real>(job.queries) && is_aligned<Real>(job.rows) ? stop : 0;
  const auto fetch = [&](int first) {
    if (first + kRun <= aligned_stop) {
#pragma unroll
      for (int p = 0; p < B::kPanels; ++p) {
        const auto four =
            *reinterpret_cast<const Four<Real>*>(source(p).raw() + first + my_feature);
#pragma unroll
        for (int i = 0; i < 4; ++i) next[p][i] = four.at[i];
      }
    } else {
#pragma unroll
      for (int p = 0; p < B::kPanels; ++p)
        source(p).template load_raw<Types>(next[p], first + my_feature);
    }
  };
  bool saw_tiny = false;
  fetch(start);
  for (int first = start; first < stop; first += kRun) {
    auto& stage = block.stages[first / kRun % B::kStages];
    if constexpr (B::kStages == 1) __syncthreads();
#pragma unroll
    for (int p = 0; p < B::kPanels; ++p) {
      if constexpr (!kIsLean<Op>) source(p).normalise(next[p], first + my_feature);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Real& value = next[p][i];
        if constexpr (std::is_same_v<Op, AnyOperator>) value = operand(job.formula.metric, value);
        if constexpr (!kIsLean<Op>) saw_tiny |= is_tiny(value);
      }
      // Rows hold their two features in the other order, so that an instruction finds its query
      // and its row in different register banks.
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        Real* const place =
            stage[p][(my_feature + i) / 2][my_row / 2 % 2 * B::kSecond + my_row / 4].at;
        *reinterpret_cast<Vector<Real, 2>*>(place + my_row % 2 * 2) = {
            {next[p][i + (p > 0)], next[p][i + (p == 0)]}};
      }
    }
    __syncthreads();
    if (first + kRun < stop) fetch(first + kRun);
    const int features = min(kRun, stop - first);
    if constexpr (std::is_same_v<Op, AnyOperator>) {
      with_operator(job.formula, denominator,
                    [&](auto op) { add_run<2, false>(op, sums, stage, features); });
    } else if (features == kRun) {
      add_run<kRun, kIsLean<Op>>(Op{}, sums, stage, kRun);
    } else {
      add_run<2, kIsLean<Op>>(Op{}, sums, stage, features);
    }
  }
  return saw_tiny;
}

template <class Op, class Real>
constexpr int kResidentBlocks = sizeof(Real) == 8 ? 1 : 2 + (kIsLean<Op> && !kHasLittleShared);

template <class Op, class Real, unsigned Types>
__global__ __launch_bounds__(kThreads, kResidentBlocks<Op, Real>) void distances_kernel(Job job) {
  using B = Block<Real>;
  constexpr bool kAny = std::is_same_v<Op, AnyOperator>;
  constexpr int kPass = kIsLean<Op> ? kStretch / 4 : kStretch;
  __shared__ B block;
  follow_earlier_kernel();
  const Matrix &queries = job.queries, &rows = job.rows;
  const Metric metric = kIsLean<Op> ? Metric::manhattan : job.formula.metric;
  const int query_tiles = ceil_div(queries.count, kPanel);
  const int first_query = blockIdx.x % query_tiles * kPanel;
  const int first_row = blockIdx.x / query_tiles * B::kColumns;
  const int n_queries = min(kPanel, queries.count - first_query);
  const int n_rows = min(B::kColumns, rows.count - first_row);
  const int64_t stride = job.out.stride;
  Real* const out = static_cast<Real*>(job.out.data) + first_query * stride + first_row;
  if (job.marks.counts && job.marks.in_region(first_query, first_row) <= Marks::kMaxSparse) return;

  const auto query_number = [&](int i) { return row_number(queries, first_query + i); };
  const auto number_of_row = [&](int i) { return row_number(rows, first_row + i); };
  bool unusual = false;
  if (const int i = threadIdx.x; i < B::kPanels * kPanel) {
    block.sources[i] = i < kPanel ? Row<Real>(queries, query_number(min(i, n_queries - 1)))
                                  : Row<Real>(rows, number_of_row(min(i - kPanel, n_rows - 1)));
    unusual = block.sources[i].has_no_direction();
  }

  // The sum of the earlier passes, or the denominator of a ratio, waits in the output.
  const bool ratio = kAny && is_ratio(metric);
  const int passes = ratio ? 2 : ceil_div(rows.width, kPass);
  uint32_t unmarked = 0;
  bool saw_tiny = false;
  for (int pass = 0; pass < passes; ++pass) {
    const int start = ratio ? 0 : pass * kPass;
    const int stop = ratio ? rows.width : min(start + kPass, rows.width);
    Real sums[B::kPairs] = {};
    __syncthreads();
    saw_tiny |= add_features<Op, Types>(block, sums, job, ratio && pass == 0, start, stop);

    // As a rule, the sums go straight from the registers to the output.
    unusual |= kAny || saw_tiny || passes > 1 || job.marks.counts || n_rows < B::kColumns ||
               stride % 4 != 0 || reinterpret_cast<uintptr_t>(out) % 16 != 0;
    if constexpr (std::is_same_v<Op, SquaredGap>) {
#pragma unroll
      for (const Real sum : sums) unusual |= left_range(metric, sum, false);
    }
    if (!__syncthreads_or(unusual) && !kAny) {
#pragma unroll
      for (int i = 0; i < B::kPairs; i += 4) {
        const auto at = [&](int j) { return distance_of(metric, sums[i + j], false); };
        if (B::query(i) >= n_queries) continue;
        *reinterpret_cast<Four<Real>*>(out + B::query(i) * stride +
                                       B::row(i)) = {{at(0), at(1), at(2), at(3)}};
      }
      return;
    }

    // Otherwise they pass through shared memory, so that one short loop can finish them.
    const int row = threadIdx.x % B::kColumns;
    uint32_t bit = 1;
#pragma unroll 1
    for (int part = 0; part < kPanel; part += B::kFinished) {
      if (part > 0) __syncthreads();
      if (B::kFinished == kPanel || B::query(0) / B::kFinished == part / B::kFinished) {
#pragma unroll
        for (int i = 0; i < B::kPairs; i += 4) {
          block.sums[B::query(i) - part][B::row(i) / 4] = {
              {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]}};
        }
      }
      const bool may_differ = __syncthreads_or(saw_tiny);
      const int end = B::kFinished == kPanel ? n_queries : min(n_queries, part + B::kFinished);
#pragma unroll 1
      for (int query = part + threadIdx.x / B::kColumns; query < end && row < n_rows;
           query += kThreads / B::kColumns, bit *= 2) {
        Real& place = out[query * stride + row];
        const Real earlier = pass > 0 || job.marks.counts ? place : 0;
        if (pass == 0 && job.marks.counts && earlier == earlier) unmarked |= bit;
        if (unmarked & bit) continue;
        Real sum = block.sums[query - part][row / 4].at[row % 4];
        if (pass > 0 && !ratio)
          sum = metric == Metric::chebyshev ? fmax(earlier, sum) : earlier + sum;
        const Row<Real>&a = block.sources[query], &b = block.sources[kPanel + row];
        if (pass < passes - 1 || metric == Metric::manhattan) {
          place = sum;
        } else if (!kAny || has_product_form(metric)) {
          place = finished_distance(metric, sum, may_differ, a, b);
        } else if (const Real distance = formula_distance(job.formula, sum, earlier, a, b);
                   distance >= 0) {
          place = distance;
        } else {
          place = static_cast<Real>(careful_distance(job.formula, {queries, query_number(query)},
                                                     {rows, number_of_row(row)}));
        }
      }
    }
  }
}

// A thread for each pair of rows of bits. A warp shares a query.
template <class Real>
__global__ void bit_distances_kernel(Job job) {
  const int64_t padded = round_up<int64_t>(job.rows.count, kWarp);
  const int query = min(global_thread() / padded, int64_t{job.queries.count - 1});
  const int row = min(global_thread() % padded, int64_t{job.rows.count - 1});
  const Row<Real> a(job.queries, row_number(job.queries, query));
  const Row<Real> b(job.rows, row_number(job.rows, row));
  const Real distance =
      team_bit_distance<Real>(job.formula.metric, a.bytes(), b.bytes(), a.width(), 1);
  if (global_thread() == query * padded + row)
    static_cast<Real*>(job.out.data)[query * job.out.stride + row] = distance;
}

template <class Op, class Real, unsigned Types = kRowTypes<Real>>
void start(const Job& job, Stream stream) {
  const int64_t blocks = int64_t{ceil_div(job.queries.count, kPanel)} *
                         ceil_div(job.rows.count, Block<Real>::kColumns);
  // Blocks that start early crowd where the last kernel has left room. That doubles the time of a
  // grid that would have had a multiprocessor for each.
  const bool may_crowd =
      !job.marks.counts && blocks > 16 && blocks <= 256 && job.rows.width > 2 * kRun;
  const Grid grid{blocks, kThreads};
  launch<distances_kernel<Op, Real, Types>>(may_crowd ? grid : early(grid), stream, job);
}

void run(const Job& job, Stream stream) {
  const Metric metric = job.formula.metric;
  const bool squares = has_product_form(metric) && metric != Metric::inner_product;
  if (is_packed(job.rows.type)) {
    const Grid grid =
        grid_for(job.queries.count * round_up<int64_t>(job.rows.count, kWarp), kThreads);
    with_real(job.queries.type,
              [&](auto real) { launch<bit_distances_kernel<decltype(real)>>(grid, stream, job); });
  } else if (real_type(job.queries.type) == Element::float64) {
    squares ? start<SquaredGap, double>(job, stream) : start<AnyOperator, double>(job, stream);
  } else if (metric == Metric::manhattan) {
    // The loads of other types would cost this loop registers that it cannot spare.
    const bool is_plain = job.queries.type == Element::float32 && job.rows.type == Element::float32;
    is_plain ? start<AbsoluteGap, float, kRealTypes<float>>(job, stream)
             : start<AbsoluteGap, float>(job, stream);
  } else {
    squares ? start<SquaredGap, float>(job, stream) : start<AnyOperator, float>(job, stream);
  }
}

}  // namespace

void direct_distances(Matrix queries, Matrix rows, Formula formula, Output out, Stream stream) {
  run({queries, rows, formula, out, {}}, stream);
}

void repair_crowded(Matrix queries, Matrix rows, Metric metric, Output out, Marks marks,
                    Stream stream) {
  static_assert(Marks::kRegionQueries == kPanel && Marks::kRegionRows == Block<float>::kColumns);
  run({queries, rows, {metric}, out, marks}, stream);
}

}  // namespace gpuknn
