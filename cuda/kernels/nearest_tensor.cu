// Each point's nearest centre, from the tile loop's lower bounds (common/bound.cuh).
//
// A lane sees 64 scores of a point in each tile. It takes them as 8 groups of 8 columns, and keeps
// the lowest score in each column and the three lowest groups. A centre can win only if both its
// column and its group are within the error of the best, so at the end each lane writes a code for
// those columns and groups. Four codes nearly always name one centre; a second kernel measures the
// candidates where they name more.
#include "common/bound.cuh"
#include "common/consumers.cuh"
#include "common/tile_loop.cuh"

namespace gpuknn {
namespace {

// A group is 8 of the 32 centres from 32 * group: those that one lane sees.
constexpr int kCentresPerGroup = 4 * kGroup;

// They are taken two at a time.
__host__ __device__ int groups_of(int centres) {
  return round_up(ceil_div(centres, kCentresPerGroup), 2);
}

__device__ int centre_at(int group, int lane, int column) {
  return group * kCentresPerGroup + 2 * lane + Scores::row_offset(column);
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

  // The candidate, if there is just one.
  __device__ int only() const {
    int centre = 0;
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      const uint32_t bits = of_lane[lane].bits;
      if ((bits & 0xff) == 0 || bits >> 30 == 0) continue;
      centre = centre_at(of_lane[lane].group(0), lane, __ffs(bits) - 1);
    }
    return centre;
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

// For each lane's group, the largest of each error column. An outlying centre then loosens the
// bounds of seven others, and not of all.
__global__ void group_errors_kernel(const void* packed, int tile, int groups, int steps,
                                    float4* errors) {
  follow_earlier_kernel();
  const int64_t i = global_thread();
  if (i >= 4 * groups) return;
  float4 most = make_float4(0, 0, 0, 0);
#pragma unroll
  for (int column = 0; column < kGroup; ++column) {
    const BoundColumns row(packed, centre_at(i / 4, i % 4, column), tile, steps);
    most = make_float4(fmaxf(most.x, row.error(0)), fmaxf(most.y, row.error(1)),
                       fmaxf(most.z, row.error(2)), 0);
  }
  errors[i] = most;
}

__device__ int min3(int a, int b, int c) { return min(min(a, b), c); }

struct Finding {
  Candidates* out;
  const void* packed_points;
  const float4* errors;
  const double* scale;
  int groups, steps;
  int group_mask;      // a group's number replaces these bits of its lowest score
  float error_share;   // twice the bound, from lower to upper; next to nothing if trusting
  float relative;      // the error of a distance computed directly, with room to spare
  double least, most;  // squared distances that round to 0 and to infinity
};

// Lifted scores are positive, so they compare as integers, which Hopper does three at a time. A
// lower bound can be negative after all, and such scores come in the wrong order; but they come
// before all others, and every one of them is a candidate.
template <int Rows>
class FindCandidates {
 public:
  static constexpr int kRows = Rows;
  using Arguments = Finding;
  struct Scratch {};

  __device__ FindCandidates(const Arguments& arguments, Scratch&) : job_(arguments) {
    const double scale = *job_.scale;
    least_ = __double2float_ru(job_.least * scale * scale);
    most_ = static_cast<float>(job_.most * scale * scale / 4);
  }

  __device__ void begin(int point) {
    point_ = point;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own_[half] = BoundColumns(job_.packed_points, point + 8 * half, kQueryTile, job_.steps);
      for (int& lowest : columns_[half]) lowest = INT_MAX;
      for (int& lowest : groups_[half]) lowest = INT_MAX;
    }
  }

  __device__ __forceinline__ void consume(Scores& scores, int row_tile) {
#pragma unroll
    for (int group = 0; group < Rows / kCentresPerGroup; group += 2) {
      if (group > 0 && row_tile * (Rows / kCentresPerGroup) + group >= job_.groups) break;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        take_two(scores, half, group, row_tile * (Rows / kCentresPerGroup) + group);
    }
  }

  __device__ __forceinline__ void end() {
    float limit[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) limit[half] = highest_cost(half);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      limit[step % 2] =
          fminf(limit[step % 2], __shfl_xor_sync(kAllLanes, limit[step % 2], 1 + step / 2));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float gain = own_[half].gain();
      const float cost = fmaf(limit[half], job_.relative, limit[half]) + gain * least_;
      // If the point is too far out for fp16, or for its own type, nothing is ruled out.
      const int most = cost < gain * most_ ? __float_as_int(cost) : INT_MAX;
      uint32_t columns = 0, groups = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) columns |= (columns_[half][i] <= most) << i;
      for (const int low : groups_[half]) groups += low <= (most | job_.group_mask);
      const Code code = Code::of(columns, groups_[half][0] & job_.group_mask,
                                 groups_[half][1] & job_.group_mask, groups);
      // Whole tiles of points have room for their codes.
      job_.out[point_ + 8 * half].of_lane[threadIdx.x % 4] = code;
    }
  }

