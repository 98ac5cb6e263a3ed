// The beam search of a graph, and the measuring of what it finds. A beam is a sorted list of the
// best rows that a block has seen.
//
// With several blocks for a query, each follows the edges of the first few rows in its own list,
// and, once that is full, further down only those of the rows whose hash is its own. They need not
// talk to each other, so their answer is repeatable.
//
// With a margin, the list is longer than itopk_size by the rows within a limit. That only falls as
// nearer rows are found, so a row that is dropped is never wanted again.
//
// The visited set is a cache: a row takes its slot from any other. Forgetting a row only costs
// measuring it again, since it is then either in the list or not good enough for it.
#pragma once

#include "core/hash.cuh"
#include "core/select.cuh"
#include "graph/api.h"
#include "graph/byte_rows.cuh"
#include "graph/product_rows.cuh"
#include "index/notes.cuh"

namespace gpuknn {

constexpr int kMaxBeamThreads = 512;
constexpr int kMaxParents = kWarp;
constexpr int kGaveUp = -1;
constexpr int kCommonRows = 8;  // the first of a list, which all of a query's blocks follow

// How a block's beam search ended.
struct alignas(8) Outcome {
  int size;          // of its list
  int n_candidates;  // or kGaveUp, if it had too few allowed rows in hand
};

// The most candidates that a block writes. With a margin they are all of its list, which grows just
// where rounding is likely to misorder rows, unless nothing was rounded.
__host__ __device__ inline int max_written(const BeamPlan& plan) {
  return plan.capacity > plan.itopk_size ? plan.capacity : plan.n_candidates;
}

struct BeamWork {
  float *points, *unrotated;
  QueryScale* scales;
  Output coarse;
  void* product;
  Entry<float>* found;  // max_written for each block
  Outcome* outcomes;
  size_t bytes;

  BeamWork(void* base, const GraphSearch& job, const BeamPlan& plan) {
    const Space& space = job.copy.quantiser.space;
    const size_t count = job.queries.count;
    Arena arena(base);
    points = arena.take<float>(count * space.columns);
    unrotated = arena.take<float>(space.rotation ? count * space.width : 0);
    scales = arena.take<QueryScale>(count);
    coarse.stride = round_up(job.entry_points.count, 4);
    coarse.data = arena.take<float>(count * coarse.stride);
    product = arena.take<char>(measure_centres_bytes(space.columns, plan.coarse));
    found = arena.take<Entry<float>>(count * plan.blocks * max_written(plan));
    outcomes = arena.take<Outcome>(count * plan.blocks);
    bytes = arena.bytes();
  }
};

// The offsets in a beam search's shared memory, which begins with the query.
struct BeamLayout {
  int lists, passing, fresh, visited, bytes;

  BeamLayout(const GraphSearch& job, const BeamPlan& plan) {
    const int max_fresh = round_up(std::max(plan.max_width * job.edges.degree, kWarp), 4);
    const Compression kind = job.copy.kind;
    const Quantiser& quantiser = job.copy.quantiser;
    const int staged = 16 * vectors_in(kind, quantiser.space.columns, quantiser.parts);
    lists = kind == Compression::rows                                ? 0
            : kind == Compression::int8 || kind == Compression::bits ? staged
            : kind == Compression::pq ? planes_for(quantiser.part_width) * staged
                                      : 2 * staged;
    passing = lists + 2 * sizeof(Entry<float>) * plan.capacity;
    fresh = passing + sizeof(Entry<float>) * max_fresh;
    visited = fresh + sizeof(int) * max_fresh;
    bytes = visited + (sizeof(int) << plan.visited_bits);
  }
};

// Calls body(i, valid, count_if) for each i below `count`, in a team of as many lanes as the block
// can spare. `valid` holds in one of them, and count_if(n, test) shares out n tests.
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

// A block's beam, and the rows on their way to it. In its list, an entry's row is twice its number,
// plus 1 once its edges have been followed.
class Beam {
 public:
  __device__ Beam(const GraphSearch& job, const BeamPlan& plan, const BeamLayout& layout,
                  int hidden)
      : job_(job),
        edges_(job.edges),
        plan_(plan),
        hidden_(hidden),
        list_(reinterpret_cast<Entry<float>*>(dynamic_shared() + layout.lists)),
        spare_(list_ + plan.capacity),
        passing_(reinterpret_cast<Entry<float>*>(dynamic_shared() + layout.passing)),
        fresh_(reinterpret_cast<int*>(dynamic_shared() + layout.fresh)),
        visited_(reinterpret_cast<int*>(dynamic_shared() + layout.visited)) {
    for (int i = threadIdx.x; i < 1 << (plan.visited_bits - 2); i += blockDim.x) {
      reinterpret_cast<int4*>(visited_)[i] = make_int4(-1, -1, -1, -1);
    }
    if (threadIdx.x == 0) counts() = {}, known_places() = {0, plan.capacity, 0};
    __syncthreads();
  }

