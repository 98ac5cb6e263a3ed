// Each point's nearest centre, from the tile loop's lower bounds (core/bound.cuh).
//
// A lane sees 64 scores of a point in each tile. It takes them as 8 groups of 8 columns, and keeps
// the lowest score in each column and the three lowest groups. A centre can win only if both its
// column and its group are within the error of the best, so at the end each lane has a code for
// those columns and groups. Four codes nearly always name one centre, which is the answer. The
// other points are listed as close calls, and a second kernel measures their candidates.
#include "core/tile_loop.cuh"
#include "kmeans/api.h"
#include "kmeans/notes.cuh"
#include "kmeans/quick_distance.cuh"

namespace gpuknn {
namespace {

constexpr size_t kCachedBytes = 32 << 20;

// They are taken two at a time.
__host__ __device__ int groups_of(int centres) {
  return round_up(ceil_div(centres, kCentresPerGroup), 2);
}

// The candidates that one lane found: each of some columns, in none, one, two or all of the groups.
struct Code {
  static constexpr int kGroupBits = 11, kEvery = 3;
  uint32_t bits;

  __device__ static Code of(uint32_t columns, uint32_t first, uint32_t second, uint32_t groups) {
    return {columns | first << 8 | second << (8 + kGroupBits) | groups << 30};
  }

  __device__ int size(int all_groups) const {
    return __popc(bits & 0xff) * (bits >> 30 == kEvery ? all_groups : bits >> 30);
  }

  __device__ int group(int i) const {
    return bits >> (8 + i * kGroupBits) & ((1 << kGroupBits) - 1);
  }

  __device__ int candidate(int i, int lane) const {
    uint32_t columns = bits & 0xff;
    const int count = __popc(columns), which = i / count;
    for (int skipped = i % count; skipped > 0; --skipped) columns &= columns - 1;
    return centre_at(bits >> 30 == kEvery ? which : group(which), lane, __ffs(columns) - 1);
  }
};

struct alignas(16) Candidates {
  Code of_lane[4];

  __device__ int size(int all_groups) const {
    int size = 0;
    for (const Code& code : of_lane) size += code.size(all_groups);
    return size;
  }

  __device__ int at(int i, int all_groups) const {
    Code code = of_lane[0];
    int lane = 0;
#pragma unroll
    for (int next = 1; next < 4; ++next) {
      if (const int size = code.size(all_groups); lane == next - 1 && i >= size) {
        i -= size, code = of_lane[next], lane = next;
      }
    }
    return code.candidate(i, lane);
  }
};

// Each warp of the tile loop has its own list, so that an append waits for no atomic. There is a
// place for every point, and a list fills the places of its warp's points, which are 16 in every
// `lists` times as many.
struct CloseCalls {
  Candidates* candidates;
  int* points;
  int* sizes;
  int lists;

  __device__ unsigned place(int list, unsigned i) const {
    return (i / 16 * lists + list) * 16 + i % 16;
  }
};

// For each lane's group, the largest of each error column. An outlying centre then loosens the
// bounds of seven others, and not of all.
__global__ void group_errors_kernel(const void* packed, int tile, int groups, int steps,
                                    float4* errors) {
  follow_earlier_kernel();
  const int64_t i = global_thread();
  if (i >= 4 * groups) return;
  float4 max_errors = make_float4(0, 0, 0, 0);
#pragma unroll
  for (int column = 0; column < kGroup; ++column) {
    const BoundColumns row(packed, centre_at(i / 4, i % 4, column), tile, steps);
    max_errors = make_float4(fmaxf(max_errors.x, row.error(0)), fmaxf(max_errors.y, row.error(1)),
                             fmaxf(max_errors.z, row.error(2)), 0);
  }
  errors[i] = max_errors;
}

struct FindArguments {
  Nearest nearest;
  CloseCalls close_calls;
  const void* packed_points;
  const float4* errors;
  const double* scale;
  int groups, steps;
  int group_mask;     // a group's number replaces these bits of its lowest score
  float error_share;  // twice the bound, from lower to upper; next to nothing if trusting
  float relative;     // the error of a distance computed directly, with room to spare
  double min_square, max_square;  // squared distances that round to 0 and to infinity
  Notes notes;
};

// What a lane keeps of a point's scores.
//
// Lifted scores are positive, so they compare as integers, which Hopper does three at a time. A
// lower bound can be negative after all, and such scores come in the wrong order; but they come
// before all others, and every one of them is a candidate.
struct Lowest {
  int columns[kGroup];
  int groups[3];  // in order

  __device__ void clear() {
    for (int& lowest : columns) lowest = INT_MAX;
    for (int& lowest : groups) lowest = INT_MAX;
  }

