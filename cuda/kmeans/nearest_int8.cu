// Each point's nearest centre, and its distance, from int8 lower bounds (core/pack_integers.cu).
//
// These leave a few candidates for most points, so none is answered on the spot. In the tile loop a
// lane keeps the seven lowest of a point's scores, with their centres, and the lowest of all the
// others. Then a warp measures the candidates from the lowest up, until the best distance rules out
// the rest. A point is left unanswered if it does not rule out the others too, or if two nearly
// tie.
#include "core/epilogues.cuh"
#include "core/screen.cuh"
#include "kmeans/api.h"

namespace gpuknn {
namespace {

constexpr int kKept = kWarp / 4 - 1;
constexpr int kThreads = 256;

// A key is a score, lifted by half the point's squared norm, whose lowest bits say which of its
// lane's centres it belongs to. Keys compare as integers. Negative ones then come in the wrong
// order, but before all the others, and none of them is ever ruled out.
struct Keys {
  Vector<int, kKept + 1>* of_lanes;  // four for each point
  const QueryBound* bounds;
  int count;
  int mask;  // of those lowest bits

  __device__ float lift(int point) const { return static_cast<float>(-bounds[point].offset); }
};

class KeepLowest {
 public:
  static constexpr int kRows = kRowTile;
  using Arguments = Keys;
  struct Scratch {};

  __device__ KeepLowest(const Keys& keys, Scratch&) : out_(keys) {}

  __device__ void begin(int point) {
    point_ = point;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      lifts_[half] = out_.lift(min(point + 8 * half, out_.count - 1));
      for (int& key : keys_[half].at) key = INT_MAX;
    }
  }

  __device__ __forceinline__ void process_tile(Scores& scores, int row_tile) {
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) take(scores, i % 2, i / 2, row_tile * kGroups + i / 2);
  }

  __device__ void end() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (const int64_t point = point_ + 8 * half; point < out_.count)
        out_.of_lanes[4 * point + threadIdx.x % 4] = keys_[half];
    }
  }

 private:
  // Only the winner of a group can be kept. Two candidates seldom share one.
  __device__ __forceinline__ void take(Scores& scores, int half, int group, int number) {
    int (&kept)[kKept + 1] = keys_[half].at, keys[kGroup];
#pragma unroll
    for (int i = 0; i < kGroup; ++i)
      keys[i] = __float_as_int(scores.at(half, group * kGroup + i) + lifts_[half]) & -kGroup | i;
    const auto play = [&](int& winner, int other) {
      const int loser = max(winner, other);
      winner = min(winner, other);
      return loser;
    };
#pragma unroll
    for (int step = 1; step < kGroup; step *= 2) {
#pragma unroll
      for (int i = 0; i < kGroup; i += 2 * step)
        kept[kKept] = min(kept[kKept], play(keys[i], keys[i + step]));
    }
    int key = keys[0] & (~out_.mask | (kGroup - 1)) | number * kGroup;
#pragma unroll
    for (int& place : kept) key = play(place, key);
  }

  const Keys& out_;
  int point_;
  float lifts_[2];
  Vector<int, kKept + 1> keys_[2];
};

// The sum of team_distance in another order, which reads whole lines and so takes a quarter of the
// time.
template <class Real>
__device__ Real quick_sum(const Row<Real>& point, const Row<Real>& centre) {
  Real sum = 0;
#pragma unroll 4
  for (int first = threadIdx.x % kWarp * 4; first < point.width(); first += 4 * kWarp) {
    Real x[4], y[4];
    point.load(x, first), centre.template load<kRealTypes<Real>>(y, first);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = SquaredGap::add(sum, x[i], y[i]);
  }
  return centre.has_no_direction() ? 2 : team_sum(sum);
}

