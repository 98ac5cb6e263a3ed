// Each point's nearest centre, from the tile loop's lower bounds (common/bound.cuh).
//
// A lane sees 64 scores of a point in each tile. It takes them as 8 groups of 8 columns, and keeps
// the lowest score in each column and the three lowest groups: about 2.6 instructions a score. A
// centre can win only if both its column and its group are within the error of the best, so at the
// end each lane writes a code for those columns and groups. Four codes nearly always name one
// centre; a second kernel measures the candidates where they name more.
#include "common/bound.cuh"
#include "common/consumers.cuh"
#include "common/gather.cuh"
#include "common/tile_loop.cuh"

namespace gpuknn {
namespace {

// A group is 8 of the 32 centres from 32 * group: those that one lane sees.
constexpr int kCentresPerGroup = 4 * kGroup;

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

  __device__ int candidate(int i, int lane) const {
    uint32_t columns = bits & 0xff;
    const int count = __popc(columns), which = i / count;
    for (int skipped = i % count; skipped > 0; --skipped) columns &= columns - 1;
    const int listed = bits >> (8 + which % 2 * kGroupBits) & ((1 << kGroupBits) - 1);
    return centre_at(bits >> 30 == kEvery ? which : listed, lane, __ffs(columns) - 1);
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

// For each lane's group, the largest of each error column. An outlying centre then loosens the
// bounds of seven others, and not of all.
__global__ void group_errors_kernel(const void* packed, int groups, int steps, float4* errors) {
  const int64_t i = global_thread();
  if (i >= 4 * groups) return;
  float4 most = make_float4(0, 0, 0, 0);
#pragma unroll
  for (int column = 0; column < kGroup; ++column) {
    const BoundColumns row(packed, centre_at(i / 4, i % 4, column), kRowTile, steps);
    most = make_float4(fmaxf(most.x, row.error(0)), fmaxf(most.y, row.error(1)),
                       fmaxf(most.z, row.error(2)), 0);
  }
  errors[i] = most;
}

class FindCandidates {
 public:
  struct Arguments {
    Candidates* out;
    const void* packed_points;
    const float4* errors;
    int points, groups, steps;
    uint32_t group_mask;  // a group's number replaces these bits of its lowest score
    float blur;           // which changes that score by at most this share
    float relative;       // the error of a distance computed directly, with room to spare
    bool trusting;
  };
  struct Scratch {};

  __device__ FindCandidates(const Arguments& arguments, Scratch&) : job_(arguments) {}

  __device__ void begin(int point) {
    point_ = point;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own_[half] = BoundColumns(job_.packed_points, point + 8 * half, kQueryTile, job_.steps);
      for (float& lowest : columns_[half]) lowest = kInfinity<float>;
      for (float& lowest : groups_[half]) lowest = kInfinity<float>;
    }
  }

  __device__ __forceinline__ void consume(Scores& scores, int row_tile) {
    if ((row_tile + 1) * kGroups <= job_.groups) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) take(scores, row_tile, group);
    } else {
#pragma unroll
      for (int group = 0; group < kGroups - 1; ++group) {
        if (row_tile * kGroups + group >= job_.groups) break;
        take(scores, row_tile, group);
      }
    }
  }

  __device__ __forceinline__ void end() {
    float limit[2];
    bool outlier[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float lowest = kInfinity<float>;
      for (const float column : columns_[half]) lowest = fminf(lowest, column);
      // A centre too far out for fp16 scores minus infinity, and spoils its lane's groups.
      outlier[half] = lowest == -kInfinity<float>;
      limit[half] = outlier[half] ? kInfinity<float> : job_.trusting ? lowest : highest_cost(half);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float most = team_min(limit[half], 4);
      const float gain = own_[half].gain(), norm = own_[half].error(2);
      if (!job_.trusting) most += job_.relative * (fabsf(most) + norm * norm * __frcp_rn(2 * gain));
      const bool everything = gain == 0;  // the point itself is too far out
      uint32_t columns = 0, groups = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) columns |= (columns_[half][i] <= most || everything) << i;
      for (const float low : groups_[half]) groups += fmaf(-job_.blur, fabsf(low), low) <= most;
      if (outlier[half] || everything) groups = Code::kEvery;
      if (point_ + 8 * half < job_.points) {
        job_.out[point_ + 8 * half].of_lane[threadIdx.x % 4] =
            Code::of(columns, number(groups_[half][0]), number(groups_[half][1]), groups);
      }
    }
  }

 private:
  __device__ uint32_t number(float group) const { return __float_as_uint(group) & job_.group_mask; }

  __device__ __forceinline__ void take(Scores& scores, int row_tile, int group) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        columns_[half][i] = fminf(columns_[half][i], scores.at(half, group * kGroup + i));
      }
      // Padding scores infinity, which the number would turn into NaN.
      const float lowest = fminf(group_minimum(scores, half, group), kLargest<float>);
      const float mine = __uint_as_float((__float_as_uint(lowest) & ~job_.group_mask) |
                                         (row_tile * kGroups + group));
      float (&best)[3] = groups_[half];
      best[2] = fminf(best[2], fmaxf(best[1], mine));
      best[1] = fminf(best[1], fmaxf(best[0], mine));
      best[0] = fminf(best[0], mine);
    }
  }

  // An upper bound on the cost of this lane's best centre: its lower bound plus twice the error.
  __device__ float highest_cost(int half) const {
    const float low = groups_[half][0];
    const float4 errors = __ldg(job_.errors + 4 * number(low) + threadIdx.x % 4);
    const BoundColumns& own = own_[half];
    const float error = own.error(0) * errors.x + own.error(1) * errors.y + own.error(2) * errors.z;
    return fminf(fmaf(job_.blur, fabsf(low), low) + 2.001f * error, kInfinity<float>);
  }

  const Arguments& job_;
  int point_;
  BoundColumns own_[2];
  float columns_[2][kGroup], groups_[2][3];
};

