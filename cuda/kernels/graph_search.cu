// Searches a graph.
//
//   1. Project the queries, and measure them against the entries.
//   2. A block for each query walks the graph, with a sorted list of the best rows that it has
//   seen.
//   3. A block for each query measures the first of those directly.
//
// With several blocks for a query, each follows the edges of the first few rows in its own list,
// and, once that is full, further down only those of the rows whose hash is its own. They need not
// talk to each other, so their answer is repeatable.
//
// The visited set is a cache: a row takes its slot from any other. Forgetting a row only costs
// measuring it again, since it is then either in the list or not good enough for it.
#include "common/hash.cuh"
#include "common/select.cuh"
#include "common/walked_copy.cuh"

namespace gpuknn {
namespace {

constexpr int kMostThreads = 512;
constexpr int kMostParents = kWarp;
constexpr int kGaveUp = -2;     // as a block's first candidate
constexpr int kCommonRows = 8;  // the first of a list, which all of a query's blocks follow

struct Workspace {
  float *points, *unrotated;
  QueryScale* scales;
  Output coarse;
  void* product;
  Entry<float>* found;  // n_candidates for each block
  size_t bytes;

  Workspace(void* base, const GraphSearch& job, const WalkPlan& plan) {
    const Space& space = job.copy.quantiser.space;
    const size_t count = job.queries.count;
    Carver carver(base);
    points = carver.take<float>(count * space.columns);
    unrotated = carver.take<float>(space.rotation ? count * space.width : 0);
    scales = carver.take<QueryScale>(count);
    coarse.stride = round_up(job.entry_points.count, 4);
    coarse.data = carver.take<float>(count * coarse.stride);
    product = carver.take<char>(measure_centres_bytes(space.columns, plan.coarse));
    found = carver.take<Entry<float>>(count * plan.blocks * plan.n_candidates);
    bytes = carver.bytes();
  }
};

// The offsets in a walk's shared memory, which begins with the query.
struct Layout {
  int lists, passing, fresh, visited, bytes;

  Layout(const GraphSearch& job, const WalkPlan& plan) {
    const int columns = job.copy.quantiser.space.columns;
    const int most_fresh = round_up(std::max(plan.search_width * job.edges.degree, kWarp), 4);
    lists = job.copy.kind == CopyKind::rows
                ? 0
                : round_up(job.copy.kind == CopyKind::int8 ? columns : 4 * columns, 16);
    passing = lists + 2 * sizeof(Entry<float>) * plan.itopk_size;
    fresh = passing + sizeof(Entry<float>) * most_fresh;
    visited = fresh + sizeof(int) * most_fresh;
    bytes = visited + (sizeof(int) << plan.visited_bits);
  }
};

// Calls body(i, valid, count_if) for each i below `count`, in a team of as many lanes as the block
// can spare. `valid` holds in one of them, and count_if(n, test) shares out the tests of 0 to n
// - 1.
template <class Body>
__device__ __forceinline__ void for_each_counting(int count, Body body) {
  const int shift = min(max(__clz(max(count - 1, 1)) - __clz(blockDim.x - 1), 0), 3);
  const int lanes = 1 << shift, lane = threadIdx.x & (lanes - 1),
            team = threadIdx.x % kWarp >> shift;
  for (int i = threadIdx.x >> shift; i - team < count; i += blockDim.x >> shift) {
    body(min(i, count - 1), i < count && lane == 0, [&](int n, auto test) {
      int sum = 0;
#pragma unroll 4
      for (int j = lane; j < n; j += lanes) sum += test(j);
      return team_sum(sum, lanes);
    });
  }
}

// A block's list, and the rows on their way to it. In the list, an entry's row is twice its number,
// plus 1 once its edges have been followed.
class Frontier {
 public:
  __device__ Frontier(const GraphSearch& job, const WalkPlan& plan, const Layout& layout,
                      int hidden)
      : edges_(job.edges),
        plan_(plan),
        hidden_(hidden),
        list_(reinterpret_cast<Entry<float>*>(dynamic_shared() + layout.lists)),
        spare_(list_ + plan.itopk_size),
        passing_(reinterpret_cast<Entry<float>*>(dynamic_shared() + layout.passing)),
        fresh_(reinterpret_cast<int*>(dynamic_shared() + layout.fresh)),
        visited_(reinterpret_cast<int*>(dynamic_shared() + layout.visited)) {
    for (int i = threadIdx.x; i < 1 << (plan.visited_bits - 2); i += blockDim.x) {
      reinterpret_cast<int4*>(visited_)[i] = make_int4(-1, -1, -1, -1);
    }
    if (threadIdx.x == 0) counts() = {};
    __syncthreads();
  }

