// Relabels points after their centres have moved, and lists those that need the tile loop again.
//
// Each point has an upper bound on the reach of its own centre, and notes (notes.cuh) with lower
// bounds for sixteen cells and for the rest. A move loosens a cell's bound by its own length, and
// the rest's by the longest. Since a few centres move far more than the others, the caller may have
// the tile loop note those movers afresh, and then only the longest of the other moves counts.
//
// Where the bounds overlap, the point's own centre is measured, and then the cells that could still
// beat it. A point whose rest could do so is listed, and so is one with a near-tie.
#include "core/signal.cuh"
#include "kmeans/api.h"
#include "kmeans/notes.cuh"
#include "kmeans/quick_distance.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxMeasured = 6 * kThreads;
constexpr int kRankThreads = 1024, kBinsEach = 4;

// A team of lanes for each point.
template <class Real>
__global__ __launch_bounds__(kThreads) void norms_kernel(Matrix points, Frame frame, int lanes,
                                                         float* norms) {
  const int64_t i = team_of(global_thread(), lanes);
  const Matrix centre = matrix_of(frame.centre, 1, points.width, real_type(points.type));
  const Row<Real> row(points, row_number(points, min(i, int64_t{points.count - 1})));
  const Real distance = team_distance<Real>(Metric::euclidean, row, {centre, 0}, lanes);
  if (i >= points.count || lane_in(lanes) != 0) return;
  // A subnormal distance is too coarse, and NaN leaves the point with no bounds.
  const bool is_coarse = distance > 0 && distance < std::numeric_limits<Real>::min();
  norms[i] = is_coarse || row.has_no_direction() || !(distance <= kMaxFinite<Real>)
                 ? std::numeric_limits<float>::quiet_NaN()
                 : static_cast<float>(distance * *frame.scale);
}

// A team of lanes for each centre.
template <class Real>
__global__ __launch_bounds__(kThreads) void drifts_kernel(Nearest job, Matrix before, Frame frame,
                                                          int lanes, Drifts drifts) {
  follow_earlier_kernel();
  const int64_t i = team_of(global_thread(), lanes), centre = min(i, int64_t{before.count - 1});
  const Real distance =
      team_distance<Real>(job.metric, {job.centres, centre}, {before, centre}, lanes);
  if (i >= before.count || lane_in(lanes) != 0) return;
  const float drift = Reaches::of<Real>(job.metric, before.width, *frame.scale).above(distance);
  drifts.of_centres[i] = fminf(drift, kMaxFinite<float>);
}

// One block. The movers are those in the highest bins of a histogram, and any from the next.
__global__ __launch_bounds__(kRankThreads) void movers_kernel(Drifts drifts, int centres) {
  __shared__ int bins[kRankThreads * kBinsEach], warp_sizes[kWarp];
  __shared__ int last_bin, above, taken[2], longest[2];
  const auto bin_of = [](int bits) { return kRankThreads * kBinsEach - 1 - (bits >> 19); };
  int* const mine = bins + threadIdx.x * kBinsEach;
  for (int i = 0; i < kBinsEach; ++i) mine[i] = 0;
  if (threadIdx.x < 2) taken[threadIdx.x] = longest[threadIdx.x] = 0;
  follow_earlier_kernel();
  __syncthreads();
  for (int i = threadIdx.x; i < centres; i += kRankThreads)
    atomicAdd(&bins[bin_of(__float_as_int(drifts.of_centres[i]))], 1);
  __syncthreads();

  int size = 0;
  for (int i = 0; i < kBinsEach; ++i) size += mine[i];
  int before = warp_inclusive_sum(size);
  if (threadIdx.x % kWarp == kWarp - 1) warp_sizes[threadIdx.x / kWarp] = before;
  __syncthreads();
  const int lane = threadIdx.x % kWarp;
  before += team_sum(lane < threadIdx.x / kWarp ? warp_sizes[lane] : 0) - size;
  for (int i = 0; i < kBinsEach; before += mine[i++]) {
    if (before <= drifts.n_movers && drifts.n_movers < before + mine[i])
      last_bin = threadIdx.x * kBinsEach + i, above = before;
  }
  __syncthreads();

  int of_all = 0, of_others = 0;
  for (int i = threadIdx.x; i < centres; i += kRankThreads) {
    const int bits = __float_as_int(drifts.of_centres[i]), bin = bin_of(bits);
    const int place = bin < last_bin    ? atomicAdd(&taken[0], 1)
                      : bin == last_bin ? above + atomicAdd(&taken[1], 1)
                                        : drifts.n_movers;
    of_all = max(of_all, bits);
    if (place < drifts.n_movers) {
      drifts.movers[place] = i;
    } else {
      of_others = max(of_others, bits);
    }
  }
  of_all = team_max(of_all), of_others = team_max(of_others);
  if (lane == 0) atomicMax(&longest[0], of_all), atomicMax(&longest[1], of_others);
  __syncthreads();
  if (threadIdx.x < 2) drifts.longest[threadIdx.x] = __int_as_float(longest[threadIdx.x]);
  if (threadIdx.x == 0) *drifts.n_listed = 0;
}