// A warp for each point, and a lane for each of its keys.
template <class Real>
__global__ __launch_bounds__(kThreads) void measure_kernel(Nearest job, Keys keys,
                                                           Real* distances) {
  follow_earlier_kernel();
  const int64_t index = global_thread() / kWarp;
  if (index >= keys.count) return;
  const int lane = threadIdx.x % kWarp, number = row_number(job.points, index);
  const Row<Real> point(job.points, number);
  for (int at = lane * 128; at < row_bytes(job.points); at += kWarp * 128)
    prefetch_l2(point.bytes() + at);
  const QueryBound bound = keys.bounds[index];
  const float lift = keys.lift(index);
  const int mine = keys.of_lanes[4 * index + lane / (kKept + 1)].at[lane % (kKept + 1)];
  const int which = mine & keys.mask;
  const int centre = lane % (kKept + 1) == kKept
                         ? INT_MAX
                         : which / Scores::kEach * kRowTile + lane / (kKept + 1) * 2 +
                               Scores::row_offset(which % Scores::kEach);
  Entry<float> candidate{
      mine < 0 ? -kInfinity<float> : fminf(__int_as_float(mine & ~keys.mask), kInfinity<float>),
      centre};

  // Sums that are further apart than this come in the same order, however they are added.
  const Real margin =
      1 + 4 * bound.relative + (point.width() / 8 + 16) * std::numeric_limits<Real>::epsilon();
  Entry<Real> best = Entry<Real>::last();
  Real second = kInfinity<Real>;
  float limit = kInfinity<float>;
  bool is_open = bound.root_gain == 0;
  while (!is_open) {
    const Entry<float> next = warp_argmin(candidate);
    if (next.value > limit) break;
    if ((is_open = next.row >= job.centres.count)) break;
    if (next.row == candidate.row) candidate = Entry<float>::last();
    const int row = row_number(job.centres, next.row);
    const Real sum = quick_sum(point, Row<Real>(job.centres, row));
    second = fmin(second, fmax(sum, best.value));
    if (!(sum < best.value)) continue;
    best = {sum, row};
    const Real farthest = distance_of(job.metric, sum * margin, false);
    const double cost = bound.highest_cost(job.metric, Entry<Real>{farthest, row}) + lift;
    limit = __double2float_ru(cost + fabs(cost) * 0x1p-22);
  }
  // Near the ends of the range, and where cosine is cut off, distances tie whose sums do not.
  const Real highest = job.metric == Metric::cosine ? 3 : kMaxFinite<Real> / 4;
  is_open |=
      !(second > best.value * margin && best.value >= kSmallSum<Real> && best.value <= highest);
  const Real distance =
      is_open ? 0 : team_distance(job.metric, point, Row<Real>(job.centres, best.row), kWarp);
  if (lane != 0) return;
  job.out[number] = is_open ? kUnanswered : best.row;
  distances[number] = distance;
  if (is_open) job.status->has_unanswered = true;
}

struct Workspace {
  Arena arena;
  PackedQueries points;
  Screen centres;
  Keys keys;

  Workspace(void* base, const Nearest& job, Frame frame, const TilePlan& plan)
      : arena(base),
        points(arena, job.points, OperandType::rounded, plan),
        centres{job.centres, job.metric, frame, nullptr, nullptr, OperandType::rounded} {
    centres.packed = arena.take<char>(screen_bytes(centres));
    keys = {arena.take<Vector<int, kKept + 1>>(size_t{4} * points.count), points.bounds,
            points.count, Scores::kEach - 1};
    while (4 * (keys.mask + 1) < job.centres.count) keys.mask = 2 * keys.mask + 1;
  }
};

}  // namespace

size_t nearest_int8_bytes(int points, int centres, int width, TilePlan plan) {
  const Nearest job{matrix_of(nullptr, points, width), matrix_of(nullptr, centres, width)};
  return Workspace(nullptr, job, {}, plan).arena.bytes();
}

void nearest_int8(Nearest job, Frame frame, TilePlan plan, void* distances, void* workspace,
                  Stream stream) {
  const Workspace work(workspace, job, frame, plan);
  pack_integer_queries(work.centres, job.points, work.points, stream);
  pack_screen(work.centres, stream);
  run_tile_loop<KeepLowest>(integer_product(work.centres, ScreenMemory(work.centres), work.points,
                                            job.centres.count, true, plan),
                            plan, work.keys, stream);
  with_real(job.points.type, [&](auto real) {
    using Real = decltype(real);
    launch<measure_kernel<Real>>(early(grid_for(int64_t{job.points.count} * kWarp, kThreads)),
                                 stream, job, work.keys, static_cast<Real*>(distances));
  });
}

}  // namespace gpuknn