  __device__ bool is_full() const { return size_ == plan_.itopk_size; }

  // Queues a row to be measured, unless it has been. Whole warps call this.
  template <class Measure>
  __device__ void visit(bool valid, int row, const Measure& measure) {
    const bool is_new = valid && row != hidden_ &&
                        atomicExch(visited_ + hash_of(row, plan_.visited_bits), row) != row;
    if (is_new) measure.prefetch(row);
    const int place = take_number(&counts().fresh, is_new);
    if (is_new) fresh_[place] = row;
  }

  // Measures the queued rows, and merges those that are good enough into the list.
  template <class Measure>
  __device__ __forceinline__ void absorb(const Measure& measure, bool may_repeat) {
    __syncthreads();
    const Entry<float> bound = is_full() ? list_[size_ - 1] : Entry<float>::last();
    measure.measure(fresh_, counts().fresh, [&](int row, float cost) {
      const Entry<float> entry{fminf(cost, kLargest<float>), 2 * row};  // never NaN
      if (!(entry < bound)) return;
      passing_[atomicAdd(&counts().passing, 1)] = entry;
#pragma unroll 1
      for (int i = 0; i < edges_.degree; i += kWarp) prefetch_line(line_of(row) + i);
    });
    __syncthreads();
    merge(counts().passing, may_repeat);
  }

  // Visits the neighbours of the first rows in the list that are still to be followed, and returns
  // how many rows that were.
  template <class Measure>
  __device__ __forceinline__ int expand(const Measure& measure, int share) {
    if (threadIdx.x < kWarp) choose_parents(share);
    __syncthreads();
    const int n_parents = counts().parents, turns = ceil_div(edges_.degree, kWarp);
    const int lane = threadIdx.x % kWarp, warps = blockDim.x / kWarp;
    // A warp takes 32 edges at a time, and loads two lots before it looks at either.
    for (int turn = threadIdx.x / kWarp; turn < n_parents * turns; turn += 2 * warps) {
      int rows[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int at = turn + i * warps, parent = turns <= 2 ? at >> (turns - 1) : at / turns;
        const int edge = (at - parent * turns) * kWarp + lane;
        rows[i] = parent < n_parents && edge < edges_.degree
                      ? __ldg(line_of(parents()[parent]) + edge)
                      : -1;
      }
      visit(rows[0] >= 0, rows[0], measure);
      if (turn + warps < n_parents * turns) visit(rows[1] >= 0, rows[1], measure);
    }
    return n_parents;
  }

  __device__ void write(Entry<float>* out) const {
    for (int i = threadIdx.x; i < plan_.n_candidates; i += blockDim.x) {
      out[i] = i < size_ ? Entry<float>{list_[i].value, list_[i].row / 2} : Entry<float>::last();
    }
  }

  // The same for the allowed rows. One warp calls this.
  __device__ void write_allowed(Entry<float>* out, const bool* allowed) const {
    int count = 0;
    for (int first = 0; first < size_; first += kWarp) {
      const Entry<float> entry = list_[min(first + int(threadIdx.x), size_ - 1)];
      const bool kept = first + threadIdx.x < size_ && allowed[entry.row / 2];
      const unsigned keeping = __ballot_sync(kAllLanes, kept);
      const int place = count + __popc(keeping & ((1u << threadIdx.x) - 1));
      if (kept && place < plan_.n_candidates) out[place] = {entry.value, entry.row / 2};
      count += __popc(keeping);
    }
    for (int i = count + threadIdx.x; i < plan_.n_candidates; i += kWarp)
      out[i] = Entry<float>::last();
    __syncwarp();
    if (threadIdx.x == 0 && is_full() && count < plan_.fewest_allowed)
      out[0] = {-kInfinity<float>, kGaveUp};
  }

 private:
  struct Counts {
    int parents, fresh, passing, repeats;
  };

  __device__ static Counts& counts() {
    __shared__ Counts counts;
    return counts;
  }

  __device__ static int* parents() {
    __shared__ int parents[kMostParents];
    return parents;
  }

  __device__ const int* line_of(unsigned row) const {
    return edges_.data + uint64_t{row} * static_cast<unsigned>(edges_.degree);
  }

  __device__ void choose_parents(int share) {
    const int common = is_full() ? kCommonRows : size_;
    int found = 0;
    for (int first = 0; first < size_ && found < plan_.search_width; first += kWarp) {
      const int i = first + threadIdx.x, row = i < size_ ? list_[i].row : 1;
      const bool is_open =
          row % 2 == 0 && (i < common || (hash_of(row, 8) & (plan_.blocks - 1)) == share);
      const unsigned open = __ballot_sync(kAllLanes, is_open);
      const int place = found + __popc(open & ((1u << threadIdx.x) - 1));
      if (is_open && place < plan_.search_width) parents()[place] = row / 2, list_[i].row = row + 1;
      found += __popc(open);
    }
    if (threadIdx.x == 0) counts() = {min(found, plan_.search_width), 0, 0, 0};
  }

