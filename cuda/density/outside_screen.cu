// Looks for a row's lightest edge out of its own tree of the forest, in one pass of the tile loop.
//
// The rows are packed tree by tree, so a query's own tree is a run of positions. A score is a lower
// bound on a distance (core/bound.cuh), and is raised to that of the row's core. The epilogue keeps
// each query's lowest. That row is then measured, which gives an edge, and the score bounds all the
// query's other edges. Whether that settles anything is for forest.cu to say.
#include "core/epilogues.cuh"
#include "core/screen.cuh"
#include "density/forest.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;

// A score and a row, in an order that atomicMin keeps.
__device__ Key scored_row(float score, int row) {
  const uint32_t bits = __float_as_uint(score);
  return Key{bits >> 31 ? ~bits : bits | 1u << 31} << 32 | row;
}

__device__ float score_of(Key key) {
  const auto bits = static_cast<uint32_t>(key >> 32);
  return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits);
}

struct alignas(16) Seeker {
  int begin, end;      // the positions of its own tree
  float gain, offset;  // a core's score is at least gain * its cost + offset
};

struct OutsideWork {
  PackedQueries queries;
  Seeker* seekers;
  Key* lowest;  // It starts at the highest score that matters, with no row; at NaN if none does.
  const int* order;
  const double *cores, *scale;
  Metric metric;

  OutsideWork(Arena& arena, Matrix matrix, const TilePlan& plan)
      : queries(arena, matrix, OperandType::float16, plan),
        seekers(arena.take<Seeker>(queries.padded)),
        lowest(arena.take<Key>(queries.padded)) {}
};

class KeepLowestOutside {
 public:
  static constexpr int kRows = kRowTile;
  using Arguments = OutsideWork;
  struct Scratch {};

  __device__ KeepLowestOutside(const Arguments& work, Scratch&) : work_(work) {}

  __device__ void begin(int query) {
    query_ = query;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      seeker_[half] = work_.seekers[query + 8 * half];
      const Key key = __ldcg(work_.lowest + query + 8 * half);
      best_[half] = {score_of(key), INT_MAX};
    }
  }

  __device__ __forceinline__ void process_tile(Scores& scores, int row_tile) {
    process_half<0>(scores, row_tile * kRowTile);
    process_half<1>(scores, row_tile * kRowTile);
    __syncwarp();  // the next products need the whole warp
  }

  __device__ void end() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (best_[half].row != INT_MAX)
        atomicMin(work_.lowest + query_ + 8 * half, scored_row(best_[half].value, best_[half].row));
    }
  }

 private:
  template <int Half>
  __device__ __forceinline__ void process_half(Scores& scores, int first) {
    const Seeker& seeker = seeker_[Half];
    float lowest[kGroups], overall = kInfinity<float>;
#pragma unroll
    for (int i = 0; i < kGroups; ++i)
      lowest[i] = group_minimum(scores, Half, i), overall = fminf(overall, lowest[i]);
    if (!(overall <= best_[Half].value)) return;
    if (seeker.begin <= first && first + kRowTile <= seeker.end) return;
    uint32_t groups = 0;
#pragma unroll
    for (int i = 0; i < kGroups; ++i) groups |= uint32_t{lowest[i] <= best_[Half].value} << i;
    for (; groups != 0; groups &= groups - 1) {
      const int group = __ffs(groups) - 1;
      float values[kGroup];
      with_group<Half * kGroups, kGroups>(scores, Half * kGroups + group, [&](auto at) {
#pragma unroll
        for (int i = 0; i < kGroup; ++i) values[i] = at(i);
      });
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        const int position = first + Scores::first_row() + Scores::row_offset(group * kGroup + i);
        if (values[i] <= best_[Half].value && (position < seeker.begin || position >= seeker.end))
          offer(best_[Half], seeker, values[i], position);
      }
    }
  }

  __device__ __forceinline__ void offer(Entry<float>& best, const Seeker& seeker, float score,
                                        int position) const {
    const int row = work_.order[position];
    const double cost = QueryBound::part_of(work_.metric, work_.cores[row], *work_.scale);
    const float of_core = fmaf(seeker.gain, __double2float_rd(cost), seeker.offset);
    if (const Entry<float> edge{fmaxf(score, of_core), row}; edge < best) best = edge;
  }

  const Arguments& work_;
  int query_;
  Seeker seeker_[2];
  Entry<float> best_[2];
};