 private:
  __device__ __forceinline__ void take_two(Scores& scores, int half, int group, int number) {
    const auto at = [&](int i) { return __float_as_int(scores.at(half, group * kGroup + i)); };
    const auto lowest_from = [&](int i) {
      const int lowest = min3(min3(at(i), at(i + 1), at(i + 2)),
                              min3(at(i + 3), at(i + 4), at(i + 5)), min(at(i + 6), at(i + 7)));
      return (lowest & ~job_.group_mask) | (number + i / kGroup);
    };
#pragma unroll
    for (int i = 0; i < kGroup; ++i)
      columns_[half][i] = min3(columns_[half][i], at(i), at(kGroup + i));
    const int a = lowest_from(0), b = lowest_from(kGroup), low = min(a, b), high = max(a, b);
    int (&best)[3] = groups_[half];  // merges two sorted lists
    best[2] = min3(best[2], max(best[1], low), max(best[0], high));
    best[1] = min3(best[1], max(best[0], low), high);
    best[0] = min(best[0], low);
  }

  // An upper bound on the score, free of error, of this lane's best centre.
  __device__ float highest_cost(int half) const {
    const int low = groups_[half][0];
    const float4 errors =
        __ldg(job_.errors + 4 * min(low & job_.group_mask, job_.groups - 1) + threadIdx.x % 4);
    const BoundColumns& own = own_[half];
    const float error = own.error(0) * errors.x + own.error(1) * errors.y +
                        own.error(2) * errors.z + own.lift_error();
    return fmaf(job_.error_share, error, __int_as_float(max(low | job_.group_mask, 0)));
  }

  const Arguments& job_;
  float least_, most_;
  int point_;
  BoundColumns own_[2];
  int columns_[2][kGroup], groups_[2][3];
};

constexpr int kGatherThreads = 256;
constexpr int kMostGathered = 4 * kGatherThreads;

// Long stretches fill more teams; short ones fill more multiprocessors.
__host__ __device__ int rows_per_gather(int count) {
  return count > (1 << 18) ? kMostGathered : kGatherThreads;
}

Grid gather_grid(int count) { return {ceil_div(count, rows_per_gather(count)), kGatherThreads}; }

// Lists, in no fixed order, the rows i of this block for which wanted(i, load(i)). Returns how
// many.
template <class Load, class Wanted>
__device__ int gather_rows(int count, int (&list)[kMostGathered], Load load, Wanted wanted) {
  __shared__ int size;
  if (threadIdx.x == 0) size = 0;
  const int first = blockIdx.x * rows_per_gather(count);
  const int last = min(first + rows_per_gather(count), count);
  decltype(load(0)) loaded[kMostGathered / kGatherThreads];
#pragma unroll
  for (int j = 0; j < kMostGathered / kGatherThreads; ++j) {
    loaded[j] = load(min(first + j * kGatherThreads + int(threadIdx.x), last - 1));
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kMostGathered / kGatherThreads; ++j) {
    const int i = first + j * kGatherThreads + threadIdx.x;
    if (i < last && wanted(i, loaded[j])) list[atomicAdd(&size, 1)] = i;
  }
  __syncthreads();
  return size;
}