  // Each entry finds its new place by counting those before it. Ends with a barrier.
  __device__ void merge(int count, bool may_repeat) {
    constexpr int kRepeat = INT_MAX;
    int* const places = fresh_;  // in the old list
    for_each_counting(count, [&](int i, bool valid, auto count_if) {
      const Entry<float> entry = passing_[i];
      int place = 0;
      for (int high = valid ? size_ : 0; place < high;) {
        const int middle = (place + high) / 2;
        list_[middle] < entry ? place = middle + 1 : high = middle;
      }
      bool repeats = place < size_ && (list_[place].row & ~1) == entry.row;
      if (may_repeat)
        repeats |= count_if(i, [&](int j) { return passing_[j].row == entry.row; }) > 0;
      if (!valid) return;
      places[i] = repeats ? kRepeat : place;
      if (repeats) atomicAdd(&counts().repeats, 1);
    });
    __syncthreads();
    if (count == 0) return;

    const int grown = min(size_ + count - counts().repeats, plan_.itopk_size);
    for_each_counting(size_, [&](int i, bool valid, auto count_if) {
      const int place = i + count_if(count, [&](int j) { return places[j] <= i; });
      if (valid && place < grown) spare_[place] = list_[i];
    });
    for_each_counting(count, [&](int i, bool valid, auto count_if) {
      const Entry<float> entry = passing_[i];
      const int before =
          count_if(count, [&](int j) { return (places[j] != kRepeat) & (passing_[j] < entry); });
      if (valid && places[i] < grown - before) spare_[places[i] + before] = entry;
    });
    Entry<float>* const old = list_;
    list_ = spare_, spare_ = old, size_ = grown;
    __syncthreads();
  }