__global__ void order_kernel(ForestMemory forest, int* order) {
  const int row = static_cast<int>(global_thread());
  if (row < forest.count && forest.trees[row] != kNoTree)
    order[forest.starts[forest.trees[row]] + forest.ranks[row]] = row;
}

__global__ void begin_seeking_kernel(ForestMemory forest, OutsideWork work, Matrix queries) {
  const int query = static_cast<int>(global_thread());
  if (query >= work.queries.padded) return;
  Seeker seeker{};
  float highest = std::numeric_limits<float>::quiet_NaN();
  if (query < queries.count && work.queries.bounds[query].root_gain > 0) {
    QueryBound& bound = work.queries.bounds[query];
    if (work.metric == Metric::cosine) bound.allow_for_wider_normalising();
    const int tree = forest.trees[row_number(queries, query)];
    // These two leave room for the rounding of a core's score.
    seeker = {forest.starts[tree], forest.starts[tree] + forest.sizes[tree],
              __double2float_rd(bound.gain * (1 - 0x1p-22)),
              __double2float_rd(bound.offset - bound.slack)};
    const double cost = bound.highest_cost(work.metric, forest.limit, true);
    highest = fminf(__double2float_ru(cost), kMaxFinite<float>);  // Padding scores infinity.
  }
  work.seekers[query] = seeker;
  work.lowest[query] = scored_row(highest, INT_MAX);
}

__global__ void end_seeking_kernel(ForestMemory forest, OutsideWork work, Matrix queries,
                                   Matrix rows) {
  const int first = blockIdx.x * kWarp, count = min(kWarp, queries.count - first);
  for_each_in_teams(count, rows.width, [&](int i, int lanes, bool writes) {
    const Key key = work.lowest[first + i];
    const int row = row_number(queries, first + i), other = static_cast<int>(key);
    const Row<double> end(rows, other == INT_MAX ? row : other);
    const double distance = team_distance(work.metric, Row<double>(rows, row), end, lanes);
    const QueryBound bound = work.queries.bounds[first + i];
    if (!writes || !(bound.root_gain > 0)) return;
    const double reach = bound.least_distance(work.metric, score_of(key));
    const bool has_none = other == INT_MAX && score_of(key) < kMaxFinite<float>;
    forest.learn(row, {distance, other}, has_none ? kInfinity<double> : reach);
  });
}

}  // namespace

int order_by_tree(Forest forest, int* order, Stream stream) {
  const ForestMemory memory(forest);
  launch<order_kernel>(grid_for(forest.count, kThreads), stream, memory, order);
  return read_count(&memory.counts->n_members, stream);
}

size_t search_screen_outside_bytes(Matrix queries, TilePlan plan) {
  Arena arena(nullptr);
  OutsideWork{arena, queries, plan};
  return arena.bytes();
}

void search_screen_outside(Forest forest, Matrix queries, Screen screen, TilePlan plan,
                           void* workspace, Stream stream) {
  const ForestMemory memory(forest);
  Arena arena(workspace);
  OutsideWork work(arena, queries, plan);
  work.order = screen.rows.ids, work.cores = memory.cores;
  work.scale = screen.frame.scale, work.metric = screen.metric;
  pack_for(screen, queries, -1, work.queries, stream);
  launch<begin_seeking_kernel>(grid_for(work.queries.padded, kThreads), stream, memory, work,
                               queries);
  const Product product =
      product_of(screen, ScreenMemory(screen), work.queries, screen.rows.count, plan);
  run_tile_loop<KeepLowestOutside>(product, plan, work, stream);
  launch<end_seeking_kernel>({ceil_div(queries.count, kWarp), kThreads}, stream, memory, work,
                             queries, screen.rows);
}

}  // namespace gpuknn