  __device__ bool is_full() const { return size_ >= plan_.itopk_size; }
  __device__ bool may_grow() const { return plan_.capacity > plan_.itopk_size; }

  __device__ static CostScale& cost_scale() {
    __shared__ CostScale cost_scale;
    return cost_scale;
  }

  // Queues a row to be measured, unless it has been. Whole warps call this.
  template <class Measure>
  __device__ void visit(bool valid, int row, const Measure& measure) {
    const bool is_new = valid && row != hidden_ &&
                        atomicExch(visited_ + hash_of(row, plan_.visited_bits), row) != row;
    if (is_new) measure.prefetch(row);
    const int place = claim_slot(&counts().fresh, is_new);
    if (is_new) fresh_[place] = row;
  }

  // Measures the queued rows, and merges those that are good enough into the list.
  template <class Measure>
  __device__ __forceinline__ void absorb(const Measure& measure, bool may_repeat) {
    __syncthreads();
    Entry<float> bound = is_full() ? list_[size_ - 1] : Entry<float>::last();
    if (size_ < plan_.capacity && bound.value < limit_) bound = {limit_, -1};
    measure.measure(fresh_, counts().fresh, [&](int row, float cost) {
      const Entry<float> entry{fminf(cost, kMaxFinite<float>), 2 * row};  // never NaN
      if (!(entry < bound)) return;
      passing_[atomicAdd(&counts().passing, 1)] = entry;
#pragma unroll 1
      for (int i = 0; i < edges_.degree; i += kWarp) prefetch_l2(neighbors_of(row) + i);
    });
    __syncthreads();
    const int count = counts().passing;
    merge(count, may_repeat);
    if (count > 0 && may_grow()) trim();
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
                      ? __ldg(neighbors_of(parents()[parent]) + edge)
                      : -1;
      }
      visit(rows[0] >= 0, rows[0], measure);
      if (turn + warps < n_parents * turns) visit(rows[1] >= 0, rows[1], measure);
    }
    return n_parents;
  }

  // Writes the first of the allowed rows. One warp calls this.
  __device__ Outcome write(Entry<float>* out, int max_count) const {
    const int count = for_each_allowed(max(max_count, plan_.min_allowed), [&](int place, int i) {
      if (place < max_count) out[place] = {list_[i].value, list_[i].row / 2};
    });
    const bool gives_up = job_.allowed && is_full() && count < plan_.min_allowed;
    return {size_, gives_up ? kGaveUp : min(count, max_count)};
  }

 private:
  struct Counts {
    int parents, fresh, passing, repeats;
  };

  struct Places {
    int first, kth;
    float cost;  // of the k-th
  };

  __device__ static Places& known_places() {
    __shared__ Places places;
    return places;
  }

  __device__ static Counts& counts() {
    __shared__ Counts counts;
    return counts;
  }

  __device__ static int* parents() {
    __shared__ int parents[kMaxParents];
    return parents;
  }

  __device__ const int* neighbors_of(unsigned row) const {
    return edges_.data + uint64_t{row} * static_cast<unsigned>(edges_.degree);
  }

  // A warp calls body(place, i) for the allowed rows of the list, of which list_[i] is at `place`,
  // until it has met at least `wanted`. Returns how many it met.
  template <class Body>
  __device__ int for_each_allowed(int wanted, Body body) const {
    const int lane = threadIdx.x % kWarp;
    int count = 0;
    for (int i = lane; i - lane < size_ && count < wanted; i += kWarp) {
      const bool kept = i < size_ && (!job_.allowed || job_.allowed[list_[i].row / 2]);
      const unsigned keeping = __ballot_sync(kAllLanes, kept);
      if (kept) body(count + __popc(keeping & ((1u << lane) - 1)), i);
      count += __popc(keeping);
    }
    return count;
  }

  // Turns two ranks among the allowed rows into places in the list. Reading the filter is slow, and
  // most steps put no row before the second.
  __device__ __forceinline__ void find_allowed(int& first, int& kth) {
    const Places known = known_places();
    if (known.kth + 1 < size_ && list_[known.kth].value == known.cost &&
        list_[known.kth + 1].value != known.cost) {
      first = known.first, kth = known.kth;
      return;
    }
    const int ranks[] = {first, kth};
    first = kth = size_;
    for_each_allowed(ranks[1] + 1, [&](int place, int i) {
      if (place == ranks[0]) first = i;
      if (place == ranks[1]) kth = i;
    });
    first = team_min(first), kth = team_min(kth);
    __syncthreads();  // before rows are marked as followed
    if (threadIdx.x == 0 && kth < size_) known_places() = {first, kth, list_[kth].value};
  }

  // Lowers the limit, and drops the rows past itopk_size that are no longer within it.
  __device__ void trim() {
    const int k = job_.answers.k, anchor = min(max(k / 4, 2), k - 1);
    if (limit_ == kInfinity<float> && start_ == -kInfinity<float> && size_ == kWarp &&
        job_.n_entries >= 4 * kWarp)
      start_ = list_[kWarp / 2].value;
    int first = anchor, kth = k - 1;
    if (job_.allowed) find_allowed(first, kth);
    if (kth >= size_) return;
    const float share = job_.margin.share * cost_scale().weight(job_, list_[kth].value, start_);
    limit_ = cost_scale().limit(list_[first].value, list_[kth].value, share);
    if (list_[size_ - 1].value < limit_) return;
    for (int low = max(plan_.itopk_size, kth + 1); low < size_;) {
      const int middle = (low + size_) / 2;
      list_[middle].value < limit_ ? low = middle + 1 : size_ = middle;
    }
  }

  __device__ void choose_parents(int share) {
    const int common = is_full() ? kCommonRows : size_;
    int width = plan_.search_width;
    for (int beyond = size_ - plan_.itopk_size; width < plan_.max_width && beyond >= plan_.widening;
         ++width)
      beyond -= plan_.widening;
    // A margin that outgrows the list cannot be searched here, so the search ends early.
    const int end =
        size_ == plan_.capacity ? min(max(plan_.itopk_size, size_ / 4), plan_.n_followed) : size_;
    int found = 0;
    for (int first = 0; first < end && found < width; first += kWarp) {
      const int i = first + threadIdx.x, row = i < end ? list_[i].row : 1;
      const bool is_open =
          row % 2 == 0 && (i < common || (hash_of(row, 8) & (plan_.blocks - 1)) == share);
      const unsigned open = __ballot_sync(kAllLanes, is_open);
      const int place = found + __popc(open & ((1u << threadIdx.x) - 1));
      if (is_open && place < width) parents()[place] = row / 2, list_[i].row = row + 1;
      found += __popc(open);
    }
    if (threadIdx.x == 0) counts() = {min(found, width), 0, 0, 0};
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

    const int grown = min(size_ + count - counts().repeats, plan_.capacity);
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

  const GraphSearch& job_;
  const Edges& edges_;
  const BeamPlan& plan_;
  int hidden_, size_ = 0;
  float limit_ = kInfinity<float>;
  float start_ = -kInfinity<float>;  // the cost of the middle one of the folds' nearest entries
  Entry<float>*list_, *spare_, *passing_;
  int *fresh_, *visited_;
};