  __device__ __forceinline__ void take_groups(int low, int high) {
    groups[2] = min3(groups[2], max(groups[1], low), max(groups[0], high));
    groups[1] = min3(groups[1], max(groups[0], low), high);
    groups[0] = min(groups[0], low);
  }

  __device__ __forceinline__ void take(const Lowest& other) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) columns[i] = min(columns[i], other.columns[i]);
    take_groups(other.groups[0], other.groups[1]);
    groups[2] = min(groups[2], other.groups[2]);
  }
};

// With SplitScores a warp ranks one side of each tile for 32 points. In the end it answers for 16
// of them, and the warp with the other side for the rest.
template <int Rows, bool IsNoting, class Tile = Scores>
class RankCentres {
 public:
  static constexpr int kRows = Rows;
  static constexpr bool kIsSplit = Tile::kSides > 1;
  using Arguments = FindArguments;
  struct Unused {};
  struct Handed {
    Lowest of_lane[kWarp];
  };
  using Scratch = std::conditional_t<kIsSplit, Handed, Unused>;

  __device__ RankCentres(const Arguments& arguments, Scratch& scratch)
      : job_(arguments), scratch_(scratch) {
    const double scale = *job_.scale;
    min_ = __double2float_ru(job_.min_square * scale * scale);
    max_ = static_cast<float>(job_.max_square * scale * scale / 4);
    if constexpr (IsNoting) {
      const Nearest& job = job_.nearest;
      reaches_ = job.centres.type == Element::float64
                     ? Reaches::of<double>(job.metric, job.points.width, scale)
                     : Reaches::of<float>(job.metric, job.points.width, scale);
    }
  }

  __device__ ~RankCentres() {
    if (threadIdx.x % kWarp == 0) job_.close_calls.sizes[list()] = listed_;
  }