// A point's notes, in one thread.
struct Bounds {
  Note notes[kNoteLanes];
  int last_centre;

  __device__ Bounds(const Note* from, int64_t stride, int centres) : last_centre(centres - 1) {
#pragma unroll
    for (int lane = 0; lane < kNoteLanes; ++lane) notes[lane] = from[lane * stride];
  }

  __device__ void store(Note* to, int64_t stride) const {
#pragma unroll
    for (int lane = 0; lane < kNoteLanes; ++lane) to[lane * stride] = notes[lane];
  }

  __device__ int centre(int lane, int cell) const {
    return min(notes[lane].centre(lane, cell), last_centre);
  }

  __device__ bool has(int wanted) const {
    bool found = false;
#pragma unroll
    for (int i = 0; i < kNoteLanes * kCells; ++i)
      found |= notes[i / kCells].centre(i / kCells, i % kCells) == wanted;
    return found;
  }

  // Loosens the bounds, and returns the rest's.
  __device__ float follow(const Drifts& drifts, int point, int points) {
    float rest = kInfinity<float>;
#pragma unroll
    for (int lane = 0; lane < kNoteLanes; ++lane) {
      const auto drift = [&](int cell) { return __ldg(drifts.of_centres + centre(lane, cell)); };
      Note& note = notes[lane];
      note.first = Reaches::lowered(note.first, drift(0));
      note.others = Reaches::lowered(note.others, fmaxf(fmaxf(drift(1), drift(2)), drift(3)));
      rest = fminf(rest, note.rest);
    }
    float movers = drifts.n_movers ? kInfinity<float> : 0;
#pragma unroll
    for (int lane = 0; lane < kNoteLanes && drifts.n_movers; ++lane) {
      const Note note = static_cast<const Note*>(drifts.notes)[int64_t{lane} * points + point];
      const int nearest = note.centre(lane, 0);
      const bool is_cell = nearest < drifts.n_movers && has(__ldg(drifts.movers + nearest));
      movers = fminf(movers, fminf(is_cell ? note.others : note.first, note.rest));
    }
    movers = fmaxf(movers, Reaches::lowered(rest, drifts.longest[0]));
    rest = fminf(movers, Reaches::lowered(rest, drifts.longest[1]));
    for (Note& note : notes) note.rest = rest;
    return rest;
  }

  // A bit for each cell that may be within the limit, but none for the point's own first cell.
  __device__ unsigned cells_within(float limit, int own) const {
    unsigned cells = 0;
#pragma unroll
    for (int lane = 0; lane < kNoteLanes; ++lane) {
      const bool first = !(notes[lane].first > limit) && centre(lane, 0) != own;
      cells |= (first | (notes[lane].others > limit ? 0 : 0b1110)) << kCells * lane;
    }
    return cells;
  }

