// Chooses the lists that each query probes. A block takes a query, and reads its distances to the
// centres a few times: for the nearest ones and, with a margin, for the other lists within it.
#include "index/notes.cuh"
#include "ivf/api.h"
#include "ivf/list_work.cuh"

namespace gpuknn {
namespace {

constexpr int kMaxThreads = 512;

// The nearest list that may anchor a margin. As a rule it is among the `nearest`, which are known.
template <class Distance>
__device__ Entry<float> find_anchor(const ListSearch& job, const Entry<float>* nearest, int count,
                                    Distance distance) {
  __shared__ Entry<float> firsts[kMaxThreads / kWarp];
  const int lane = threadIdx.x % kWarp;
  Entry<float> anchor = Entry<float>::last();
  const auto consider = [&](Entry<float> list) {
    const float spread = job.spreads[list.row];
    if (spread != kEmptyList && spread != kInfinity<float> && list < anchor) anchor = list;
  };
  for (int i = lane; i < count; i += kWarp) consider(nearest[i]);
  anchor = warp_argmin(anchor);
  if (anchor.row != INT_MAX) return anchor;
  for (int list = threadIdx.x; list < job.quantiser.n_lists; list += blockDim.x)
    consider({distance(list), list});
  anchor = warp_argmin(anchor);
  if (blockDim.x > kWarp) {
    if (lane == 0) firsts[threadIdx.x / kWarp] = anchor;
    __syncthreads();
    anchor = warp_argmin(lane < blockDim.x / kWarp ? firsts[lane] : anchor);
  }
  return anchor;
}

// The distance up to which a query's lists are within the margin: see Lists.attempt.
__device__ float limit_of(const ListSearch& job, const ListWork& work, int query,
                          Entry<float> anchor) {
  const int lane = threadIdx.x % kWarp;
  if (anchor.row == INT_MAX) return kInfinity<float>;
  if (job.quantiser.space.metric != Metric::inner_product)
    return anchor.value + job.margin.share * (anchor.value + 2 * job.spreads[anchor.row]);
  const float* const point = work.points + int64_t{query} * job.quantiser.space.columns;
  float square = 0;
  for (int i = lane; i < job.quantiser.space.columns; i += kWarp) square += point[i] * point[i];
  return anchor.value + job.margin.share * work.scales[query].step * sqrtf(team_sum(square));
}

// One thread finds room for a query's pairs, or notes why it gets none.
__device__ PairRun reserve(const ListSearch& job, const ListWork& work, const ListPlan& plan,
                           int query, int count) {
  PairRun run{query * plan.max_probes, count};
  if (job.margin.share == 0) return run;
  Verdict verdict = Verdict::declined;
  if (count <= plan.max_probes) {
    // Once the pool is spent the counter stands still, and so it cannot overflow.
    int* const asked = work.tiles.counts + job.quantiser.n_lists;
    if (plan.by_tiles)
      run.first = __ldcg(asked) > work.n_pairs ? work.n_pairs : atomicAdd(asked, count);
    verdict = run.first + count <= work.n_pairs ? Verdict::sure : Verdict::deferred;
  }
  note(job.margin, row_number(job.queries, query), count, verdict);
  return verdict == Verdict::sure ? run : PairRun{};
}

// `first` is the query that work.coarse begins with.
__global__ __launch_bounds__(kMaxThreads,
                             2) void probe_kernel(const __grid_constant__ ListSearch job,
                                                  const __grid_constant__ ListWork work,
                                                  const __grid_constant__ ListPlan plan,
                                                  int first) {
  follow_earlier_kernel();
  __shared__ PairRun run;
  __shared__ int n_further, n_written, farthest;  // a float's bits, which sort as positive ones do
  const Quantiser& quantiser = job.quantiser;
  const int query = first + blockIdx.x, n_lists = quantiser.n_lists, min_probes = plan.min_probes;
  const float* const distances = work.coarse + int64_t{blockIdx.x} * work.coarse_stride;
  const auto distance = [&](int list) {
    return fminf(distances[list], kMaxFinite<float>);  // never NaN
  };
  if (threadIdx.x == 0) n_further = n_written = farthest = 0;
  BlockTopK<float> best(min_probes, plan.probe.select, work.spilled);
  if (n_lists > plan.probe.folds) best.bound_by_folds(plan.probe.folds, n_lists, distance);
  best.offer_few(n_lists, [&](int list) { return Entry<float>{distance(list), list}; });
  best.settle();

  float limit = 0;
  const auto is_further = [&](int list) {
    const Entry<float> entry{distance(list), list};
    return entry.value <= limit && best.bound() < entry && job.spreads[list] != kEmptyList;
  };
  // Bit i is set if this thread's list i, or any multiple of 32 after it, is within the limit. Few
  // are, so the passes that follow the first read only those.
  uint32_t turns = 0;
  const auto for_each_further = [&](auto body) {
    for (uint32_t left = turns; left != 0; left &= left - 1) {
      for (int list = (__ffs(left) - 1) * blockDim.x + threadIdx.x; list < n_lists;
           list += 32 * blockDim.x) {
        if (is_further(list)) body(list);
      }
    }
  };
  int mine = 0;
  if (job.margin.share > 0) {
    limit = limit_of(job, work, query, find_anchor(job, best.entries(), min_probes, distance));
#pragma unroll 8
    for (int list = threadIdx.x, turn = 0; list < n_lists; list += blockDim.x, ++turn)
      turns |= uint32_t{distance(list) <= limit} << (turn & 31);
    float reach = 0;
    for_each_further([&](int list) { ++mine, reach = fmaxf(reach, distance(list)); });
    if (mine) atomicAdd(&n_further, mine), atomicMax(&farthest, int(__float_as_uint(reach)));
    __syncthreads();
  }
  if (threadIdx.x == 0)
    work.runs[query] = run = reserve(job, work, plan, query, min_probes + n_further);
  __syncthreads();

  if (run.count > 0) {
    Entry<float>* const probes = work.probes + run.first;
    for (int i = threadIdx.x; i < min_probes; i += blockDim.x) probes[i] = best.entries()[i];
    int at = mine ? min_probes + atomicAdd(&n_written, mine) : 0;
    for_each_further([&](int list) { probes[at++] = {distance(list), list}; });
    __syncthreads();
    for (int i = threadIdx.x; plan.by_tiles && i < run.count; i += blockDim.x)
      work.tiles.slots[run.first + i] = atomicAdd(work.tiles.counts + probes[i].row, 1);
  }
  if (threadIdx.x != 0) return;
  const bool dot = quantiser.space.metric == Metric::inner_product;
  const float square = fmaxf(best.bound().value, __uint_as_float(farthest));
  const float reach = quantiser.gain * sqrtf(dot ? 4.f * quantiser.space.width : square);
  // Under inner product no norm is multiplied by the shrink, so it may enlarge as well.
  const bool shrinks = !quantiser.scalar && (dot || reach > 0x1p14f);
  work.shrinks[query] = shrinks ? ldexpf(1, 13 - ilogbf(fminf(reach, kMaxFinite<float>))) : 1;
  work.passing.sizes[query] = work.tables.used[query] = 0;
}

}  // namespace

void choose_probes(const ListSearch& job, const ListWork& work, const ListPlan& plan,
                   Stream stream) {
  const Space& space = job.quantiser.space;
  const Matrix centres = matrix_of(job.quantiser.centres, job.quantiser.n_lists, space.columns);
  if (plan.by_tiles) fill_bytes(work.tiles.counts, 0, sizeof(int) * (centres.count + 1), stream);
  for (int first = 0; first < work.n_queries; first += work.coarse_batch) {
    const int count = std::min(work.coarse_batch, work.n_queries - first);
    measure_centres({work.points, space.columns, Element::float32, first, count}, centres,
                    space.metric, {work.coarse, work.coarse_stride}, plan.coarse, work.product,
                    stream);
    launch<probe_kernel>(early(select_grid<float>(count, plan.probe.select)), stream, job, work,
                         plan, first);
  }
}

}  // namespace gpuknn
