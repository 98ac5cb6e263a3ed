// Searches the lists of an inverted-file index.
//
//   1. Project the queries, and measure them against the centres.
//   2. A block for each query: choose its probes.
//   3. Estimate the costs of the probed rows, by lookup tables for few queries and on the tile loop
//      for many, and list those within a threshold that enough of them reach.
//   4. A block for each query: take the lowest estimates, and measure those rows directly.
//
// The threshold only affects speed: the candidates are the first by (estimate, row) in any case.
#include "index/notes.cuh"
#include "ivf/api.h"
#include "ivf/list_work.cuh"

namespace gpuknn {
namespace {

constexpr int kMaxThreads = 512;

// Lists the rows that the tables found within a bound taken from their minima.
template <class Real>
__device__ int list_passing(BlockTopK<Real>& best, const ListWork& work, const ListPlan& plan,
                            Entry<float>* list) {
  __shared__ int size;
  const int64_t first_tile = int64_t{blockIdx.x} * plan.max_tiles;
  const float* const minima = work.tables.minima + first_tile * kTileWarps;
  const int count = work.tables.used[blockIdx.x] * kTileWarps;
  if (threadIdx.x == 0) size = 0;
  best.bound_by_folds(plan.finish.folds, count, [&](int i) { return minima[i]; });
  const float threshold = fminf(static_cast<float>(best.bound().value), kMaxFinite<float>);
  for_each_within(minima, count, threshold, [&](int i) {
    const int first =
        work.tables.tiles[first_tile + i / kTileWarps] * kRowTile + i % kTileWarps * kWarp;
    const float* const costs = work.tables.costs + first_tile * kRowTile + int64_t{i} * kWarp;
    uint32_t passing = 0;
#pragma unroll
    for (int j = 0; j < kWarp; ++j) {
      passing |=
          uint32_t{reinterpret_cast<const Vector<float>*>(costs)[j / 4].at[j % 4] <= threshold}
          << j;
    }
    for (int at = atomicAdd(&size, __popc(passing)); passing != 0 && at < plan.capacity;
         passing &= passing - 1) {
      list[at++] = {costs[__ffs(passing) - 1], first + __ffs(passing) - 1};
    }
  });
  __syncthreads();
  return size;
}

template <class Real>
__device__ Real estimated_distance(const ListSearch& job, const ListWork& work,
                                   const Row<Real>& query, double cost) {
  const Space& space = job.quantiser.space;
  const QueryScale scale = work.scales[blockIdx.x];
  const double plain = cost / work.shrinks[blockIdx.x] / job.quantiser.gain / job.quantiser.gain;
  if (space.metric == Metric::inner_product)
    return static_cast<Real>(plain * scale.unit / space.scale + scale.shift);
  const double square = fmax(2 * plain, 0.0);
  if (space.metric == Metric::euclidean) return static_cast<Real>(sqrt(square) * scale.unit);
  return distance_of(space.metric, static_cast<Real>(square * scale.unit * scale.unit),
                     query.has_no_direction());
}

// Judges whether the codes told a query's candidates apart: see Lists.attempt. The first warp calls
// both methods, before and after the candidates are measured, and each lane watches one of them.
template <class Real>
class BlurJudge {
 public:
  __device__ explicit BlurJudge(int count)
      : count_(count),
        lanes_(min(count, kWarp)),
        watched_(static_cast<int>(int64_t{min(int(threadIdx.x), lanes_ - 1)} * count / lanes_)) {}

  __device__ void see_estimates(const ListSearch& job, const ListWork& work, const Row<Real>& query,
                                const Entry<Real>* candidates) {
    const auto estimate = [&](int i) {
      return estimated_distance(job, work, query, candidates[i].value);
    };
    const Real last = estimate(count_ - 1);
    unit_ = fmax(fabs(last), std::numeric_limits<Real>::min());
    gap_ = static_cast<float>((last - estimate(job.answers.k - 1)) / unit_);
    estimate_ = estimate(watched_);
  }