// The nearest entry in this thread's fold of them, for the first thread of each of 32 folds.
__device__ inline int nearest_entry(const GraphSearch& job, const float* distances, int hidden) {
  const int count = job.n_entries, lanes = blockDim.x / kWarp;
  Entry<float> best = Entry<float>::last();
  const auto consider = [&](float distance, int i) {
    if (distance < best.value && (hidden < 0 || job.entries[i] != hidden)) best = {distance, i};
  };
  // A fold is the same for any number of threads: every 32nd four.
  const int first = team_of(threadIdx.x, lanes) + lane_in(lanes) * kWarp;
#pragma unroll 4
  for (int i = first; i < count / 4; i += blockDim.x) {
    const Vector<float> four = reinterpret_cast<const Vector<float>*>(distances)[i];
#pragma unroll
    for (int j = 0; j < 4; ++j) consider(fminf(four.at[j], kMaxFinite<float>), 4 * i + j);
  }
  if (const int i = count / 4 * 4 + first; i < count)
    consider(fminf(distances[i], kMaxFinite<float>), i);
  for (int mask = lanes / 2; mask > 0; mask /= 2) best = exchange(best, best, mask, true);
  return lane_in(lanes) == 0 && best.row < count ? job.entries[best.row] : -1;
}

// A block's beam search. It leaves its candidates and its outcome in the workspace.
template <class Measure>
__device__ __forceinline__ void walk(const GraphSearch& job, const BeamPlan& plan,
                                     const BeamLayout& layout, const BeamWork& work) {
  const int64_t query = blockIdx.x / plan.blocks;
  const int number = row_number(job.queries, query), hidden = job.hidden ? job.hidden[number] : -1;
  const float* const point = work.points + query * job.copy.quantiser.space.columns;
  const float* const coarse = static_cast<float*>(work.coarse.data) + query * work.coarse.stride;
  const BeamQuery context{job, number, point, coarse, work.scales[query], dynamic_shared()};
  const Measure measure(context);
  const int entry = !job.starts        ? nearest_entry(job, coarse, hidden)
                    : threadIdx.x == 0 ? job.starts[number]
                                       : -1;

  Beam beam(job, plan, layout, hidden);
  if (beam.may_grow() && threadIdx.x < kWarp) {
    CostScale cost_scale = measure.cost_scale(context);
    if (cost_scale.kind == CostScale::product) cost_scale.base *= context.scale.step;
    if (threadIdx.x == 0) beam.cost_scale() = cost_scale;
  }
  beam.visit(entry >= 0, entry, measure);
  for (int n_parents = 1, next_entry = 0;;) {
    beam.absorb(measure, n_parents > 1);
    n_parents = beam.expand(measure, blockIdx.x % plan.blocks);
    if (n_parents > 0) continue;
    if (beam.is_full() || next_entry >= job.n_entries) break;
    // The rest of the graph can only be reached from other entries.
    const int i = min(next_entry + int(threadIdx.x), job.n_entries - 1);
    if (threadIdx.x < kWarp) beam.visit(i == next_entry + threadIdx.x, job.entries[i], measure);
    next_entry += kWarp;
  }
  if (threadIdx.x >= kWarp) return;
  const Outcome outcome = beam.write(work.found + int64_t{blockIdx.x} * max_written(plan),
                                     measure.is_exact() ? plan.n_candidates : max_written(plan));
  if (threadIdx.x == 0) work.outcomes[blockIdx.x] = outcome;
}