  // Takes in the distances of those cells, and returns the nearest of them and the point's own.
  template <class Real>
  __device__ QuickNearest<Real> learn(unsigned cells, const Entry<Real>* measured, Entry<Real> own,
                                      const Reaches& reaches) {
    QuickNearest<Real> nearest;
    nearest.take(own);
    const auto next = [&] {
      nearest.take(*measured);
      return reaches.below(measured++->value);
    };
#pragma unroll
    for (int lane = 0; lane < kNoteLanes; ++lane) {
      Note& note = notes[lane];
      if (centre(lane, 0) == own.row) note.first = reaches.below(own.value);
      if (cells >> kCells * lane & 1) note.first = next();
      if (!(cells >> kCells * lane & 2)) continue;
      int lowest = 0;
      note.others = kInfinity<float>;
      for (int cell = 1; cell < kCells; ++cell) {
        const float reach = next();
        note.others = fminf(note.others, fmaxf(reach, note.first));
        if (reach < note.first) note.first = reach, lowest = cell;
      }
      note.make_first(lowest);
    }
    return nearest;
  }
};

// A thread for each point, and then for each of those that are open. The block measures together:
// first their own centres, and then cells.
template <class Real, bool IsPlain>
__global__ __launch_bounds__(kThreads, IsPlain ? 3 : 1) void prune_kernel(Nearest job, Frame frame,
                                                                          Notes kept,
                                                                          Drifts drifts) {
  __shared__ Entry<Real> measured[kMaxMeasured];
  __shared__ unsigned char owners[kMaxMeasured], listed[kThreads];
  __shared__ Note parked[kNoteLanes * kThreads];  // which frees the registers for measuring
  __shared__ Reaches reaches;
  __shared__ int n_open, n_cells, n_listed;
  fix_type<IsPlain>(job.points), fix_type<IsPlain>(job.centres);
  if (threadIdx.x == 0) n_open = n_cells = n_listed = 0;
  follow_earlier_kernel();
  const int points = job.points.count, first = blockIdx.x * kThreads;
  const bool valid = first + threadIdx.x < points;
  int point = valid ? first + threadIdx.x : first;
  Note* const notes = static_cast<Note*>(kept.lanes);
  Bounds bounds(notes + point, points, job.centres.count);
  const int own = static_cast<int>(job.out[point]);
  float upper = kept.uppers[point];
  if (threadIdx.x == 0) reaches = Reaches::of<Real>(job.metric, job.points.width, *frame.scale);
  __syncthreads();
  upper = Reaches::raised(upper, __ldg(drifts.of_centres + max(own, 0)));
  const float rest = bounds.follow(drifts, point, points);
  float nearest = kInfinity<float>;
  for (const Note& note : bounds.notes) nearest = fminf(nearest, fminf(note.first, note.others));

  const auto list = [&](bool wanted, int owner) {
    const int place = claim_slot(&n_listed, wanted);
    if (wanted) listed[place] = owner;
  };
  const bool is_listed = valid && (own < 0 || !(rest > fmaxf(nearest, 0)));
  const float loose = reaches.widened(upper);
  const bool is_open = valid && !is_listed && (!(rest > loose) || bounds.cells_within(loose, own));
  if (is_open) Row<Real>(job.points, point).prefetch_start();
  if (valid && !is_listed && !is_open)
    bounds.store(notes + point, points), kept.uppers[point] = upper;
  list(is_listed, threadIdx.x);
  int place = claim_slot(&n_open, is_open);
  if (is_open) {
    owners[place] = threadIdx.x, measured[place].row = own;
    bounds.store(parked + place, kThreads);
  }
  __syncthreads();

  const auto measure = [&](int start, int stop) {
    for_each_in_teams(stop - start, job.points.width, [&](int i, int lanes, bool writes) {
      const Real distance = quick_distance<Real, IsPlain>(job, first + owners[start + i],
                                                          measured[start + i].row, lanes);
      if (writes) measured[start + i].value = distance;
    });
    __syncthreads();
  };
  const auto unpark = [&] { return Bounds(parked + threadIdx.x, kThreads, job.centres.count); };
  measure(0, n_open);

  bool goes_on = threadIdx.x < n_open;
  unsigned cells = 0;
  if (goes_on) {
    const Bounds open = unpark();
    const float limit = reaches.widened(reaches.above(measured[threadIdx.x].value));
    goes_on = open.notes[0].rest > limit;
    if (goes_on) cells = open.cells_within(limit, measured[threadIdx.x].row);
    place = n_open + atomicAdd(&n_cells, __popc(cells));
    goes_on &= !cells || place + __popc(cells) <= kMaxMeasured;
    unsigned left = cells;
    for (int at = place; left && at < kMaxMeasured; left &= left - 1, ++at) {
      const int lane = (__ffs(left) - 1) / kCells, cell = (__ffs(left) - 1) % kCells;
      owners[at] = owners[threadIdx.x];
      measured[at].row =
          min(parked[lane * kThreads + threadIdx.x].centre(lane, cell), open.last_centre);
    }
  }
  list(threadIdx.x < n_open && !goes_on, threadIdx.x < n_open ? owners[threadIdx.x] : 0);
  __syncthreads();
  // The last warp has the least to do.
  const bool is_last_warp = threadIdx.x >= kThreads - kWarp;
  const int first_listed =
      threadIdx.x == kThreads - kWarp && n_listed ? atomicAdd(drifts.n_listed, n_listed) : 0;
  measure(n_open, min(n_open + n_cells, kMaxMeasured));
  if (is_last_warp) {
    int* const to = drifts.listed + __shfl_sync(kAllLanes, first_listed, 0);
    for (int i = threadIdx.x % kWarp; i < n_listed; i += kWarp) to[i] = first + listed[i];
  }

  if (!goes_on) return;
  bounds = unpark(), point = first + owners[threadIdx.x];
  const auto found = bounds.learn(cells, measured + place, measured[threadIdx.x], reaches);
  if (!found.is_clear(job.points.width)) {
    drifts.listed[atomicAdd(drifts.n_listed, 1)] = point;
    return;
  }
  bounds.store(notes + point, points), kept.uppers[point] = reaches.above(found.best().value);
  if (found.best().row != measured[threadIdx.x].row) job.out[point] = found.best().row;
}

