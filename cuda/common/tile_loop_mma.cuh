// The tile loop for every card, on mma.sync. All eight warps copy, multiply and consume.
//
// Shared memory: the consumers' scratch, then three stages, each of stage_steps steps of the
// queries followed by as many of the rows.
#pragma once

#include "common/ptx.cuh"
#include "common/tile.cuh"

namespace gpuknn::mma {

constexpr int kStages = 3;
constexpr int kThreads = kConsumerWarps * kWarp;

__host__ __device__ inline int stage_bytes(const TilePlan& plan) {
  return plan.stage_steps * (kQueryStepBytes + step_bytes(plan.row_tile));
}

__device__ inline void copy_block(char* to, const char* from, int bytes) {
  for (int at = threadIdx.x * 16; at < bytes; at += kThreads * 16) copy_async(to + at, from + at);
}

template <int Rows>
__device__ __forceinline__ void multiply_step(Scores& scores, const char* queries,
                                              const char* rows) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  uint32_t a[4], b[4];
  load_matrices(a, queries + (lane / 16 * kQueryTile + warp * 16 + lane % 16) * 16);
  rows += (lane / 8 % 2 * Rows + lane / 16 * 8 + lane % 8) * 16;
#pragma unroll
  for (int row = 0; row < Rows; row += 16) {
    load_matrices(b, rows + row * 16);
    mma_16x8x16(scores.registers + row / 2, a, b[0], b[1]);
    mma_16x8x16(scores.registers + row / 2 + 4, a, b[2], b[3]);
  }
}

template <class Consumer>
__global__ __launch_bounds__(kThreads, 1) void tile_loop(Product product, TilePlan plan,
                                                         typename Consumer::Arguments arguments) {
  const int warp = threadIdx.x / kWarp;
  Consumer consumer(arguments,
                    reinterpret_cast<typename Consumer::Scratch*>(dynamic_shared())[warp]);
  char* const ring = dynamic_shared() + kScratchBytes<Consumer>;
  constexpr int kRowStepBytes = step_bytes(Consumer::kRows);
  const int rows_offset = plan.stage_steps * kQueryStepBytes;

  for_each_item(product, plan, [&](Item item) {
    int next_tile = item.first_tile, next_step = 0;
    const auto prefetch = [&](int stage) {
      if (next_tile < item.last_tile) {
        const int steps = min(plan.stage_steps, product.steps - next_step);
        const int64_t query_step = int64_t{item.query_tile} * product.steps + next_step;
        const int64_t row_step = int64_t{next_tile} * product.steps + next_step;
        char* const to = ring + stage * stage_bytes(plan);
        copy_block(to, product.queries + query_step * kQueryStepBytes, steps * kQueryStepBytes);
        copy_block(to + rows_offset, product.rows + row_step * kRowStepBytes,
                   steps * kRowStepBytes);
        next_step += steps;
        if (next_step == product.steps) next_step = 0, ++next_tile;
      }
      commit_copies();
    };

    __syncthreads();  // the previous item has left the ring
    for (int stage = 0; stage < kStages - 1; ++stage) prefetch(stage);
    consumer.begin(item.first_query(warp));
    int stage = 0;
    for (int tile = item.first_tile; tile < item.last_tile; ++tile) {
      Scores scores{};
      for (int step = 0; step < product.steps; step += plan.stage_steps) {
        wait_copies<kStages - 2>();
        __syncthreads();  // this stage has arrived, and the one before it is free
        prefetch((stage + kStages - 1) % kStages);
        const char* const from = ring + stage * stage_bytes(plan);
#pragma unroll 1
        for (int i = 0; i < min(plan.stage_steps, product.steps - step); ++i) {
          multiply_step<Consumer::kRows>(scores, from + i * kQueryStepBytes,
                                         from + rows_offset + i * kRowStepBytes);
        }
        stage = (stage + 1) % kStages;
      }
      consumer.consume(scores, tile);
    }
    consumer.end();
  });
}

template <class Consumer>
void run(Product product, TilePlan plan, typename Consumer::Arguments arguments, Stream stream) {
  const size_t shared = kScratchBytes<Consumer> + kStages * stage_bytes(plan);
  launch<tile_loop<Consumer>>({plan.blocks, kThreads, shared}, stream, product, plan, arguments);
}

}  // namespace gpuknn::mma
