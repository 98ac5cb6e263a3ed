// Epilogues of the tile loop that look for low scores. tile.cuh describes the contract.
#pragma once

#include "core/ptx.cuh"
#include "core/sort.cuh"
#include "core/tile_integers.cuh"

namespace gpuknn {

// Scores are tested in groups, so that the usual one costs a single min instruction.
constexpr int kGroup = 8;
constexpr int kGroups = Scores::kEach / kGroup;

// Bit i of `allowed` is for the lane's score i. With a constant, the tests cost nothing.
__device__ __forceinline__ float group_minimum(Scores& scores, int half, int group,
                                               uint64_t allowed = ~0ull) {
  const auto at = [&](int i) {
    return allowed >> (group * kGroup + i) & 1 ? scores.at(half, group * kGroup + i)
                                               : kInfinity<float>;
  };
  return fminf(fminf(fminf(at(0), at(1)), fminf(at(2), at(3))),
               fminf(fminf(at(4), at(5)), fminf(at(6), at(7))));
}

__device__ __forceinline__ float group_minimum(UnscoredSums& sums, int half, int group, uint64_t) {
  return sums.bounds[half][group];
}

// Calls body(at), where at(j) is score j of group i, and the second query's groups follow the
// first's. Registers cannot be indexed at run time, so it is found among `Count` by branching.
template <int First, int Count, class Body>
__device__ __forceinline__ void with_group(Scores& scores, int i, Body body) {
  if constexpr (Count == 1) {
    body([&](int j) { return scores.at(First / kGroups, First % kGroups * kGroup + j); });
  } else if (i < First + Count / 2) {
    with_group<First, Count / 2>(scores, i, body);
  } else {
    with_group<First + Count / 2, Count / 2>(scores, i, body);
  }
}

// For products whose queries stand for others: which one, or -1, and what to add to its scores.
struct alignas(8) Owner {
  int number;
  float offset;
};

// Stores each query's lowest score in every 8 or 64 rows, of any `tiles` consecutive tiles.
class StoreMinima {
 public:
  static constexpr int kRows = kRowTile;
  struct Arguments {
    float* minima;
    int queries, tiles, per_query;
    bool fine;                      // every 8
    TileMask mask;                  // of the rows that count towards a minimum
    const Owner* owners = nullptr;  // if any, they get the minima
    float4* scores = nullptr;       // if any, all scores as well, with no offset: see kept_scores
  };
  struct Scratch {};

  // Where the first four scores behind fine minimum i are. The other four are 4 places further on.
  __device__ static int64_t kept_scores(int64_t i) {
    return i / (4 * kGroups) * (kRowTile / 4) + i % kGroups * 8 + i / kGroups % 4;
  }

  // The row in its tile of score j behind fine minimum i.
  __device__ static int row_of(int i, int j) {
    return i / kGroups % 4 * 2 + Scores::row_offset(i % kGroups * kGroup + j);
  }

  __device__ StoreMinima(const Arguments& arguments, Scratch&) : out_(arguments) {}
  __device__ void end() {}

  __device__ void begin(int query) {
#pragma unroll
    for (int half = 0; half < 2; ++half, query += 8) {
      owner_[half] = out_.owners ? out_.owners[query] : Owner{query < out_.queries ? query : -1, 0};
    }
  }

  __device__ __forceinline__ void process_tile(Scores& scores, int row_tile) {
    out_.mask ? store(scores, row_tile, out_.mask.of_lane(row_tile))
              : store(scores, row_tile, ~0ull);
  }

 private:
  __device__ __forceinline__ void store(Scores& scores, int row_tile, uint64_t allowed) {
    const int place = row_tile % out_.tiles * 4 + threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float low[kGroups], lowest = kInfinity<float>;
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        low[i] = group_minimum(scores, half, i, allowed) + owner_[half].offset;
        lowest = fminf(lowest, low[i]);
      }
      if (owner_[half].number < 0) continue;
      const int64_t start = int64_t{owner_[half].number} * out_.per_query;
      if (!out_.fine) {
        out_.minima[start + place] = lowest;
        continue;
      }
      float4* const minima = reinterpret_cast<float4*>(out_.minima + start) + 2 * place;
      minima[0] = make_float4(low[0], low[1], low[2], low[3]);
      minima[1] = make_float4(low[4], low[5], low[6], low[7]);
      if (!out_.scores) continue;
      float4* const kept = out_.scores + kept_scores(start + place * kGroups);
      const auto at = [&](int i) { return scores.at(half, i); };
#pragma unroll
      for (int i = 0; i < Scores::kEach; i += 4)
        kept[i] = make_float4(at(i), at(i + 1), at(i + 2), at(i + 3));
    }
  }

  const Arguments& out_;
  Owner owner_[2];
};

// A list for each query of the (score, packed position) pairs at or below its threshold.
struct CandidateLists {
  float* thresholds;
  int* sizes;  // above the capacity if pairs were lost
  Entry<float>* entries;
  int queries, capacity;
  TileMask mask;                    // of the rows that may be listed
  const Owner* owners = nullptr;    // if any, their numbers are those of the lists
  const RowTerms* terms = nullptr;  // these two turn UnscoredSums into scores
  const float* factors = nullptr;
};

