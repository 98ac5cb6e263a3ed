// The tile loop for every card, on mma.sync. All eight warps copy, multiply and run the epilogue.
//
// Shared memory: the epilogues' scratch; an item's queries, if the plan has a slot for them; then
// three stages, each of stage_steps steps of the rows and, with no slot, as many of the queries.
//
// A scheduler has one warp from each half of the block. The halves fetch at different moments, so
// that one multiplies while the other works out addresses, decodes, or waits for a load.
#pragma once

#include "core/tile_integers.cuh"

namespace gpuknn::mma {

constexpr int kStages = 3;
constexpr int kThreads = kConsumerWarps * kWarp;

template <class Source>
constexpr bool kIsPacked = std::is_base_of_v<Product, Source>;

__host__ __device__ inline int stage_bytes(const TilePlan& plan) {
  return plan.stage_steps * (step_bytes(plan.row_tile) + (plan.query_slots ? 0 : kQueryStepBytes));
}

// Copies steps of a tile that is `height` rows high. With 256, each thread copies its own row.
__device__ __forceinline__ void copy_steps(char* to, const char* from, int steps, int height) {
  constexpr int kAtOnce = kThreads * 16;
  const int mine = threadIdx.x * 16, size = step_bytes(height);
  if (mine >= size) return;
  to += mine, from += mine;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, to += size, from += size) {
    copy_async(to, from);
    if (height == kRowTile) copy_async(to + kAtOnce, from + kAtOnce);
  }
}

// This thread's share in bringing some steps of an item's queries into shared memory.
template <class Source, class Item>
__device__ void fetch_queries(const Source& source, const Item& item, int step, int steps,
                              char* to) {
  copy_steps(to, item.queries(source, step), steps, item.height);
}

// The same for a tile of rows.
template <int Rows>
__device__ void fetch_rows(const Product& product, const Item&, int tile, int step, int steps,
                           char* to) {
  copy_steps(to, product.rows_of(tile, step, Rows), steps, Rows);
}

// In place, a thread takes a row. The queries are zeros past its end, so nothing need be there.
template <int Rows>
__device__ void fetch_rows(const IntegerProduct& product, const Item& item, int tile, int step,
                           int steps, char* to) {
  static_assert(Rows == kThreads);
  if (!product.is_in_place())
    return fetch_rows<Rows>(Product{product}, item, tile, step, steps, to);
  const char* const row =
      Row<float>(product.gathered, product.number_at(tile, threadIdx.x)).bytes();
  const int chunks = min(2 * steps, static_cast<int>(row_bytes(product.gathered)) / 16 - 2 * step);
  for (int i = 0; i < chunks; ++i)
    copy_async(to + (i * Rows + threadIdx.x) * 16, row + (2 * step + i) * 16);
}

// Asks the L2 cache for the queries of the block's next item, if they come from memory.
template <class Source, class Item>
__device__ void prefetch_next_queries(const Source& source, const Item& item) {
  if constexpr (kIsPacked<Source>) {
    const int64_t size = source.steps * kQueryStepBytes;
    const int next = item.first_query / kQueryTile + gridDim.x;
    if (!source.is_streamed || next >= source.query_tiles) return;
#pragma unroll 1
    for (int at = threadIdx.x * 128; at < size; at += kThreads * 128)
      prefetch_l2(source.queries + next * size + at);
  }
}

// A warp's share of a step, from the places that this lane gives to ldmatrix. mma(sums, a, b0, b1)
// multiplies 16 queries by 8 rows.
template <int Rows, int Sides, class Sum, class Mma>
__device__ __forceinline__ void multiply_fragments(Sum* sums, const char* queries, const char* rows,
                                                   Mma mma) {
  uint32_t a[Sides][4], b[4];
#pragma unroll
  for (int i = 0; i < Sides; ++i) load_matrices(a[i], queries + i * 16 * 16);
#pragma unroll
  for (int row = 0; row < Rows / Sides; row += 16) {
    load_matrices(b, rows + row * 16);
#pragma unroll
    for (int i = 0; i < Sides; ++i) {
      Sum* const first = sums + (i * Rows / Sides + row) / 2;
      mma(first, a[i], b[0], b[1]);
      mma(first + 4, a[i], b[2], b[3]);
    }
  }
}

template <int Rows, int Sides, class Source>
__device__ __forceinline__ void multiply_step(const Source&, float* sums, const char* queries,
                                              const char* rows) {
  multiply_fragments<Rows, Sides>(sums, queries, rows,
                                  [](auto&&... operands) { mma_16x8x16(operands...); });
}

