// Searches the lists of an inverted-file index.
//
//   1. Project the queries, and measure them against the centres.
//   2. A block for each query: choose its probes.
//   3. Estimate the costs of the probed rows, by lookup tables for few queries and on the tile loop
//      for many, and list those within a threshold that enough of them reach.
//   4. A block for each query: take the lowest estimates, and measure those rows directly.
//
// The threshold only affects speed: the candidates are the first by (estimate, row) in any case.
#include "common/list_work.cuh"

namespace gpuknn {
namespace {

constexpr int kMostThreads = 512;

// `first` is the query that work.coarse begins with.
__global__ __launch_bounds__(kMostThreads, 2) void probe_kernel(Quantiser quantiser, ListWork work,
                                                                int first, int n_probes,
                                                                FoldedSelect plan, bool by_tiles) {
  follow_earlier_kernel();
  const int query = first + blockIdx.x;
  const float* const distances = work.coarse + int64_t{blockIdx.x} * work.coarse_stride;
  const auto distance = [&](int list) {
    return fminf(distances[list], kLargest<float>);
  };  // never NaN
  Best<float> best(n_probes, plan.select, work.spilled);
  if (quantiser.n_lists > plan.folds) best.bound_by_folds(plan.folds, quantiser.n_lists, distance);
  best.offer_few(quantiser.n_lists, [&](int list) { return Entry<float>{distance(list), list}; });
  best.settle();
  for (int i = threadIdx.x; i < n_probes; i += blockDim.x) {
    const int64_t pair = int64_t{query} * n_probes + i;
    work.probes[pair] = best.entries()[i];
    if (by_tiles) work.tiles.slots[pair] = atomicAdd(work.tiles.counts + best.entries()[i].row, 1);
  }
  if (threadIdx.x != 0) return;
  const bool dot = quantiser.space.metric == Metric::inner_product;
  const float reach =
      quantiser.gain * sqrtf(dot ? 4.f * quantiser.space.width : best.bound().value);
  // Under inner product no norm is multiplied by the shrink, so it may enlarge as well.
  work.shrinks[query] =
      dot || reach > 0x1p14f ? ldexpf(1, 13 - ilogbf(fminf(reach, kLargest<float>))) : 1;
  work.passing.sizes[query] = work.tables.used[query] = 0;
}

void choose_probes(const Quantiser& quantiser, const ListWork& work, const ListPlan& plan,
                   Stream stream) {
  const Space& space = quantiser.space;
  const Matrix centres{quantiser.centres, space.columns, false, 0, quantiser.n_lists};
  if (plan.by_tiles) fill_bytes(work.tiles.counts, 0, sizeof(int) * centres.count, stream);
  for (int first = 0; first < work.n_queries; first += work.coarse_batch) {
    const int count = std::min(work.coarse_batch, work.n_queries - first);
    measure_centres({work.points, space.columns, false, first, count}, centres, space.metric,
                    {work.coarse, work.coarse_stride}, plan.coarse, work.product, stream);
    launch<probe_kernel>(early(select_grid<float>(count, plan.probe.select)), stream, quantiser,
                         work, first, plan.n_probes, plan.probe, plan.by_tiles);
  }
}

// Lists the rows that the tables found within a bound taken from their minima.
template <class Real>
__device__ int list_passing(Best<Real>& best, const ListWork& work, const ListPlan& plan,
                            Entry<float>* list) {
  __shared__ int size;
  const int64_t first_tile = int64_t{blockIdx.x} * plan.most_tiles;
  const float* const minima = work.tables.minima + first_tile * kTileWarps;
  const int count = work.tables.used[blockIdx.x] * kTileWarps;
  if (threadIdx.x == 0) size = 0;
  best.bound_by_folds(plan.finish.folds, count, [&](int i) { return minima[i]; });
  const float threshold = fminf(static_cast<float>(best.bound().value), kLargest<float>);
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

template <class Real>
__global__ __launch_bounds__(kMostThreads, sizeof(Real) == 4 ? 2 : 1) void finish_kernel(
    ListSearch job, ListWork work, ListPlan plan, Status* status) {
  follow_earlier_kernel();
  const int number = row_number(job.queries, blockIdx.x);
  Entry<float>* const list = work.passing.entries + int64_t{blockIdx.x} * plan.capacity;
  Best<Real> best(plan.n_candidates, plan.finish.select, work.spilled);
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
    measure_entries(candidates, best.size(), job.quantiser.space.metric, query, job.vectors);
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
__global__ __launch_bounds__(kWarp) void allowed_kernel(ListSearch job, ListWork work, int n_probes,
                                                        Status* status) {
  int count = 0;
  for (int i = threadIdx.x; i < n_probes; i += kWarp) {
    const int list = work.probes[int64_t{blockIdx.x} * n_probes + i].row;
    for (int tile = job.lists.first_tiles[list]; tile < job.lists.first_tiles[list + 1]; ++tile)
      count += work.passing.mask.count_in(tile);
  }
  if (team_sum(count) < job.fewest_allowed)
    leave_unanswered(job.answers, row_number(job.queries, blockIdx.x), status, kTooFewRows);
}

}  // namespace

size_t search_lists_bytes(Quantiser quantiser, Matrix queries, ListPlan plan) {
  return ListWork(nullptr, quantiser, queries, plan).bytes;
}

void search_lists(ListSearch job, ListPlan plan, void* workspace, Status* status, Stream stream) {
  ListWork work(workspace, job.quantiser, job.queries, plan);
  work.passing.mask = job.mask;
  project(job.quantiser.space, job.queries, work.points, work.unrotated, work.scales, status,
          stream);
  choose_probes(job.quantiser, work, plan, stream);
  (plan.by_tiles ? scan_by_tiles : scan_by_tables)(job, work, plan, stream);
  with_real(job.queries.is_double, [&](auto real) {
    using Real = decltype(real);
    launch<finish_kernel<Real>>(early(select_grid<Real>(job.queries.count, plan.finish.select)),
                                stream, job, work, plan, status);
  });
  if (job.mask && job.fewest_allowed > 0 && plan.n_probes < job.quantiser.n_lists)
    launch<allowed_kernel>({job.queries.count, kWarp}, stream, job, work, plan.n_probes, status);
}

}  // namespace gpuknn
