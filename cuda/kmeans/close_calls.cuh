// The points for which the tile loop leaves several candidates, and the kernel that measures those.
#pragma once

#include "kmeans/api.h"
#include "kmeans/notes.cuh"
#include "kmeans/quick_distance.cuh"

namespace gpuknn {

// They are taken two at a time.
__host__ __device__ inline int groups_of(int centres) {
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

}  // namespace gpuknn