  __device__ bool is_blurred(float blur, const Entry<Real>* candidates) const {
    const Real distance = candidates[watched_].value;
    const float noise = variance(distance - estimate_), spread = variance(distance);
    const float reach = 2 * noise > spread ? blur : 4 * noise > spread ? blur / 4 : 0;
    return gap_ * gap_ < reach * reach * noise;
  }

 private:
  __device__ float variance(Real value) const {
    const Real shifted = (value - __shfl_sync(kAllLanes, value, 0)) / unit_;
    const float mine = threadIdx.x < lanes_ ? static_cast<float>(shifted) : 0;
    const float mean = team_sum(mine) / lanes_;
    return team_sum(mine * mine) / lanes_ - mean * mean;
  }

  int count_, lanes_, watched_;
  Real unit_, estimate_;
  float gap_;
};

// Judges scalar codes, whose errors are known: see Lists.attempt. Returns how many of the first
// candidates to measure. `list` has the `size` rows that they were chosen from.
template <class Real>
__device__ int within_bound(const ListSearch& job, const ListWork& work, const Coding& coding,
                            const BlockTopK<Real>& best, const Entry<float>* list, int size,
                            bool judges) {
  __shared__ int count;
  bool is_blurred = false;
  if (threadIdx.x == 0) count = job.answers.k;
  __syncthreads();
  const Entry<Real>* const candidates = best.entries();
  const Real kth = candidates[job.answers.k - 1].value, last = candidates[best.size() - 1].value;
  float farthest = -kInfinity<float>;
  for (int i = threadIdx.x; i < size; i += blockDim.x) {
    const Entry<float> entry = list[i];
    if (entry.value < kth || entry.value > last) continue;
    const int* const starts = job.lists.tile_starts + entry.row / kRowTile;
    const RowWords row{job.lists.words + int64_t{starts[0]} * coding.words + entry.row % kRowTile,
                       starts[1] - starts[0], 0};
    const float reach = job.quantiser.space.metric == Metric::inner_product
                            ? job.quantiser.gain * work.scales[blockIdx.x].length
                            : sqrtf(fmaxf(2 * entry.value, 0));
    const float bound = ScalarCodec::error_bound(coding, row, reach, job.deviations);
    if (entry.value - kth <= bound) farthest = fmaxf(farthest, entry.value);
    if (judges && entry.value == last && (last - kth) * job.deviations < job.blur * bound)
      is_blurred = true;
  }
  farthest = team_max(farthest);
  for (int i = threadIdx.x % kWarp; i < best.size(); i += kWarp) {
    if (candidates[i].value == farthest) atomicMax(&count, i + 1);
  }
  if (__syncthreads_or(is_blurred) && threadIdx.x == 0) {
    note(job.margin, row_number(job.queries, blockIdx.x), work.runs[blockIdx.x].count,
         Verdict::doubtful);
  }
  return count;
}

template <class Real, bool IsFloat32>
__global__ __launch_bounds__(kMaxThreads, sizeof(Real) == 4 ? 2 : 1) void finish_kernel(
    ListSearch job, ListWork work, ListPlan plan, Coding coding, Status* status) {
  fix_type<IsFloat32>(job.queries), fix_type<IsFloat32>(job.vectors);
  follow_earlier_kernel();
  const int number = row_number(job.queries, blockIdx.x), n_probes = work.runs[blockIdx.x].count;
  if (n_probes == 0) {  // Its note says why. The host must find no mark here.
    const int64_t first = int64_t{number} * job.answers.k;
    for (int i = threadIdx.x; i < job.answers.k; i += blockDim.x) {
      job.answers.indices[first + i] = -1;
      static_cast<Real*>(job.answers.distances)[first + i] = kInfinity<Real>;
    }
    return;
  }
  Entry<float>* const list = work.passing.entries + int64_t{blockIdx.x} * plan.capacity;
  BlockTopK<Real> best(plan.n_candidates, plan.finish.select, work.spilled);
  const int size =
      plan.by_tiles ? work.passing.sizes[blockIdx.x] : list_passing(best, work, plan, list);
  if (size < job.answers.k || size > plan.capacity) {
    return leave_unanswered(job.answers, number, status,
                            size > plan.capacity ? kUnanswered : kTooFewRows);
  }
  if (plan.by_tiles && size > plan.finish.folds) {
    best.bound_by_folds(plan.finish.folds, size, [&](int i) { return list[i].value; });
  }
  best.offer_few(size, [&](int i) {
    const Entry<float> entry = list[i];
    if (entry.value > best.bound().value) return Entry<Real>::last();
    const int position = job.lists.tile_starts[entry.row / kRowTile] + entry.row % kRowTile;
    return Entry<Real>{entry.value, job.lists.ids[position]};
  });
  best.settle();

  const Row<Real> query(job.queries, number);
  Entry<Real>* const candidates = best.entries();
  if (job.vectors.data) {
    // With fewer candidates than were wanted, every probed row is one.
    const bool may_doubt = job.blur > 0 && best.size() == plan.n_candidates;
    if (job.deviations > 0) best.keep(within_bound(job, work, coding, best, list, size, may_doubt));
    const bool judges = may_doubt && job.deviations == 0 && threadIdx.x < kWarp;
    BlurJudge<Real> judge(best.size());
    if (judges) judge.see_estimates(job, work, query, candidates);
    __syncthreads();
    measure_entries(candidates, best.size(), job.quantiser.space.metric, query, job.vectors);
    if (judges && judge.is_blurred(job.blur, candidates) && threadIdx.x == 0)
      note(job.margin, number, n_probes, Verdict::doubtful);
    __syncthreads();
  } else {
    for (int i = threadIdx.x; i < best.size(); i += blockDim.x) {
      candidates[i].value = estimated_distance(job, work, query, candidates[i].value);
    }
    __syncthreads();
  }
  best.settle();
  best.write(job.answers, number);
}

// A warp for each query counts the allowed rows of its lists.
__global__ __launch_bounds__(kWarp) void allowed_kernel(ListSearch job, ListWork work,
                                                        Status* status) {
  const PairRun run = work.runs[blockIdx.x];
  int count = 0;
  for (int i = threadIdx.x; i < run.count; i += kWarp) {
    const int list = work.probes[run.first + i].row;
    for (int tile = job.lists.first_tiles[list]; tile < job.lists.first_tiles[list + 1]; ++tile)
      count += TileMask(job.mask).count_in(tile);
  }
  if (team_sum(count) < job.min_allowed)
    leave_unanswered(job.answers, row_number(job.queries, blockIdx.x), status, kTooFewRows);
}

}  // namespace

size_t search_lists_bytes(Quantiser quantiser, Matrix queries, ListPlan plan) {
  return ListWork(nullptr, quantiser, queries, plan).bytes;
}

void search_lists(ListSearch job, ListPlan plan, void* workspace, Status* status, Stream stream) {
  ListWork work(workspace, job.quantiser, job.queries, plan);
  project(job.quantiser.space, job.queries, work.points, work.unrotated, work.scales, status,
          stream);
  choose_probes(job, work, plan, stream);
  (plan.by_tiles ? scan_by_tiles : scan_by_tables)(job, work, plan, stream);
  with_float32_apart(job.queries, job.vectors, [&](auto real, auto is_float32) {
    using Real = decltype(real);
    launch<finish_kernel<Real, is_float32.value>>(
        early(select_grid<Real>(job.queries.count, plan.finish.select)), stream, job, work, plan,
        coding_of(job.quantiser), status);
  });
  if (job.mask && job.min_allowed > 0 && plan.min_probes < job.quantiser.n_lists)
    launch<allowed_kernel>({job.queries.count, kWarp}, stream, job, work, status);
}

}  // namespace gpuknn