__global__ void count_listed_kernel(Drifts drifts, volatile double* signal) {
  follow_earlier_kernel();
  *signal = *drifts.n_listed + 1.0;
}

}  // namespace

size_t notes_bytes(int points) { return sizeof(Note) * kNoteLanes * points; }

void find_norms(Matrix points, Frame frame, float* norms, Stream stream) {
  const int lanes = lanes_for(ceil_div(points.width, kRun));
  with_real(points.type, [&](auto real) {
    launch<norms_kernel<decltype(real)>>(grid_for(int64_t{points.count} * lanes, kThreads), stream,
                                         points, frame, lanes, norms);
  });
}

void measure_drifts(Nearest job, Matrix before, Frame frame, Drifts drifts, Stream stream) {
  const int lanes = lanes_for(ceil_div(before.width, kRun));
  with_real(before.type, [&](auto real) {
    launch<drifts_kernel<decltype(real)>>(early(grid_for(int64_t{before.count} * lanes, kThreads)),
                                          stream, job, before, frame, lanes, drifts);
  });
  launch<movers_kernel>(early({1, kRankThreads}), stream, drifts, before.count);
}

int prune(Nearest job, Frame frame, Notes notes, Drifts drifts, double* pinned, Stream stream) {
  with_plain_apart(job, [&](auto real, auto is_plain) {
    launch<prune_kernel<decltype(real), is_plain.value>>(
        early(grid_for(job.points.count, kThreads)), stream, job, frame, notes, drifts);
  });
  *pinned = 0;
  launch<count_listed_kernel>(early({1, 1}), stream, drifts, pinned);
  return static_cast<int>(take_signal(pinned, stream) - 1);
}

}  // namespace gpuknn