template <int Rows, int Sides, class Source>
__device__ __forceinline__ void multiply_step(const Source& source, int* sums, const char* queries,
                                              const char* rows) {
  with_instruction(source, [&](auto type) {
    multiply_fragments<Rows, Sides>(sums, queries, rows, [](auto&&... operands) {
      mma_integers<decltype(type)::value>(operands...);
    });
  });
}

template <class Epilogue, class Source>
__global__ __launch_bounds__(kThreads, 1) void tile_loop(Source source, TilePlan plan,
                                                         typename Epilogue::Arguments arguments) {
  using Tile = typename TileFor<Epilogue>::Type;
  constexpr int kRows = Epilogue::kRows, kSides = Tile::kSides;
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const bool is_late = warp >= kConsumerWarps / 2;
  const int sixteen = warp * kSides % kConsumerWarps;  // its first queries are the item's nth 16
  const int first_row = kSides > 1 && is_late ? kRows / 2 : 0;
  const int row_place = (lane / 8 % 2 * kRows + first_row + lane / 16 * 8 + lane % 8) * 16;

  Epilogue epilogue(arguments,
                    reinterpret_cast<typename Epilogue::Scratch*>(dynamic_shared())[warp]);
  Operands<Source> operands(source);
  char* const slot = dynamic_shared() + kScratchBytes<Epilogue>;
  char* const ring = slot + plan.query_slots * source.steps * kQueryStepBytes;
  const int stage_size = stage_bytes(plan);
  const auto after = [&](int stage) {
    return stage == (kStages - 1) * stage_size ? 0 : stage + stage_size;
  };

  for_each_item(source, plan, [&](const auto& item) {
    const auto queries_at = [&](int stage, int step) {
      return plan.query_slots ? slot + step * step_bytes(item.height)
                              : ring + stage + plan.stage_steps * step_bytes(kRows);
    };
    const auto brings_queries = [&](int tile) {
      return !plan.query_slots || tile == item.first_tile;
    };
    int next_tile = item.first_tile, next_step = 0, next_stage = 0;
    const auto fetch = [&] {
      if (next_tile < item.last_tile) {
        const int steps = min(plan.stage_steps, source.steps - next_step);
        if (brings_queries(next_tile))
          fetch_queries(source, item, next_step, steps, queries_at(next_stage, next_step));
        fetch_rows<kRows>(source, item, next_tile, next_step, steps, ring + next_stage);
        next_step += steps, next_stage = after(next_stage);
        if (next_step == source.steps) next_step = 0, ++next_tile;
      }
      commit_copies();
    };

    __syncthreads();  // the previous item has left shared memory
#pragma unroll 1
    for (int i = 0; i < kStages - 1; ++i) fetch();
    prefetch_next_queries(source, item);
    const bool busy = item.has_queries(sixteen);
    if (busy) operands.begin(item.query_of(sixteen)), epilogue.begin(item.query_of(sixteen));
    const int query_place = (lane / 16 * item.height + sixteen * 16 + lane % 16) * 16;
    int stage = 0;
    for (int tile = item.first_tile; tile < item.last_tile; ++tile) {
      Tile scores{};
      operands.score(scores, item, tile, busy, [&](auto& sums) {
        for (int step = 0; step < source.steps; step += plan.stage_steps, stage = after(stage)) {
          const char* queries = queries_at(stage, step) + query_place;
          const char* rows = ring + stage + row_place;
          const int steps = busy ? min(plan.stage_steps, source.steps - step) : 0;
          // A copy needs time to arrive, while what is decoded is there at once.
          const int turn = !is_late ? 0 : kIsPacked<Source> ? min(steps, 1) : steps;
          // After this the stage has arrived, and the one before it is free. With two sides, each
          // half of the block fetches the rows that it multiplies.
          wait_copies<kStages - 2>();
          kSides > 1 && !brings_queries(tile) ? sync_half_block() : __syncthreads();
#pragma unroll 1
          for (int i = 0;; ++i, queries += step_bytes(item.height), rows += step_bytes(kRows)) {
            if (i == turn) fetch();
            if (i == steps) break;
            multiply_step<kRows, kSides>(source, sums, queries, rows);
          }
        }
      });
      if (busy) epilogue.process_tile(scores, tile);
    }
    if (busy) epilogue.end();
  });
}

template <class Epilogue, class Source>
void run(Source source, TilePlan plan, typename Epilogue::Arguments arguments, Stream stream) {
  const size_t shared = kScratchBytes<Epilogue> +
                        plan.query_slots * source.steps * kQueryStepBytes +
                        kStages * stage_bytes(plan);
  launch<tile_loop<Epilogue, Source>>({plan.blocks, kThreads, shared}, stream, source, plan,
                                      arguments);
}

}  // namespace gpuknn::mma