  const Edges& edges_;
  const WalkPlan& plan_;
  int hidden_, size_ = 0;
  Entry<float>*list_, *spare_, *passing_;
  int *fresh_, *visited_;
};

// The nearest entry in this thread's fold of them, for the first thread of each of 32 folds.
__device__ int nearest_entry(const GraphSearch& job, const float* distances, int hidden) {
  const int count = job.entry_points.count, lanes = blockDim.x / kWarp;
  Entry<float> best = Entry<float>::last();
  const auto consider = [&](float distance, int i) {
    if (distance < best.value && (hidden < 0 || job.entries[i] != hidden)) best = {distance, i};
  };
  // A fold is the same for any number of threads: every 32nd four.
  const int first = threadIdx.x / lanes + threadIdx.x % lanes * kWarp;
#pragma unroll 4
  for (int i = first; i < count / 4; i += blockDim.x) {
    const Vector<float> four = reinterpret_cast<const Vector<float>*>(distances)[i];
#pragma unroll
    for (int j = 0; j < 4; ++j) consider(fminf(four.at[j], kLargest<float>), 4 * i + j);
  }
  if (const int i = count / 4 * 4 + first; i < count)
    consider(fminf(distances[i], kLargest<float>), i);
  for (int mask = lanes / 2; mask > 0; mask /= 2) best = exchange(best, best, mask, true);
  return threadIdx.x % lanes == 0 && best.row < count ? job.entries[best.row] : -1;
}

template <class Measure>
__global__ __launch_bounds__(kMostThreads,
                             std::is_same_v<Measure, MeasureRows<double>>
                                 ? 1
                                 : 2) void walk_kernel(const __grid_constant__ GraphSearch job,
                                                       const __grid_constant__ WalkPlan plan,
                                                       const __grid_constant__ Coding coding,
                                                       Layout layout, Workspace work) {
  const int64_t query = blockIdx.x / plan.blocks;
  const int number = row_number(job.queries, query), hidden = job.hidden ? job.hidden[number] : -1;
  const float* const point = work.points + query * job.copy.quantiser.space.columns;
  const Walker walker{job, coding, number, point, work.scales[query], dynamic_shared()};
  const Measure measure(walker);
  const int entry = nearest_entry(
      job, static_cast<const float*>(work.coarse.data) + query * work.coarse.stride, hidden);

  Frontier frontier(job, plan, layout, hidden);
  frontier.visit(entry >= 0, entry, measure);
  for (int n_parents = 1, next_entry = 0;;) {
    frontier.absorb(measure, n_parents > 1);
    n_parents = frontier.expand(measure, blockIdx.x % plan.blocks);
    if (n_parents > 0) continue;
    if (frontier.is_full() || next_entry >= job.entry_points.count) break;
    // The rest of the graph can only be reached from other entries.
    const int i = min(next_entry + int(threadIdx.x), job.entry_points.count - 1);
    if (threadIdx.x < kWarp) frontier.visit(i == next_entry + threadIdx.x, job.entries[i], measure);
    next_entry += kWarp;
  }
  Entry<float>* const out = work.found + int64_t{blockIdx.x} * plan.n_candidates;
  if (!job.allowed) return frontier.write(out);
  if (threadIdx.x < kWarp) frontier.write_allowed(out, job.allowed);
}

// Moves the first `most` distinct entries of a sorted run to its start, and returns how many.
template <class Real>
__device__ int first_distinct(Entry<Real>* entries, int count, int most) {
  __shared__ int result;
  if (threadIdx.x < kWarp) {
    int size = 0, before = -1;
    for (int first = 0; first < count && size < most; first += kWarp) {
      const Entry<Real> entry =
          first + threadIdx.x < count ? entries[first + threadIdx.x] : Entry<Real>::last();
      const int below = __shfl_up_sync(kAllLanes, entry.row, 1);
      const bool is_new = entry.row != INT_MAX && entry.row != (threadIdx.x == 0 ? before : below);
      const unsigned taken = __ballot_sync(kAllLanes, is_new);
      __syncwarp();
      if (is_new) entries[size + __popc(taken & ((1u << threadIdx.x) - 1))] = entry;
      size += __popc(taken), before = __shfl_sync(kAllLanes, entry.row, kWarp - 1);
    }
    if (threadIdx.x == 0) result = min(size, most);
  }
  __syncthreads();
  return result;
}

template <class Real>
__global__ __launch_bounds__(kMostThreads, sizeof(Real) == 4 ? 2 : 1) void finish_kernel(
    GraphSearch job, WalkPlan plan, const Entry<float>* found, Status* status) {
  auto* const candidates = reinterpret_cast<Entry<Real>*>(dynamic_shared());
  const int count = plan.blocks * plan.n_candidates, number = row_number(job.queries, blockIdx.x);
  found += int64_t{blockIdx.x} * count;
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    candidates[i] = {found[i].value, found[i].row};
  __syncthreads();
  if (plan.blocks > 1) block_sort(candidates, count, count);
  const int size = first_distinct(candidates, count, plan.n_candidates);
  if (size < job.answers.k || candidates[0].row == kGaveUp)
    return leave_unanswered(job.answers, number, status);
  measure_entries(candidates, size, job.copy.quantiser.space.metric, Row<Real>(job.queries, number),
                  job.vectors);
  sort_distinct(candidates, size);
  write_answer(candidates, job.answers.k, job.answers, number);
}

}  // namespace

size_t search_graph_bytes(GraphSearch job, WalkPlan plan) {
  return Workspace(nullptr, job, plan).bytes;
}

void search_graph(GraphSearch job, WalkPlan plan, void* workspace, Status* status, Stream stream) {
  const Workspace work(workspace, job, plan);
  const Space& space = job.copy.quantiser.space;
  const int count = job.queries.count;
  project(space, job.queries, work.points, work.unrotated, work.scales, status, stream);
  measure_centres({work.points, space.columns, false, 0, count}, job.entry_points, space.metric,
                  work.coarse, plan.coarse, work.product, stream);

  const Layout layout(job, plan);
  const auto walk = [&](auto* measure) {
    const Grid grid{int64_t{count} * plan.blocks, plan.threads, static_cast<size_t>(layout.bytes)};
    launch<walk_kernel<std::remove_pointer_t<decltype(measure)>>>(
        grid, stream, job, plan, Coding(job.copy.quantiser), layout, work);
  };
  with_real(job.queries.is_double, [&](auto real) {
    using Real = decltype(real);
    switch (job.copy.kind) {
      case CopyKind::rows:
        walk(static_cast<MeasureRows<Real>*>(nullptr));
        break;
      case CopyKind::fp16:
        walk(static_cast<MeasureHalves*>(nullptr));
        break;
      case CopyKind::int8:
        walk(static_cast<MeasureBytes*>(nullptr));
        break;
      case CopyKind::pq:
        walk(static_cast<MeasureCodes*>(nullptr));
        break;
    }
    const Grid grid{count, plan.finish_threads,
                    sizeof(Entry<Real>) * plan.blocks * plan.n_candidates};
    launch<finish_kernel<Real>>(grid, stream, job, plan, work.found, status);
  });
}

}  // namespace gpuknn