  __device__ void begin(int point) {
    point_ = point += 16 * side();
    for (Lowest& lowest : lowest_) lowest.clear();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own_[half] = BoundColumns(job_.packed_points, point + 8 * half, kQueryTile, job_.steps);
      if constexpr (IsNoting) {
        const Matrix& points = job_.nearest.points;
        numbers_[half] = row_number(points, min(point + 8 * half, points.count - 1));
        norms_[half] = job_.notes.norms[numbers_[half]];
      }
    }
  }

  __device__ __forceinline__ void process_tile(Scores& scores, int row_tile) {
    constexpr int kEach = Rows / kCentresPerGroup / Tile::kSides;
    const int first = (row_tile * Tile::kSides + side()) * kEach;
#pragma unroll
    for (int group = 0; group < kEach; group += 2) {
      if ((kIsSplit || group > 0) && first + group >= job_.groups) break;
#pragma unroll
      for (int i = 0; i < 2 * Tile::kSides; ++i)
        take_two(lowest_[i], scores, i % 2, i / 2 * kEach + group, first + group);
    }
  }

  __device__ __forceinline__ void end() {
    if constexpr (kIsSplit) join_sides();
    float limit[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) limit[half] = highest_cost(half);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      limit[step % 2] =
          fminf(limit[step % 2], __shfl_xor_sync(kAllLanes, limit[step % 2], 1 + step / 2));
    }
    uint32_t columns[2] = {}, groups[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float gain = own_[half].gain();
      const float cost = fmaf(limit[half], job_.relative, limit[half]) + gain * min_;
      // If the point is too far out for fp16, or for its own type, nothing is ruled out.
      const int max_score = cost < gain * max_ ? __float_as_int(cost) : INT_MAX;
#pragma unroll
      for (int i = 0; i < kGroup; ++i)
        columns[half] |= (lowest_[half].columns[i] <= max_score) << i;
      for (const int low : lowest_[half].groups)
        groups[half] += low <= (max_score | job_.group_mask);
      if constexpr (IsNoting) note(half, max_score);
    }
    if (IsNoting && !job_.nearest.out) return;
    if (const uint32_t open = answer(columns, groups)) list_close_calls(open, columns, groups);
  }

 private:
  __device__ static int list() { return blockIdx.x * kConsumerWarps + threadIdx.x / kWarp; }
  __device__ static int side() { return kIsSplit ? SplitScores::side() : 0; }
  __device__ int group(int half, int rank) const {
    return lowest_[half].groups[rank] & job_.group_mask;
  }

  __device__ __forceinline__ void join_sides() {
    const int lane = threadIdx.x % kWarp;
    const Scratch& other = (&scratch_)[(side() ? -kConsumerWarps : kConsumerWarps) / 2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half > 0) __syncthreads();
      if (side()) {
        scratch_.of_lane[lane] = lowest_[half], lowest_[half] = lowest_[2 + half];
      } else {
        scratch_.of_lane[lane] = lowest_[2 + half];
      }
      __syncthreads();
      lowest_[half].take(other.of_lane[lane]);
    }
  }

  __device__ __forceinline__ void note(int half, int max_score) const {
    if (point_ + 8 * half >= job_.nearest.points.count) return;
    int low[3] = {INT_MAX, INT_MAX, INT_MAX};  // of the columns, each with its number
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const int score = (lowest_[half].columns[i] & -kGroup) | i;
      low[2] = min(low[2], max(low[1], score));
      low[1] = min(low[1], max(low[0], score));
      low[0] = min(low[0], score);
    }
    const auto place = [&](int rank) -> uint32_t {
      return group(half, rank) * kGroup + (low[rank] & (kGroup - 1));
    };
    const bool is_bounded = max_score != INT_MAX && low[0] >= 0;
    const auto bound = [&](int rank) {
      const int column = low[rank] & -kGroup;
      const int score = rank ? min(column, lowest_[half].groups[rank] & ~job_.group_mask) : column;
      return is_bounded ? reaches_.below(__int_as_float(score), own_[half], norms_[half]) : 0;
    };
    const Notes& notes = job_.notes;
    const int lane = threadIdx.x % kNoteLanes;
    static_cast<Note*>(notes.lanes)[int64_t{lane} * notes.count + numbers_[half]] = {
        place(0) | place(1) << 16, bound(0), bound(1), bound(2)};
    if (lane == 0 && notes.uppers)
      notes.uppers[numbers_[half]] =
          reaches_.above(__int_as_float(max_score), own_[half], norms_[half]);
  }

  // Answers for the points that have just one candidate. The first two of each four lanes take a
  // point each, and the result has their bits for the points that are left.
  __device__ __forceinline__ uint32_t answer(const uint32_t (&columns)[2],
                                             const uint32_t (&groups)[2]) const {
    constexpr uint32_t kOne = 1 << 20;  // a candidate counts for this, and its number
    const int lane = threadIdx.x % 4;
    uint32_t offers[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t highest = 31 - __clz(columns[half] | 1);
      offers[half] =
          __popc(columns[half]) * groups[half] * (kOne + centre_at(group(half, 0), lane, highest));
    }
    uint32_t sum = lane % 2 ? offers[1] : offers[0];
    sum += __shfl_xor_sync(kAllLanes, lane % 2 ? offers[0] : offers[1], 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);

    const Nearest& job = job_.nearest;
    const int point = point_ + 8 * lane;
    const bool valid = lane < 2 && point < job.points.count;
    const bool wins = sum - kOne < static_cast<uint32_t>(job.centres.count);
    if (valid && wins) job.out[row_number(job.points, point)] = row_number(job.centres, sum - kOne);
    return __ballot_sync(kAllLanes, valid && !wins);
  }

  __device__ __forceinline__ void list_close_calls(uint32_t open, const uint32_t (&columns)[2],
                                                   const uint32_t (&groups)[2]) {
    const CloseCalls& calls = job_.close_calls;
    const int lane = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t bit = 1u << (threadIdx.x % kWarp - lane + half);
      if (!(open & bit)) continue;
      const unsigned place = calls.place(list(), listed_ + __popc(open & (bit - 1)));
      calls.candidates[place].of_lane[lane] =
          Code::of(columns[half], group(half, 0), group(half, 1), groups[half]);
      calls.points[place] = point_ + 8 * half;
    }
    listed_ += __popc(open);
  }

  __device__ __forceinline__ void take_two(Lowest& kept, Scores& scores, int half, int group,
                                           int number) {
    const auto at = [&](int i) { return __float_as_int(scores.at(half, group * kGroup + i)); };
    const auto lowest_from = [&](int i) {
      const int lowest = min3(min3(at(i), at(i + 1), at(i + 2)),
                              min3(at(i + 3), at(i + 4), at(i + 5)), min(at(i + 6), at(i + 7)));
      return (lowest & ~job_.group_mask) | (number + i / kGroup);
    };
#pragma unroll
    for (int i = 0; i < kGroup; ++i) kept.columns[i] = min3(kept.columns[i], at(i), at(kGroup + i));
    const int a = lowest_from(0), b = lowest_from(kGroup);
    kept.take_groups(min(a, b), max(a, b));
  }

  // An upper bound on the score, free of error, of this lane's best centre.
  __device__ float highest_cost(int half) const {
    const int low = lowest_[half].groups[0];
    const float4 errors =
        __ldg(job_.errors + 4 * min(low & job_.group_mask, job_.groups - 1) + threadIdx.x % 4);
    const BoundColumns& own = own_[half];
    // A point's error(0) follows from its gain. To keep that half of a word, ptxas would repack it
    // in begin, and so wait there for the load.
    const float error = own.gain() * kLowUnit * errors.x + own.error(1) * errors.y +
                        own.error(2) * errors.z + own.lift_error();
    return fmaf(job_.error_share, error, __int_as_float(max(low | job_.group_mask, 0)));
  }

  const Arguments& job_;
  Scratch& scratch_;
  float min_, max_;
  int point_, listed_ = 0;
  BoundColumns own_[2];
  Lowest lowest_[2 * Tile::kSides];
  Reaches reaches_;
  int numbers_[2];
  float norms_[2];
};

