// Float distance matrices in the expanded form, |x|^2 + |y|^2 - 2 x.y, on the tile loop.
//
// The epilogue finishes each product and stores it from its registers, 16 bytes a lane. Where the
// form cancels too far it leaves a mark (marks.cuh), and repair_distances recomputes those
// entries by direct subtraction: one by one if they are few, and otherwise a region at a time.
#include "core/distance.cuh"
#include "core/signal.cuh"
#include "core/tile_loop.cuh"
#include "distances/api.h"
#include "distances/marks.cuh"
#include "distances/split.cuh"

namespace gpuknn {
namespace {

// Above the first share of the two squared norms, kExpandedError leaves a squared distance within
// 1e-5. Cosine only needs its zeros.
constexpr float kMinShare = 1.f / 12, kMinCosineShare = 0x1p-16f;
constexpr float kMark = std::numeric_limits<float>::quiet_NaN();

struct StoreArguments {
  Operand queries, rows;
  Output out;
  Marks marks;
  Status* status;
  volatile double* started;  // if not null, is set once the operands are packed
  int self;                  // see Pairwise
  float twice;               // the factor of the product
  float share, floor;        // an entry under share * norms + floor is marked
  float lowest;              // of the metric's range
  bool root, is_cosine;
};

template <int Rows>
class StoreDistances {
 public:
  static constexpr int kRows = Rows;
  using Arguments = StoreArguments;
  struct Scratch {};

  __device__ StoreDistances(const Arguments& arguments, Scratch&) : job_(arguments) {
    if (job_.started && blockIdx.x == 0 && threadIdx.x == 0) *job_.started = 1;
  }
  __device__ void end() {}

  __device__ void begin(int query) {
    query_ = query;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      square_[half] = job_.queries.squares[query + 8 * half];
      unit_[half] = job_.queries.units[query + 8 * half] * job_.twice;
    }
  }

  __device__ __forceinline__ void process_tile(Scores& scores, int row_tile) {
    const int first = row_tile * Rows + threadIdx.x % 4 * 4;
    const int columns = job_.rows.source.count - first;
    float* const out_row = static_cast<float*>(job_.out.data) + query_ * job_.out.stride + first;
    const bool whole = (row_tile + 1) * int64_t{Rows} <= job_.rows.source.count &&
                       job_.out.stride % 4 == 0 && reinterpret_cast<uintptr_t>(out_row) % 16 == 0;
    const int64_t own = int64_t{job_.self} + query_ - first;
    const int own_column = own >= -8 && own < Rows ? static_cast<int>(own) : -Rows;

    // Behind the stores, a load takes long. So the next tile's norms are asked for now.
    if (const int next = (row_tile + 1) * Rows + threadIdx.x % (Rows / 32) * 32;
        next < job_.rows.padded) {
      prefetch_l1((threadIdx.x % kWarp < kWarp / 2 ? job_.rows.squares : job_.rows.units) + next);
    }

    float sums[2] = {};  // NaN if there is a mark
#pragma unroll
    for (int i = 0; i < Rows / 4; i += 4) {
      const Vector<float> squares = load_four(job_.rows.squares + first + 4 * i),
                          units = load_four(job_.rows.units + first + 4 * i);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int half = j / 4;
        float& score = scores.at(half, i + j % 4);
        const float norms = square_[half] + squares.at[j % 4];
        const float value = fmaf(score * unit_[half], units.at[j % 4], norms);
        const float clamped = fmaxf(value, job_.lowest);
        score = value >= fmaf(job_.share, norms, job_.floor) ? clamped : kMark;
        sums[half] += score;
      }
    }
    // What only some tiles need has passes of its own, since a skipped instruction takes its turn.
    const auto change_all = [&](auto change) {
#pragma unroll
      for (int i = 0; i < Rows / 2; ++i) {
        float& score = scores.at(i % 2, i / 2);
        score = change(score, i / 8 * 16 + i / 2 % 4 - i % 2 * 8);
      }
    };
    if (__any_sync(kAllLanes, own_column != -Rows)) {
      change_all([&](float score, int column) { return column == own_column ? kMark : score; });
      sums[0] = kMark;
    }
    if (job_.root) change_all([](float score, int) { return approximate_sqrt(score); });
    if (job_.is_cosine) change_all([](float score, int) { return score > 2 ? 2 : score; });

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (query_ + 8 * half >= job_.queries.source.count) continue;
      float* const to = out_row + 8 * half * job_.out.stride;
      const auto at = [&](int i) { return scores.at(half, i); };
      if (whole) {
#pragma unroll
        for (int i = 0; i < Rows / 4; i += 4) {
          __stcs(reinterpret_cast<float4*>(to + 4 * i),
                 make_float4(at(i), at(i + 1), at(i + 2), at(i + 3)));
        }
      } else {
#pragma unroll
        for (int i = 0; i < Rows / 4; ++i) {
          if (i / 4 * 16 + i % 4 < columns) to[i / 4 * 16 + i % 4] = at(i);
        }
      }
    }

