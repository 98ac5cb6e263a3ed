// The tile loop's epilogue for the nearest centre.
//
// A lane sees 64 scores of a point in each tile. It takes them as 8 groups of 8 columns, and keeps
// the lowest score in each column and the three lowest groups. A centre can win only if both its
// column and its group are within the error of the best, so at the end each lane has a code for
// those columns and groups. Four codes nearly always name one centre, which is the answer. The
// other points are listed as close calls.
#pragma once

#include "kmeans/close_calls.cuh"

namespace gpuknn {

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

template <bool IsNoting>
struct PortableForm<RankCentres<kRowTile, IsNoting>, Product> {
  using Type = RankCentres<kRowTile, IsNoting, SplitScores>;
};

template <bool IsNoting>
struct TileFor<RankCentres<kRowTile, IsNoting, SplitScores>> {
  using Type = SplitScores;
};

}  // namespace gpuknn