template <int Rows>
using FindCandidates = RankCentres<Rows, false>;
using NoteCandidates = RankCentres<kRowTile, true>;

}  // namespace

template <bool IsNoting>
struct PortableForm<RankCentres<kRowTile, IsNoting>, Product> {
  using Type = RankCentres<kRowTile, IsNoting, SplitScores>;
};

template <bool IsNoting>
struct TileFor<RankCentres<kRowTile, IsNoting, SplitScores>> {
  using Type = SplitScores;
};

namespace {

constexpr int kThreadsPerList = 128;
// Narrower rows gain less from quick distances than their near-ties lose by a second turn.
constexpr int kMinQuickWidth = 256;
// Large blocks even out the lists, and the rare point with hundreds of candidates.
template <class Real>
constexpr int kResolveThreads = 4096 / sizeof(Real);

// A thread for each close call of a few lists. The block measures their candidates in rounds, a
// team of lanes for each, and then each thread takes the best of its own.
template <class Real, bool IsPlain>
__global__ __launch_bounds__(kResolveThreads<Real>) void resolve_kernel(Nearest job,
                                                                        CloseCalls calls) {
  fix_type<IsPlain>(job.points), fix_type<IsPlain>(job.centres);
  constexpr int kThreads = kResolveThreads<Real>, kRound = 2 * kThreads;
  __shared__ Candidates found[kThreads];
  __shared__ int numbers[kThreads], listed;
  __shared__ int owners[kRound];
  __shared__ Entry<Real> measured[kRound];
  const int centres = job.centres.count, groups = groups_of(centres);
  // Past this, a tile of direct distances is the quicker way.
  const int max_candidates = max(2 * kCentresPerGroup, 5 * groups);
  if (threadIdx.x == 0) listed = 0;
  follow_earlier_kernel();
  const int list = global_thread() / kThreadsPerList, count = calls.sizes[list];

  // Gives take(entry) each of this thread's `size` candidates, at distance(point, centre, lanes).
  const auto measure = [&](int size, auto distance, auto take) {
    // Candidates are numbered through the block; a thread's own are from `first` to `last`.
    const int first = size > 0 ? atomicAdd(&listed, size) : 0, last = first + size;
    __syncthreads();
    for (int done = 0; done < listed; done += kRound) {
      const int round = min(kRound, listed - done);
      for (int i = max(first, done); i < min(last, done + kRound); ++i)
        owners[i - done] = threadIdx.x, measured[i - done].row = i - first;
      __syncthreads();
      for (int i = threadIdx.x; i < round; i += kThreads) {
        const Candidates of_owner = found[owners[i]];
        measured[i].row =
            row_number(job.centres, min(of_owner.at(measured[i].row, groups), centres - 1));
      }
      __syncthreads();
      for_each_in_teams(round, job.points.width, [&](int i, int lanes, bool writes) {
        const Real value = distance(numbers[owners[i]], measured[i].row, lanes);
        if (writes) measured[i].value = value;
      });
      __syncthreads();
      for (int i = max(first, done); i < min(last, done + kRound); ++i) take(measured[i - done]);
      __syncthreads();
    }
    __syncthreads();
    if (threadIdx.x == 0) listed = 0;
  };

  for (int call = threadIdx.x % kThreadsPerList; __syncthreads_or(call < count);
       call += kThreadsPerList) {
    int size = 0;
    if (call < count) {
      const unsigned place = calls.place(list, call);
      const Candidates candidates = calls.candidates[place];
      const int number = row_number(job.points, calls.points[place]);
      Row<Real>(job.points, number).prefetch_start();
      found[threadIdx.x] = candidates, numbers[threadIdx.x] = number;
      size = candidates.size(groups);
      if (size < 2 || size > max_candidates) job.out[number] = kUnanswered, size = 0;
    }
    if (__any_sync(kAllLanes, call < count && size == 0) && threadIdx.x % kWarp == 0 &&
        job.status) {
      job.status->has_unanswered = true;
    }
    if (job.points.width >= kMinQuickWidth) {
      QuickNearest<Real> nearest;
      measure(
          size,
          [&](int point, int centre, int lanes) {
            return quick_distance<Real, IsPlain>(job, point, centre, lanes);
          },
          [&](Entry<Real> entry) { nearest.take(entry); });
      if (size > 0 && nearest.is_clear(job.points.width))
        job.out[numbers[threadIdx.x]] = nearest.best().row, size = 0;
      if (!__syncthreads_or(size)) continue;
    }
    Entry<Real> best = Entry<Real>::last();
    measure(
        size,
        [&](int point, int centre, int lanes) {
          return team_distance<Real>(job.metric, {job.points, point}, {job.centres, centre}, lanes);
        },
        [&](Entry<Real> entry) {
          if (entry < best) best = entry;
        });
    if (size > 0) job.out[numbers[threadIdx.x]] = best.row < INT_MAX ? best.row : 0;
  }
}

struct Workspace {
  int groups;
  char* packed;
  float4* errors;
  CloseCalls close_calls;
  size_t bytes;

