// Consumers of the tile loop that look for low scores. tile.cuh describes the contract.
#pragma once

#include "common/ptx.cuh"
#include "common/sort.cuh"
#include "common/tile.cuh"

namespace gpuknn {

// Scores are tested in groups, so that the usual one costs a single min instruction.
constexpr int kGroup = 8;
constexpr int kGroups = Scores::kEach / kGroup;

__device__ __forceinline__ float group_minimum(Scores& scores, int half, int group) {
  const auto at = [&](int i) { return scores.at(half, group * kGroup + i); };
  return fminf(fminf(fminf(at(0), at(1)), fminf(at(2), at(3))),
               fminf(fminf(at(4), at(5)), fminf(at(6), at(7))));
}

// Stores each query's lowest score in every 8 or 64 rows, of any `tiles` consecutive tiles.
class StoreMinima {
 public:
  static constexpr int kRows = kRowTile;
  struct Arguments {
    float* minima;
    int queries, tiles, per_query;
    bool fine;  // every 8
  };
  struct Scratch {};

  __device__ StoreMinima(const Arguments& arguments, Scratch&) : out_(arguments) {}
  __device__ void begin(int query) { query_ = query; }
  __device__ void end() {}

  __device__ __forceinline__ void consume(Scores& scores, int row_tile) {
    const int place = row_tile % out_.tiles * 4 + threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float low[kGroups], lowest = kInfinity<float>;
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        low[i] = group_minimum(scores, half, i);
        lowest = fminf(lowest, low[i]);
      }
      if (query_ + 8 * half >= out_.queries) continue;
      float* const line = out_.minima + int64_t{query_ + 8 * half} * out_.per_query;
      if (out_.fine) {
        reinterpret_cast<float4*>(line)[2 * place] = make_float4(low[0], low[1], low[2], low[3]);
        reinterpret_cast<float4*>(line)[2 * place + 1] =
            make_float4(low[4], low[5], low[6], low[7]);
      } else {
        line[place] = lowest;
      }
    }
  }

 private:
  const Arguments& out_;
  int query_;
};

// Whose list a query of the product adds to, and what it adds to its scores.
struct alignas(8) Owner {
  int list;
  float offset;
};

// A list for each query of the (score, packed position) pairs at or below its threshold.
struct Lists {
  float* thresholds;
  int* sizes;  // above the capacity if pairs were lost
  Entry<float>* entries;
  int queries, capacity;
  const Owner* owners = nullptr;  // if several queries share a list
};

// Appends the scores that pass their query's threshold to its list.
//
// An append waits for an atomic in global memory, which takes about as long as a whole tile. So a
// group with a passing score first goes, unexamined, into the warp's queue, and the queue is
// emptied when full, with a lane for each group.
class AppendPassing {
 public:
  static constexpr int kRows = kRowTile;
  using Arguments = Lists;
  struct Scratch {
    float4 scores[2][kWarp];
    int query[kWarp], position[kWarp];
    float threshold[kWarp];
  };

  __device__ AppendPassing(const Lists& lists, Scratch& queue) : lists_(lists), queue_(queue) {}

  __device__ void begin(int query) {
    query_ = query;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Nothing passes NaN. A list that has overflowed is of no use, so it takes no more.
      const int mine = min(query + 8 * half, lists_.queries - 1);
      const float threshold = lists_.thresholds[mine];
      const bool open = (lists_.owners || __ldcg(lists_.sizes + mine) <= lists_.capacity) &&
                        mine == query + 8 * half;
      threshold_[half] = open ? threshold : std::numeric_limits<float>::quiet_NaN();
    }
  }

  __device__ __forceinline__ void consume(Scores& scores, int row_tile) {
    uint32_t mine = 0;
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      if (group_minimum(scores, i / kGroups, i % kGroups) <= threshold_[i / kGroups]) {
        mine |= 1u << i;
      }
    }
    for (uint32_t any = warp_or(mine); any != 0; any &= any - 1) {
      const int i = __ffs(any) - 1;
      const bool passes = mine >> i & 1;
      const uint32_t passing = __ballot_sync(kAllLanes, passes);
      if (queued_ + __popc(passing) > kWarp) flush();
      const int slot = queued_ + __popc(passing & ((1u << threadIdx.x % kWarp) - 1));
      queued_ += __popc(passing);
      if (!passes) continue;
      enqueue_scores<0, 2 * kGroups>(scores, i, slot);
      queue_.query[slot] = query_ + i / kGroups * 8;
      queue_.threshold[slot] = i < kGroups ? threshold_[0] : threshold_[1];
      queue_.position[slot] =
          row_tile * kRowTile + Scores::first_row() + Scores::row_offset(i % kGroups * kGroup);
    }
  }

  __device__ void end() {
    if (queued_ > 0) flush();
  }

 private:
  // Registers cannot be indexed at run time, so group i is found by branching.
  template <int First, int Count>
  __device__ __forceinline__ void enqueue_scores(Scores& scores, int i, int slot) {
    if constexpr (Count == 1) {
      const auto at = [&](int j) {
        return scores.at(First / kGroups, First % kGroups * kGroup + j);
      };
      queue_.scores[0][slot] = make_float4(at(0), at(1), at(2), at(3));
      queue_.scores[1][slot] = make_float4(at(4), at(5), at(6), at(7));
    } else if (i < First + Count / 2) {
      enqueue_scores<First, Count / 2>(scores, i, slot);
    } else {
      enqueue_scores<First + Count / 2, Count / 2>(scores, i, slot);
    }
  }

  __device__ __forceinline__ void flush() {
    __syncwarp();
    const int lane = threadIdx.x % kWarp;
    if (lane < queued_) {
      const float4 a = queue_.scores[0][lane], b = queue_.scores[1][lane];
      const float scores[kGroup] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
      const float threshold = queue_.threshold[lane];
      const int query = queue_.query[lane], position = queue_.position[lane];
      int passing = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) passing += scores[i] <= threshold;
      const Owner owner = lists_.owners ? lists_.owners[query] : Owner{query, 0};
      int at = atomicAdd(lists_.sizes + owner.list, passing);
      Entry<float>* const list = lists_.entries + int64_t{owner.list} * lists_.capacity;
      if (at + passing <= lists_.capacity) {
#pragma unroll
        for (int i = 0; i < kGroup; ++i) {
          if (scores[i] <= threshold) {
            list[at++] = {scores[i] + owner.offset, position + Scores::row_offset(i)};
          }
        }
      }
    }
    queued_ = 0;
    __syncwarp();
  }

  const Lists& lists_;
  Scratch& queue_;
  int query_, queued_ = 0;
  float threshold_[2];
};

}  // namespace gpuknn