// A block lists its points that have several candidates, and gives each a warp.
template <class Real>
__global__ __launch_bounds__(kGatherThreads, 2) void resolve_kernel(Nearest job,
                                                                    const Candidates* found) {
  __shared__ int close_calls[kMostGathered];
  const int centres = job.centres.count, groups = ceil_div(centres, kCentresPerGroup);
  // Past this, a tile of direct distances is the quicker way.
  const int most_candidates = max(4 * kCentresPerGroup, 5 * groups);
  bool unanswered = false;
  const int count = gather_rows(
      job.points.count, close_calls, [&](int i) { return found[i]; },
      [&](int i, const Candidates& candidates) {
        const int size = candidates.size(groups);
        if (size > 1 && size <= most_candidates) return true;
        const int only = size == 1 ? candidates.at(0, groups) : centres;
        job.out[row_number(job.points, i)] = only < centres ? only : kUnanswered;
        unanswered |= only >= centres;
        return false;
      });
  if (__syncthreads_or(unanswered) && threadIdx.x == 0 && job.status) {
    job.status->has_unanswered = true;
  }

  const int lanes = lanes_for(ceil_div(job.points.width, kRun)), lane = threadIdx.x % kWarp;
  for (int call = threadIdx.x / kWarp; call < count; call += kGatherThreads / kWarp) {
    const Candidates candidates = found[close_calls[call]];
    const int size = candidates.size(groups), number = row_number(job.points, close_calls[call]);
    const Row<Real> point(job.points, number);
    Entry<Real> best = Entry<Real>::last();
    for (int first = 0; first < size; first += kWarp / lanes) {
      const int centre =
          min(candidates.at(min(first + lane / lanes, size - 1), groups), centres - 1);
      const Entry<Real> mine{team_distance(job.metric, point, {job.centres, centre}, lanes),
                             centre};
      if (lane % lanes == 0 && mine < best) best = mine;
    }
    best = warp_first(best);
    if (lane == 0) job.out[number] = best.row < centres ? best.row : 0;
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
    groups = ceil_div(centres, kCentresPerGroup);
    packed = carver.take<char>(packed_rows_bytes(centres, width));
    errors = carver.take<float4>(4 * groups);
    candidates = carver.take<Candidates>(points);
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
  pack_rows(job.centres, job.metric, frame, work.packed, stream);
  launch<group_errors_kernel>({ceil_div(4 * work.groups, 128), 128}, stream, work.packed,
                              work.groups, steps, work.errors);

  uint32_t mask = 7;
  while (mask < work.groups - 1u) mask = 2 * mask + 1;
  const double direct =
      job.points.is_double ? direct_error<double>(width) : direct_error<float>(width);
  run_tile_loop<FindCandidates>(
      packed_product(packed_points, job.points.count, work.packed, job.centres.count, steps, plan),
      plan,
      {work.candidates, packed_points, work.errors, job.points.count, work.groups, steps, mask,
       (mask + 1) * 0x1p-22f, static_cast<float>(3 * direct), trusting},
      stream);
  with_real(job.points.is_double, [&](auto real) {
    launch<resolve_kernel<decltype(real)>>(gather_grid(job.points.count), stream, job,
                                           work.candidates);
  });
}

}  // namespace gpuknn
