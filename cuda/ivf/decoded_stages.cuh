// Feeds the portable loop from the lists of an index, whose rows it decodes with fetch_rows.
//
// Shared memory has three stages, each of plan.stage_steps steps of the rows and then as many of
// the queries. A scheduler has one warp from each half of the block. One half decodes before its
// products and the other after them, so that each covers the other's wait for its loads.
#pragma once

#include "core/tile_loop_mma.cuh"
#include "ivf/scalar_source.cuh"

namespace gpuknn::mma {

template <class Source>
class DecodedStages {
  using Share = Fragments<kRowTile, 1>;
  static constexpr int kStages = 3, kRowBytes = step_bytes(kRowTile);

 public:
  __host__ __device__ static int shared_bytes(const Source&, const TilePlan& plan) {
    return kStages * plan.stage_steps * (kRowBytes + kQueryStepBytes);
  }

  __device__ DecodedStages(const Source& source, const TilePlan& plan, const ListItem& item,
                           char* memory)
      : source_(source), plan_(plan), item_(item), ring_(memory), tile_(item.first_tile) {
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) fetch();
  }

  template <class Sums>
  __device__ __forceinline__ void multiply(Sums& sums) {
    const bool is_busy = item_.has_queries(Share::first_sixteen());
    for (int step = 0; step < source_.steps; step += plan_.stage_steps, at_ = after(at_)) {
      wait_copies<kStages - 2>();
      __syncthreads();  // this stage has arrived, and the one before it is free
      const int steps = is_busy ? min(plan_.stage_steps, source_.steps - step) : 0;
      int now = threadIdx.x < kThreads / 2 ? 0 : steps;
#pragma unroll 1
      for (bool has_fetched = false;; has_fetched = true, now = steps - now) {
        multiply_steps(sums, now);
        if (has_fetched) break;
        fetch();
      }
    }
  }

 private:
  __device__ int after(int stage) const {
    const int ring = shared_bytes(source_, plan_), next = stage + ring / kStages;
    return next == ring ? 0 : next;
  }

  template <class Sums>
  __device__ __forceinline__ void multiply_steps(Sums& sums, int steps) const {
    const char* rows = ring_ + at_ + Share::row_place();
    const char* queries =
        ring_ + at_ + plan_.stage_steps * kRowBytes + Share::query_place(item_.height);
    with_mma(source_, sums, [&](auto mma) {
#pragma unroll 1
      for (; steps > 0; --steps, rows += kRowBytes, queries += step_bytes(item_.height)) {
        Share share;
        share.load_queries(queries), share.load_rows(rows);
        share.multiply(sums, mma);
      }
    });
  }

  __device__ __forceinline__ void fetch() {
    if (tile_ < item_.last_tile) {
      const int steps = min(plan_.stage_steps, source_.steps - step_);
      char* const queries = ring_ + to_ + plan_.stage_steps * kRowBytes;
      const char* const from = item_.queries(source_, step_);
#pragma unroll 1
      for (int at = threadIdx.x * 16; at < steps * step_bytes(item_.height); at += kThreads * 16)
        copy_async(queries + at, from + at);
      fetch_rows(source_, item_, tile_, step_, steps, ring_ + to_);
      step_ += steps, to_ = after(to_);
      if (step_ == source_.steps) step_ = 0, ++tile_;
    }
    commit_copies();
  }

  const Source& source_;
  const TilePlan& plan_;
  const ListItem& item_;
  char* const ring_;
  int tile_, step_ = 0, to_ = 0;  // what is fetched next, and its stage
  int at_ = 0;                    // the stage to be multiplied
};

template <class Source>
struct FeedFor<Source, kRowTile, 1, std::enable_if_t<std::is_base_of_v<ListSource, Source>>> {
  using Type = DecodedStages<Source>;
};

}  // namespace gpuknn::mma