    uint64_t marked = 0;  // 16 bits for every 64 columns
    if (__any_sync(kAllLanes, sums[0] != sums[0] || sums[1] != sums[1])) {
#pragma unroll
      for (int part = 0; part < Rows / Marks::kRows; ++part) {
        int count = 0;
#pragma unroll
        for (int i = 32 * part; i < 32 * (part + 1); ++i)
          count += scores.registers[i] != scores.registers[i];
        marked |= static_cast<uint64_t>(team_sum(count)) << 16 * part;
      }
    }
    const int lane = threadIdx.x % kWarp, counts = Rows / Marks::kRows;
    const int64_t place = int64_t{query_ / Marks::kQueries} * job_.marks.stride + counts * row_tile;
    if (lane < counts) job_.marks.counts[place + lane] = static_cast<uint16_t>(marked >> 16 * lane);
    if (lane == 0 && marked != 0 && job_.status && !reported_)
      job_.status->has_unanswered = reported_ = true;
  }

 private:
  const Arguments& job_;
  int query_;
  float square_[2], unit_[2];
  bool reported_ = false;
};

// A block for each region that has only a few marks: gathers them, and gives each a team of lanes.
__global__ __launch_bounds__(Marks::kRegionRows) void repair_sparse_kernel(Pairwise job,
                                                                           Marks marks) {
  __shared__ int2 pairs[Marks::kMaxSparse];
  __shared__ int count;
  follow_earlier_kernel();
  const int row_regions = ceil_div(job.rows.count, Marks::kRegionRows);
  const int first_query = blockIdx.x / row_regions * Marks::kRegionQueries;
  const int first_row = blockIdx.x % row_regions * Marks::kRegionRows;
  const int expected = marks.in_region(first_query, first_row);
  if (expected == 0 || expected > Marks::kMaxSparse) return;
  float* const out = static_cast<float*>(job.out.data);
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  const int row = first_row + threadIdx.x;
  const int last_query = min(first_query + Marks::kRegionQueries, job.queries.count);
#pragma unroll 8
  for (int query = first_query; query < last_query; ++query) {
    const float value = row < job.rows.count ? out[query * job.out.stride + row] : 0;
    if (value != value) pairs[atomicAdd(&count, 1)] = make_int2(query, row);
  }
  __syncthreads();
  for_each_in_teams(count, job.rows.width, [&](int i, int lanes, bool writes) {
    const Row<float> a(job.queries, row_number(job.queries, pairs[i].x));
    const Row<float> b(job.rows, row_number(job.rows, pairs[i].y));
    const float distance = team_distance(job.metric, a, b, lanes);
    if (writes) out[pairs[i].x * job.out.stride + pairs[i].y] = distance;
  });
}

struct Workspace {
  Operand queries, rows;
  float* centre;
  Marks marks;
  size_t bytes;

  Workspace(void* base, const Pairwise& job, const ProductPlan& plan) {
    Arena arena(base);
    queries =
        take_operand(arena, job.queries, plan.split, kQueryTile, kQueryTile * plan.tiles.cluster);
    rows = take_operand(arena, job.rows, plan.split, plan.tiles.row_tile, kRowTile);
    centre = arena.take<float>(job.rows.width);
    marks.stride = rows.padded / Marks::kRows;
    marks.counts =
        arena.take<uint16_t>(size_t{1} * queries.padded / Marks::kQueries * marks.stride);
    bytes = arena.bytes();
  }
};

}  // namespace

size_t product_distances_bytes(int width, ProductPlan plan) {
  const Pairwise largest{matrix_of(nullptr, plan.batch, width),
                         matrix_of(nullptr, plan.chunk, width)};
  return Workspace(nullptr, largest, plan).bytes;
}

void product_distances(Pairwise job, ProductPlan plan, void* workspace, Status* status,
                       Stream stream) {
  const Workspace work(workspace, job, plan);
  const bool dot = job.metric == Metric::inner_product, cosine = job.metric == Metric::cosine;
  if (!dot) choose_centre(job.all_rows, work.centre, stream);
  const Matrix centre = matrix_of(dot ? nullptr : work.centre, 1, job.rows.width);
  pack_operands(work.queries, work.rows, centre, job.metric, plan.split, status, stream);

  constexpr float kEndless = kInfinity<float>;
  const Product product =
      packed_product(work.queries.packed, job.queries.count, work.rows.packed, work.rows.padded,
                     product_steps(job.rows.width, plan.split), plan.tiles);
  StoreArguments arguments{work.queries, work.rows, job.out, work.marks};
  arguments.status = plan.reports ? status : nullptr;
  arguments.started = status ? status->report : nullptr;
  arguments.self = dot ? kNoSelf : job.self;
  arguments.twice = dot || cosine ? -1 : -2;
  arguments.share = cosine ? kMinCosineShare : kMinShare;
  arguments.floor = plan.repair && !dot ? 0 : -kEndless;
  arguments.lowest = dot ? -kEndless : 0;
  arguments.is_cosine = cosine;
  arguments.root = job.metric == Metric::euclidean;
  run_either_tile_loop<StoreDistances>(product, plan.tiles, arguments, stream);
  if (status) take_signal(arguments.started, stream);
}

void repair_distances(Pairwise job, ProductPlan plan, void* workspace, Stream stream) {
  const Marks marks = Workspace(workspace, job, plan).marks;
  const int64_t regions = int64_t{ceil_div(job.queries.count, Marks::kRegionQueries)} *
                          ceil_div(job.rows.count, Marks::kRegionRows);
  launch<repair_sparse_kernel>(early({regions, Marks::kRegionRows}), stream, job, marks);
  repair_crowded(job.queries, job.rows, job.metric, job.out, marks, stream);
}

}  // namespace gpuknn