// Moves the first `max_count` distinct entries of a sorted run to its start, and returns how many.
template <class Real>
__device__ int first_distinct(Entry<Real>* entries, int count, int max_count) {
  __shared__ int result;
  if (threadIdx.x < kWarp) {
    int size = 0, before = -1;
    for (int first = 0; first < count && size < max_count; first += kWarp) {
      const Entry<Real> entry =
          first + threadIdx.x < count ? entries[first + threadIdx.x] : Entry<Real>::last();
      const int below = __shfl_up_sync(kAllLanes, entry.row, 1);
      const bool is_new = entry.row != INT_MAX && entry.row != (threadIdx.x == 0 ? before : below);
      const unsigned taken = __ballot_sync(kAllLanes, is_new);
      __syncwarp();
      if (is_new) entries[size + __popc(taken & ((1u << threadIdx.x) - 1))] = entry;
      size += __popc(taken), before = __shfl_sync(kAllLanes, entry.row, kWarp - 1);
    }
    if (threadIdx.x == 0) result = min(size, max_count);
  }
  __syncthreads();
  return result;
}

// A block answers a query from what its beam searches have left.
template <class Real>
__device__ __forceinline__ void finish_query(const GraphSearch& job, const BeamPlan& plan,
                                             const BeamWork& work, Status* status) {
  auto* const candidates = reinterpret_cast<Entry<Real>*>(dynamic_shared());
  const int number = row_number(job.queries, blockIdx.x), lane = threadIdx.x % kWarp;
  const int64_t first_block = int64_t{blockIdx.x} * plan.blocks;
  // Lane i of every warp has the outcome of the query's block i.
  const Outcome outcome = work.outcomes[first_block + min(lane, plan.blocks - 1)];
  const int written = lane < plan.blocks ? max(outcome.n_candidates, 0) : 0;
  const int end = warp_inclusive_sum(written);
  for (int block = threadIdx.x / kWarp; block < plan.blocks; block += blockDim.x / kWarp) {
    const Entry<float>* const found = work.found + (first_block + block) * max_written(plan);
    const int own = __shfl_sync(kAllLanes, written, block);
    const int start = __shfl_sync(kAllLanes, end, block) - own;
    for (int i = lane; i < own; i += kWarp) candidates[start + i] = {found[i].value, found[i].row};
    if (plan.blocks > 1 && lane < own)  // These arrive while the candidates are sorted.
      Row<Real>(job.vectors, candidates[start + lane].row).prefetch_start();
  }
  const int count = __shfl_sync(kAllLanes, end, kWarp - 1), longest = team_max(outcome.size);
  const int max_count = team_max(written);
  const bool gave_up = team_min(outcome.n_candidates) == kGaveUp;
  __syncthreads();
  if (plan.blocks > 1) block_sort(candidates, count, count);
  const int size = first_distinct(candidates, count, max(max_count, plan.n_candidates));

  const bool has_answer = size >= job.answers.k && !gave_up;
  if (job.margin.share > 0 && threadIdx.x == 0) {
    const bool is_outgrown = longest == plan.capacity && longest < job.edges.count;
    note(job.margin, number, longest,
         has_answer && is_outgrown ? Verdict::doubtful : Verdict::sure);
  }
  if (!has_answer) return leave_unanswered(job.answers, number, status);
  measure_entries(candidates, size, job.copy.quantiser.space.metric, Row<Real>(job.queries, number),
                  job.vectors);
  sort_distinct(candidates, size);
  write_answer(candidates, job.answers.k, job.answers, number);
}

// Calls body(measure), with a null pointer to the class that measures this kind of copy.
#pragma nv_exec_check_disable
template <class Body>
__host__ __device__ __forceinline__ void with_measure(const GraphSearch& job, Body body) {
  switch (job.copy.kind) {
    case Compression::rows:
      if (real_type(job.queries.type) == Element::float32)
        return body(static_cast<MeasureRows<float>*>(nullptr));
      return body(static_cast<MeasureRows<double>*>(nullptr));
    case Compression::bytes:
      return body(static_cast<MeasureBytes*>(nullptr));
    case Compression::bits:
      return body(static_cast<MeasureBits*>(nullptr));
    case Compression::fp16:
      return body(static_cast<MeasureFp16*>(nullptr));
    case Compression::int8:
      return body(static_cast<MeasureInt8*>(nullptr));
    case Compression::pq:
      return body(static_cast<MeasureCodes*>(nullptr));
  }
}

}  // namespace gpuknn
