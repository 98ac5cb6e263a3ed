// Feeds the portable loop with operands that need only be copied.
//
// A scheduler has just two warps, which cannot hide much of each other's arithmetic on addresses.
// So a step has no branch, every address follows from the last, and its copies and its barrier lie
// among its products. Shared memory has a ring of plan.stages steps of the rows. Each is followed
// by that step of the queries, unless the plan has a slot for them all, after the ring.
#pragma once

#include "core/fragments.cuh"

namespace gpuknn::mma {

// A thread's 16 bytes of each step of the queries.
struct QueryShare {
  const char* from;
  int stride, place;
};

__device__ inline QueryShare query_share(const Product& product, const Item& item) {
  const int place = threadIdx.x * 16;
  return {item.queries(product, 0) + place, kQueryStepBytes, place};
}

// Copies a thread's share of one step of the rows after another. In a long tile, that is a row.
template <class Source, int Rows>
class RowCopier {
 public:
  __device__ RowCopier(const Product& product, int tile)
      : from_(product.rows_of(tile, 0, Rows) + threadIdx.x * 16) {}

  __device__ void look_ahead() {}  // is called once or more before the end of each tile

  __device__ __forceinline__ void copy(bool is_wanted, bool, char* to) {
    copy_async_if(is_wanted & (Rows == kThreads || threadIdx.x < 2 * Rows), to, from_);
    if (Rows == kThreads) copy_async_if(is_wanted, to + 16 * Rows, from_ + 16 * Rows);
    from_ += step_bytes(Rows);
  }

 private:
  const char* from_;
};

// A row in place may end half way through a step. The queries are zeros there.
template <>
class RowCopier<IntegerProduct, kThreads> {
 public:
  __device__ RowCopier(const IntegerProduct& product, int tile)
      : product_(product),
        from_(start_of(tile)),
        tile_(tile),
        half_step_(product.is_in_place() ? 16 : 16 * kRowTile),
        ends_early_(product.is_in_place() && row_bytes(product.gathered) % step_bytes(1) != 0) {}

  __device__ void look_ahead() { next_ = start_of(tile_ + 1); }

  __device__ __forceinline__ void copy(bool is_wanted, bool is_last, char* to) {
    copy_async_if(is_wanted, to, from_);
    copy_async_if(is_wanted & !(is_last & ends_early_), to + 16 * kRowTile, from_ + half_step_);
    from_ = is_last ? next_ : from_ + 2 * half_step_, tile_ += is_last;
  }

 private:
  __device__ const char* start_of(int tile) const {
    if (!product_.is_in_place()) return product_.rows_of(tile, 0, kRowTile) + threadIdx.x * 16;
    return Row<float>(product_.gathered, product_.number_at(tile, threadIdx.x)).bytes();
  }

  const IntegerProduct& product_;
  const char *from_, *next_;
  int tile_, half_step_;
  bool ends_early_;
};

template <class Source, int Rows, int Sides>
class CopiedSteps {
  using Share = Fragments<Rows, Sides>;
  static constexpr int kRowBytes = step_bytes(Rows);
  static constexpr int kFewStages = 3, kManyStages = 6;  // a plan with a slot has many

 public:
  static int shared_bytes(const Source& source, const TilePlan& plan) {
    return plan.stages * kRowBytes +
           (plan.query_slots ? source.steps : plan.stages) * kQueryStepBytes;
  }

  __device__ CopiedSteps(const Source& source, const TilePlan& plan, const Item& item, char* memory)
      : source_(source),
        plan_(plan),
        copier_(source, item.first_tile),
        share_(query_share(source, item)),
        left_((item.last_tile - item.first_tile) * source.steps) {
    char* const queries = memory + (plan.query_slots ? kManyStages : 1) * kRowBytes;
    rows_ = memory + Share::row_place(), queries_ = queries + Share::query_place(kQueryTile);
    rows_to_ = memory + threadIdx.x * 16, queries_to_ = queries + share_.place;
#pragma unroll 1
    for (int i = 0; plan.query_slots && i < source.steps; ++i)
      copy_async(queries_to_ + i * kQueryStepBytes, share_.from + i * share_.stride);
#pragma unroll 1
    for (int i = 0; i < plan.stages; ++i)
      copier_.look_ahead(), fetch(plan.query_slots, i * stage_bytes(plan.query_slots));
    if (source.is_streamed) prefetch_queries(item.first_query / kQueryTile + gridDim.x);
  }