// A block lists its points that have several candidates. It measures their candidates in rounds,
// a team of lanes for each, and then each such point's thread takes the best of its own.
template <class Real>
__global__ __launch_bounds__(kGatherThreads, sizeof(Real) == 4 ? 4 : 2) void resolve_kernel(
    Nearest job, const Candidates* found) {
  follow_earlier_kernel();
  constexpr int kRound = 1024;
  __shared__ int close_calls[kMostGathered], listed;
  __shared__ int owners[kRound];
  __shared__ Entry<Real> measured[kRound];
  const int centres = job.centres.count, groups = groups_of(centres);
  // Past this, a tile of direct distances is the quicker way.
  const int most_candidates = max(2 * kCentresPerGroup, 5 * groups);
  bool unanswered = false;
  if (threadIdx.x == 0) listed = 0;
  const int count = gather_rows(
      job.points.count, close_calls, [&](int i) { return found[i]; },
      [&](int i, const Candidates& candidates) {
        const int size = candidates.size(groups);
        if (size > 1 && size <= most_candidates) {
          Row<Real>(job.points, row_number(job.points, i)).prefetch_start();
          return true;
        }
        const int only = size == 1 ? candidates.only() : centres;
        job.out[row_number(job.points, i)] =
            only < centres ? row_number(job.centres, only) : kUnanswered;
        unanswered |= only >= centres;
        return false;
      });
  if (__syncthreads_or(unanswered) && threadIdx.x == 0 && job.status) {
    job.status->has_unanswered = true;
  }

  // Candidates are numbered through the block; a thread's own are from `first` to `last`.
  for (int call = threadIdx.x, done = 0; call - threadIdx.x < count; call += kGatherThreads) {
    const int mine = close_calls[min(call, count - 1)];
    const int size = call < count ? Candidates(found[mine]).size(groups) : 0;
    const int first = size > 0 ? atomicAdd(&listed, size) : 0, last = first + size;
    __syncthreads();
    Entry<Real> best = Entry<Real>::last();
    for (const int total = listed; done < total; done = min(done + kRound, total)) {
      const int from = max(first, done), to = min(last, done + kRound);
      const int round = min(kRound, total - done);
      for (int i = from; i < to; ++i) owners[i - done] = mine, measured[i - done].row = i - first;
      __syncthreads();
      for (int i = threadIdx.x; i < round; i += kGatherThreads) {
        const Candidates of_owner = found[owners[i]];
        measured[i].row =
            row_number(job.centres, min(of_owner.at(measured[i].row, groups), centres - 1));
      }
      __syncthreads();
      for_each_in_teams(round, job.points.width, [&](int i, int lanes, bool writes) {
        const Real distance =
            team_distance<Real>(job.metric, {job.points, row_number(job.points, owners[i])},
                                {job.centres, measured[i].row}, lanes);
        if (writes) measured[i].value = distance;
      });
      __syncthreads();
      for (int i = from; i < to; ++i) {
        if (measured[i - done] < best) best = measured[i - done];
      }
      __syncthreads();
    }
    if (size > 0) job.out[row_number(job.points, mine)] = best.row < INT_MAX ? best.row : 0;
  }
}

struct Workspace {
  int groups;
  char* packed;
  float4* errors;
  Candidates* candidates;
  size_t bytes;

  Workspace(void* base, int points, int centres, int width) {
    Carver carver(base);
    groups = groups_of(centres);
    packed = carver.take<char>(packed_rows_bytes(centres, width));
    errors = carver.take<float4>(4 * groups);
    candidates = carver.take<Candidates>(round_up(points, 2 * kQueryTile));
    bytes = carver.bytes();
  }
};

}  // namespace

size_t nearest_tensor_bytes(int points, int centres, int width) {
  return Workspace(nullptr, points, centres, width).bytes;
}

void nearest_tensor(Nearest job, Frame frame, const void* packed_points, TilePlan plan,
                    bool trusting, void* workspace, Stream stream) {
  const int width = job.points.width, steps = screen_steps(width);
  const Workspace work(workspace, job.points.count, job.centres.count, width);
  pack_rows(job.centres, job.metric, frame, work.packed, stream, plan.row_tile);
  launch<group_errors_kernel>(early({ceil_div(4 * work.groups, 128), 128}), stream, work.packed,
                              plan.row_tile, work.groups, steps, work.errors);

  int mask = 1;
  while (mask < work.groups - 1) mask = 2 * mask + 1;
  Finding arguments{work.candidates, packed_points, work.errors, frame.scale,
                    work.groups,     steps,         mask};
  arguments.error_share = trusting ? 0x1p-10f : 2.001f;
  with_real(job.points.is_double, [&](auto real) {
    using Real = decltype(real);
    const bool squared = job.metric == Metric::sqeuclidean;
    arguments.relative = trusting ? 0 : static_cast<float>(3 * direct_error<Real>(width) + 0x1p-21);
    arguments.least = squared ? 2.0 * std::numeric_limits<Real>::denorm_min() : 0;
    arguments.most = squared ? kLargest<Real> : kInfinity<double>;
    run_either_tile_loop<FindCandidates>(
        packed_product(packed_points, job.points.count, work.packed, job.centres.count, steps,
                       plan),
        plan, arguments, stream);
    launch<resolve_kernel<Real>>(early(gather_grid(job.points.count)), stream, job,
                                 work.candidates);
  });
}

}  // namespace gpuknn