// Appends the scores that pass their query's threshold to its list.
//
// An append waits for an atomic in global memory, which takes about as long as a whole tile. So a
// group with a passing score first goes, unexamined, into the warp's queue, and the queue is
// emptied when full, with a lane for each group.
//
// A mask is read then, too, or earlier where so many groups pass that it may rule most of them out.
// So is the work of scoring UnscoredSums.
template <class Tile>
class AppendPassingOf {
 public:
  static constexpr bool kIsScored = !std::is_same_v<Tile, UnscoredSums>;
  static constexpr int kRows = kRowTile;
  using Arguments = CandidateLists;
  struct Scratch {
    float4 scores[2][kWarp];
    int query[kWarp], position[kWarp];
    float threshold[kWarp];
  };

  __device__ AppendPassingOf(const CandidateLists& lists, Scratch& queue)
      : lists_(lists), queue_(queue) {}

  __device__ void begin(int query) {
    query_ = query;
#pragma unroll
    for (int i = 0; i < kQueries; ++i) {
      // Nothing passes NaN. A list that has overflowed is of no use, so it takes no more.
      const int mine = min(query + 8 * i, lists_.queries - 1);
      const float threshold = lists_.thresholds[mine];
      const bool open = (lists_.owners || __ldcg(lists_.sizes + mine) <= lists_.capacity) &&
                        mine == query + 8 * i;
      threshold_[i] = open ? threshold : std::numeric_limits<float>::quiet_NaN();
    }
  }

  __device__ __forceinline__ void process_tile(Tile& scores, int row_tile) {
    uint32_t mine = passing_groups(scores, ~0ull), any = warp_or(mine);
    if (any == 0) return;
    if (kIsScored && lists_.mask && __popc(any) > kFewGroups) {
      mine = passing_groups(scores, Tile::allowed(lists_.mask.of_lane(row_tile)));
      any = warp_or(mine);
    }
    for (; any != 0; any &= any - 1) {
      const int i = __ffs(any) - 1;
      const bool passes = mine >> i & 1;
      const uint32_t passing = __ballot_sync(kAllLanes, passes);
      if (queued_ + __popc(passing) > kWarp) flush();
      const int slot = queued_ + __popc(passing & ((1u << threadIdx.x % kWarp) - 1));
      queued_ += __popc(passing);
      if (!passes) continue;
      with_group<0, 2 * kGroups>(scores, i, [&](auto at) {
        queue_.scores[0][slot] = make_float4(at(0), at(1), at(2), at(3));
        queue_.scores[1][slot] = make_float4(at(4), at(5), at(6), at(7));
      });
      queue_.query[slot] = query_ + query_of(i) * 8;
      const bool later = Tile::kSides > 1 && query_of(i) >= 2;
      const float first = later ? threshold_[kQueries - 2] : threshold_[0];
      const float second = later ? threshold_[kQueries - 1] : threshold_[1];
      queue_.threshold[slot] = i < kGroups ? first : second;
      queue_.position[slot] =
          row_tile * kRowTile + Tile::first_row() + Scores::row_offset(i % kGroupsEach * kGroup);
    }
  }

  __device__ void end() {
    if (queued_ > 0) flush();
  }

 private:
  static constexpr int kFewGroups = 4;
  static constexpr int kQueries = 2 * Tile::kSides, kGroupsEach = kGroups / Tile::kSides;

  // Which of the lane's queries a group belongs to.
  __device__ static constexpr int query_of(int group) {
    return group / kGroups + group % kGroups / kGroupsEach * 2;
  }

  __device__ __forceinline__ uint32_t passing_groups(Tile& scores, uint64_t allowed) const {
    uint32_t groups = 0;
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      if (group_minimum(scores, i / kGroups, i % kGroups, allowed) <= threshold_[query_of(i)]) {
        groups |= 1u << i;
      }
    }
    return groups;
  }

  __device__ __forceinline__ void flush() {
    __syncwarp();
    const int lane = threadIdx.x % kWarp;
    if (lane < queued_) {
      const float4 a = queue_.scores[0][lane], b = queue_.scores[1][lane];
      float scores[kGroup] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
      const float threshold = queue_.threshold[lane];
      const int query = queue_.query[lane], position = queue_.position[lane];
      if constexpr (!kIsScored) {
        const RowTerms::Held biases =
            lists_.terms[position / kRowTile].lower_biases[RowTerms::group_of(position % kRowTile)];
        const float factor = lists_.factors[query];
#pragma unroll
        for (int i = 0; i < kGroup; ++i)
          scores[i] = fmaf(__float_as_int(scores[i]), factor, biases.at[i]);
      }
      uint32_t passes = 0;
#pragma unroll
      for (int i = 0; i < kGroup; ++i) passes |= uint32_t{scores[i] <= threshold} << i;
      passes &= lists_.mask.from(position);
      const int passing = __popc(passes);
      const Owner owner = lists_.owners ? lists_.owners[query] : Owner{query, 0};
      int at = atomicAdd(lists_.sizes + owner.number, passing);
      Entry<float>* const list = lists_.entries + int64_t{owner.number} * lists_.capacity;
      if (at + passing <= lists_.capacity) {
#pragma unroll
        for (int i = 0; i < kGroup; ++i) {
          if (passes >> i & 1) {
            list[at++] = {scores[i] + owner.offset, position + Scores::row_offset(i)};
          }
        }
      }
    }
    queued_ = 0;
    __syncwarp();
  }

  const CandidateLists& lists_;
  Scratch& queue_;
  int query_, queued_ = 0;
  float threshold_[kQueries];
};

using AppendPassing = AppendPassingOf<Scores>;

template <class Tile>
struct TileFor<AppendPassingOf<Tile>> {
  using Type = Tile;
};

template <>
struct PortableForm<AppendPassing, Product> {
  using Type = AppendPassingOf<SplitScores>;
};

}  // namespace gpuknn