  template <class Sums>
  __device__ __forceinline__ void multiply(Sums& sums) {
    copier_.look_ahead();
    with_mma(source_, sums, [&](auto mma) {
      if (plan_.query_slots) return multiply<kManyStages, true>(sums, mma);
      plan_.stages == kManyStages ? multiply<kManyStages, false>(sums, mma)
                                  : multiply<kFewStages, false>(sums, mma);
    });
    has_begun_ = true;
  }

 private:
  __device__ static constexpr int stage_bytes(bool has_slot) {
    return kRowBytes + (has_slot ? 0 : kQueryStepBytes);
  }

  template <int Stages, bool HasSlot, class Sums, class Mma>
  __device__ __forceinline__ void multiply(Sums& sums, Mma mma) {
    constexpr int kEarly = Share::kPieces / 4, kLate = Share::kPieces / 2;
    if (!has_begun_) wait_copies<Stages - 1>(), __syncthreads();
    const char* queries = queries_;
    Share next;
    next.load_queries(queries), next.template load_rows<0, kEarly>(rows_);
    int steps = source_.steps;
#pragma unroll 1
    do {
      Share now = next;
      now.template load_rows<kEarly>(rows_);
      now.template multiply<0, kLate>(sums, mma);
      stage_ = stage_ + 1 == Stages ? 0 : stage_ + 1;
      const int move = (stage_ ? 1 : 1 - Stages) * stage_bytes(HasSlot);
      rows_ += move, queries += !HasSlot ? move : steps > 1 ? kQueryStepBytes : 0;
      // After the barrier the next step has arrived, and the present one has been loaded. With two
      // sides, each half of the block copies the rows that it multiplies. So if it needs no queries
      // from the other, it can multiply while that one is in its epilogue.
      wait_copies<Stages - 2>();
      Sides > 1 && HasSlot ? sync_half_block() : __syncthreads();
      next.load_queries(queries), next.template load_rows<0, kEarly>(rows_);
      fetch(HasSlot, 0);
      rows_to_ += move, queries_to_ += HasSlot ? 0 : move;
      now.template multiply<kLate>(sums, mma);
    } while (--steps > 0);
    if (!HasSlot) queries_ = queries;
  }

  __device__ __forceinline__ void fetch(bool has_slot, int offset) {
    const bool is_wanted = left_-- > 0, is_last = step_ + 1 == source_.steps;
    copier_.copy(is_wanted, is_last, rows_to_ + offset);
    if (!has_slot)
      copy_async_if(is_wanted, queries_to_ + offset, share_.from + step_ * share_.stride);
    commit_copies();
    step_ = is_last ? 0 : step_ + 1;
  }

  // Those of the block's next item come from memory, and would keep it waiting.
  __device__ void prefetch_queries(int tile) const {
    const int64_t size = source_.steps * kQueryStepBytes;
#pragma unroll 1
    for (int at = threadIdx.x * 128; tile < source_.query_tiles && at < size; at += kThreads * 128)
      prefetch_l2(source_.queries + tile * size + at);
  }

  const Source& source_;
  const TilePlan& plan_;
  RowCopier<Source, Rows> copier_;
  const QueryShare share_;
  int left_;                     // the steps of the item that are yet to be fetched
  unsigned step_ = 0;            // the next of them, in its tile
  int stage_ = 0;                // to be multiplied, and then fetched into
  const char *rows_, *queries_;  // this thread's places there: of its loads,
  char *rows_to_, *queries_to_;  // and of its copies
  bool has_begun_ = false;
};

}  // namespace gpuknn::mma