  Workspace(void* base, int points, int centres, int width, int blocks = 0) {
    Arena arena(base);
    groups = groups_of(centres);
    packed = arena.take<char>(packed_rows_bytes(centres, width));
    errors = arena.take<float4>(4 * groups);
    // The sizes come last: a short batch has fewer places, but as many lists as a full one.
    const int places = round_up(points, 2 * kQueryTile);
    close_calls = {arena.take<Candidates>(places), arena.take<int>(places),
                   arena.take<int>(places / 16), blocks * kConsumerWarps};
    bytes = arena.bytes();
  }
};

void rank_centres(Nearest job, Frame frame, const void* packed_points, TilePlan plan, bool trusting,
                  Notes notes, void* workspace, Stream stream) {
  const int width = job.points.width, steps = screen_steps(width);
  const Workspace work(workspace, job.points.count, job.centres.count, width, plan.blocks);
  pack_rows(job.centres, job.metric, frame, work.packed, stream, plan.row_tile);
  launch<group_errors_kernel>(early(grid_for(4 * work.groups, 128)), stream, work.packed,
                              plan.row_tile, work.groups, steps, work.errors);

  int mask = 1;
  while (mask < work.groups - 1) mask = 2 * mask + 1;
  FindArguments arguments{job,         work.close_calls, packed_points, work.errors,
                          frame.scale, work.groups,      steps,         mask};
  Product product =
      packed_product(packed_points, job.points.count, work.packed, job.centres.count, steps, plan);
  product.is_streamed = packed_rows_bytes(job.points.count, width) > kCachedBytes;
  product.has_zero_half_step = width <= (steps - 1) * kStep;
  arguments.notes = notes;
  arguments.error_share = trusting ? 0x1p-10f : 2.001f;
  with_plain_apart(job, [&](auto real, auto is_plain) {
    using Real = decltype(real);
    const bool squared = job.metric == Metric::sqeuclidean;
    arguments.relative = trusting ? 0 : static_cast<float>(3 * direct_error<Real>(width) + 0x1p-21);
    arguments.min_square = squared ? 2.0 * std::numeric_limits<Real>::denorm_min() : 0;
    arguments.max_square = squared ? kMaxFinite<Real> : kInfinity<double>;
    notes.lanes ? run_tile_loop<NoteCandidates>(product, plan, arguments, stream)
                : run_either_tile_loop<FindCandidates>(product, plan, arguments, stream);
    if (!job.out) return;
    const Grid grid{work.close_calls.lists * kThreadsPerList / kResolveThreads<Real>,
                    kResolveThreads<Real>};
    launch<resolve_kernel<Real, is_plain.value>>(early(grid), stream, job, work.close_calls);
  });
}

}  // namespace

size_t nearest_tensor_bytes(int points, int centres, int width) {
  return Workspace(nullptr, points, centres, width).bytes;
}

void nearest_tensor(Nearest job, Frame frame, const void* packed_points, TilePlan plan,
                    bool trusting, void* workspace, Stream stream) {
  rank_centres(job, frame, packed_points, plan, trusting, {}, workspace, stream);
}

void nearest_noting(Nearest job, Frame frame, const void* packed_points, TilePlan plan, Notes notes,
                    void* workspace, Stream stream) {
  rank_centres(job, frame, packed_points, plan, false, notes, workspace, stream);
}

}  // namespace gpuknn
