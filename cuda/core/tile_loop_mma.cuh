// The tile loop for every card, on mma.sync. All eight warps copy, multiply and run the epilogue.
//
// Shared memory: the epilogues' scratch, then three stages, each of stage_steps steps of the
// queries followed by as many of the rows.
#pragma once

#include "core/tile_integers.cuh"

namespace gpuknn::mma {

constexpr int kStages = 3;
constexpr int kThreads = kConsumerWarps * kWarp;

__host__ __device__ inline int stage_bytes(const TilePlan& plan) {
  return plan.stage_steps * (kQueryStepBytes + step_bytes(plan.row_tile));
}

__device__ inline void copy_block(char* to, const char* from, int bytes) {
  for (int at = threadIdx.x * 16; at < bytes; at += kThreads * 16) copy_async(to + at, from + at);
}

// This thread's share in bringing some steps of an item's queries into a stage.
template <class Source, class Item>
__device__ void fetch_queries(const Source& source, const Item& item, int step, int steps,
                              char* to) {
  copy_block(to, item.queries(source, step), steps * step_bytes(item.height));
}

// The same for a tile of rows.
template <int Rows>
__device__ void fetch_rows(const Product& product, const Item&, int tile, int step, int steps,
                           char* to) {
  copy_block(to, product.rows_of(tile, step, Rows), steps * step_bytes(Rows));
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

// mma(sums, a, b0, b1) multiplies 16 queries by 8 rows.
template <int Rows, class Sum, class Mma>
__device__ __forceinline__ void multiply_fragments(Sum* sums, const char* queries, int height,
                                                   const char* rows, Mma mma) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  uint32_t a[4], b[4];
  load_matrices(a, queries + (lane / 16 * height + warp * 16 + lane % 16) * 16);
  rows += (lane / 8 % 2 * Rows + lane / 16 * 8 + lane % 8) * 16;
#pragma unroll
  for (int row = 0; row < Rows; row += 16) {
    load_matrices(b, rows + row * 16);
    mma(sums + row / 2, a, b[0], b[1]);
    mma(sums + row / 2 + 4, a, b[2], b[3]);
  }
}

template <int Rows, class Source>
__device__ __forceinline__ void multiply_step(const Source&, float* sums, const char* queries,
                                              int height, const char* rows) {
  multiply_fragments<Rows>(sums, queries, height, rows,
                           [](auto&&... operands) { mma_16x8x16(operands...); });
}

template <int Rows, class Source>
__device__ __forceinline__ void multiply_step(const Source& source, int* sums, const char* queries,
                                              int height, const char* rows) {
  with_instruction(source, [&](auto type) {
    multiply_fragments<Rows>(sums, queries, height, rows, [](auto&&... operands) {
      mma_integers<decltype(type)::value>(operands...);
    });
  });
}

template <class Epilogue, class Source>
__global__ __launch_bounds__(kThreads, 1) void tile_loop(Source source, TilePlan plan,
                                                         typename Epilogue::Arguments arguments) {
  const int warp = threadIdx.x / kWarp;
  Epilogue epilogue(arguments,
                    reinterpret_cast<typename Epilogue::Scratch*>(dynamic_shared())[warp]);
  Operands<Source> operands(source);
  char* const ring = dynamic_shared() + kScratchBytes<Epilogue>;
  constexpr int kRowStepBytes = step_bytes(Epilogue::kRows);
  const int rows_offset = plan.stage_steps * kQueryStepBytes;

  for_each_item(source, plan, [&](const auto& item) {
    int next_tile = item.first_tile, next_step = 0;
    const auto prefetch = [&](int stage) {
      if (next_tile < item.last_tile) {
        const int steps = min(plan.stage_steps, source.steps - next_step);
        char* const to = ring + stage * stage_bytes(plan);
        fetch_queries(source, item, next_step, steps, to);
        fetch_rows<Epilogue::kRows>(source, item, next_tile, next_step, steps, to + rows_offset);
        next_step += steps;
        if (next_step == source.steps) next_step = 0, ++next_tile;
      }
      commit_copies();
    };

    __syncthreads();  // the previous item has left the ring
    for (int stage = 0; stage < kStages - 1; ++stage) prefetch(stage);
    const bool busy = item.has_queries(warp);
    if (busy) operands.begin(item.query_of(warp)), epilogue.begin(item.query_of(warp));
    int stage = 0;
    for (int tile = item.first_tile; tile < item.last_tile; ++tile) {
      typename TileFor<Epilogue>::Type scores{};
      operands.score(scores, item, tile, busy, [&](auto& sums) {
        for (int step = 0; step < source.steps; step += plan.stage_steps) {
          wait_copies<kStages - 2>();
          __syncthreads();  // this stage has arrived, and the one before it is free
          prefetch((stage + kStages - 1) % kStages);
          const char* const from = ring + stage * stage_bytes(plan);
#pragma unroll 1
          for (int i = 0; busy && i < min(plan.stage_steps, source.steps - step); ++i) {
            multiply_step<Epilogue::kRows>(source, sums, from + i * step_bytes(item.height),
                                           item.height, from + rows_offset + i * kRowStepBytes);
          }
          stage = (stage + 1) % kStages;
        }
      });
      if (busy) epilogue.process_tile(scores, tile);
    }
    if (busy) epilogue.end();
  });
}

template <class Epilogue, class Source>
void run(Source source, TilePlan plan, typename Epilogue::Arguments arguments, Stream stream) {
  const size_t shared = kScratchBytes<Epilogue> + kStages * stage_bytes(plan);
  launch<tile_loop<Epilogue, Source>>({plan.blocks, kThreads, shared}, stream, source, plan,
                                      arguments);
}

}  // namespace gpuknn::mma
