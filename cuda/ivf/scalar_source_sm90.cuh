// Feeds Hopper's tile loop from lists of scalar codes. The warps have the roles that
// list_source_sm90.cuh gives them. Its shared memory is the barriers, then the ring of codes.
// A tile's last buffer ends with the rows' factors and norms.
#pragma once

#include "ivf/list_source_sm90.cuh"
#include "ivf/scalar_source.cuh"

namespace gpuknn::sm90 {

template <>
struct Producer<ScalarListSource> : Producer<ListSource> {
  static constexpr int kConsumerRegisters = 184;
  static constexpr int kWriters = kRowTile + 1;

  static int shared_bytes(const ScalarListSource& source) {
    return kBarrierBytes + source.code_stages * buffer_bytes(source);
  }

  __device__ static void init(const ScalarListSource& source, char* own) {
    Ring{shared_address(own), 0, source.code_stages}.init(1, kDecoderWarps);
  }

  __device__ __forceinline__ static void run(const ScalarListSource& source, const TilePlan&,
                                             Ring stages, Ring, char* own, int warp) {
    const uint32_t base = shared_address(own);
    const Ring codes{base, base + kBarrierBytes, source.code_stages, buffer_bytes(source)};
    if (warp < kDecoderWarps) {
      shrink_registers<40>();
      with_bits(source.coding.bits, [&](auto bits) { decode<bits>(source, codes, stages, own); });
    } else {
      shrink_registers<32>();
      if (threadIdx.x % kWarpgroup == 0) load_codes(source, codes);
      if (threadIdx.x % kWarpgroup == kWarp) load_queries(source, stages, source.stage_steps);
    }
  }

 private:
  __host__ __device__ static int buffer_bytes(const ScalarListSource& source) {
    return (source.stage_steps * source.coding.bits + 2) * 4 * kRowTile;
  }

  __device__ static void load_codes(const ScalarListSource& source, Ring codes) {
    for_each_tile(source, [&](const ListItem& item, int tile) {
      const uint32_t* from = source.words_of(item, tile);
      const int height = item.rows_in(tile);
#pragma unroll 1
      for (int step = 0; step < source.steps; step += source.stage_steps) {
        const int end = step + source.stage_steps, bits = source.coding.bits;
        const int words =
            ((end < source.steps ? end * bits : source.coding.words) - step * bits) * height;
        codes.claim(4 * words);
        bulk_copy(codes.buffer(), from, 4 * words, codes.full());
        codes.advance(), from += words;
      }
    });
  }

  template <int Bits>
  __device__ __forceinline__ static void decode(const ScalarListSource& source, Ring codes,
                                                Ring stages, char* own) {
    const int row = threadIdx.x % kRowTile;
    for_each_tile(source, [&](const ListItem& item, int tile) {
      const int height = item.rows_in(tile);
      const bool is_allowed = source.allows(tile, row);
#pragma unroll 1
      for (int step = 0; step < source.steps; step += source.stage_steps) {
        barrier_wait(codes.full(), codes.parity);
        barrier_wait(stages.empty(), stages.parity ^ 1);
        const auto* const words =
            reinterpret_cast<const uint32_t*>(pointer(own, codes.buffer())) + row;
        const int steps = min(source.stage_steps, source.steps - step);
        if (step + steps == source.steps)
          terms_of(item, tile)[row] =
              read_terms(words + steps * Bits * height, height, row < height && is_allowed);
        if (row < height) {
          decode_steps<Bits>(words, height, steps,
                             reinterpret_cast<uint4*>(pointer(own, stages.buffer())) + row);
        }
        publish_stores();
        // One lane could speak for its warp every time, but racecheck follows no such chain.
        if (step + steps == source.steps) barrier_arrive(stages.full());
        __syncwarp();
        if (threadIdx.x % kWarp == 0) {
          if (step + steps < source.steps) barrier_arrive(stages.full(), kWarp);
          barrier_arrive(codes.empty());
        }
        stages.advance(), codes.advance();
      }
    });
  }
};

}  // namespace gpuknn::sm90
