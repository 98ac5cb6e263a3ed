// Feeds Hopper's tile loop from the lists of an index.
//
// One thread copies codes into a ring of the feeder's own, well ahead of their use. A warpgroup
// decodes them into the loop's stages, two rows a thread. Another thread copies the queries there.
//
// Its shared memory: barriers, the codebooks if they are resident, then the ring. Otherwise each
// buffer of the ring begins with its chunks' codebooks.
#pragma once

#include "common/list_source.cuh"
#include "common/tile_loop_sm90.cuh"

namespace gpuknn::sm90 {

template <>
struct Feeder<ListSource> {
  static constexpr int kDecoderWarps = 4;
  static constexpr int kWarpgroups = 2, kConsumerRegisters = 192;
  static constexpr int kWriters = kDecoderWarps + 1;

  static int shared_bytes(const ListSource& source, const TilePlan& plan) {
    return kBarrierBytes + resident_bytes(source) + source.code_stages * buffer_bytes(source, plan);
  }

  __device__ static void init(const ListSource& source, char* own) {
    barrier_init(shared_address(own), 1);
    Ring{shared_address(own) + 16, 0, source.code_stages}.init(1, kDecoderWarps);
  }

  __device__ __forceinline__ static void run(const ListSource& source, const TilePlan& plan,
                                             Ring stages, Ring, char* own, int warp) {
    const uint32_t base = shared_address(own);
    const Ring codes{base + 16, base + kBarrierBytes + resident_bytes(source), source.code_stages,
                     buffer_bytes(source, plan)};
    if (warp < kDecoderWarps) {
      shrink_registers<80>();
      if (source.books_resident) barrier_wait(base, 0);
      with_chunk_parts(source.coding,
                       [&](auto parts) { decode<parts>(source, plan, codes, stages, own); });
    } else {
      shrink_registers<48>();
      if (threadIdx.x % kWarpgroup == 0) load_codes(source, plan, codes, base);
      if (threadIdx.x % kWarpgroup == kWarp) load_queries(source, plan, stages);
    }
  }

 private:
  __host__ __device__ static int resident_bytes(const ListSource& source) {
    return source.books_resident ? source.coding.chunks * source.coding.book_bytes : 0;
  }

  // Of one buffer.
  __host__ __device__ static int book_bytes(const ListSource& source, const TilePlan& plan) {
    return source.books_resident ? 0 : 2 * plan.stage_steps * source.coding.book_bytes;
  }

  __host__ __device__ static int buffer_bytes(const ListSource& source, const TilePlan& plan) {
    return book_bytes(source, plan) + source.coding.most_words(2 * plan.stage_steps) * 4 * kRowTile;
  }

  // Calls body(item, tile, step, steps) for every stage.
  template <class Body>
  __device__ __forceinline__ static void for_each_stage(const ListSource& source,
                                                        const TilePlan& plan, Body body) {
    for_each_item(source, plan, [&](const ListItem& item) {
      for (int tile = item.first_tile; tile < item.last_tile; ++tile) {
#pragma unroll 1
        for (int step = 0; step < source.steps; step += plan.stage_steps) {
          body(item, tile, step, min(plan.stage_steps, source.steps - step));
        }
      }
    });
  }

  __device__ static void load_queries(const ListSource& source, const TilePlan& plan, Ring stages) {
    for_each_stage(source, plan, [&](const ListItem& item, int, int step, int steps) {
      stages.claim(steps * step_bytes(item.height));
      bulk_copy(stages.buffer() + plan.stage_steps * step_bytes(kRowTile),
                item.queries(source, step), steps * step_bytes(item.height), stages.full());
      stages.advance();
    });
  }

  __device__ static void load_codes(const ListSource& source, const TilePlan& plan, Ring codes,
                                    uint32_t base) {
    const Coding& coding = source.coding;
    if (source.books_resident) {
      barrier_expect(base, resident_bytes(source));
      bulk_copy(base + kBarrierBytes, source.books, resident_bytes(source), base);
    }
    for_each_stage(source, plan, [&](const ListItem& item, int tile, int step, int steps) {
      const int chunk = 2 * step, end = 2 * (step + steps), height = item.rows_in(tile);
      const int first = coding.first_word(chunk), words = (coding.end_word(end) - first) * height;
      const int books =
          source.books_resident ? 0 : (min(end, coding.chunks) - chunk) * coding.book_bytes;
      codes.claim(4 * words + books);
      bulk_copy(codes.buffer() + book_bytes(source, plan),
                source.words_of(item, tile) + first * height, 4 * words, codes.full());
      if (books > 0) {
        bulk_copy(codes.buffer(), source.books + int64_t{chunk} * coding.book_bytes, books,
                  codes.full());
      }
      codes.advance();
    });
  }

  template <int Parts>
  __device__ __forceinline__ static void decode(const ListSource& source, const TilePlan& plan,
                                                Ring codes, Ring stages, char* own) {
    const Coding& coding = source.coding;
    const auto pointer = [&](uint32_t address) {
      return own + static_cast<int>(address - shared_address(own));
    };
    for_each_stage(source, plan, [&](const ListItem& item, int tile, int step, int steps) {
      const int chunk = 2 * step, height = item.rows_in(tile), first = coding.first_word(chunk);
      const char* const buffer = pointer(codes.buffer());
      const char* const books =
          source.books_resident ? own + kBarrierBytes + chunk * coding.book_bytes : buffer;
      const auto* const words =
          reinterpret_cast<const uint32_t*>(buffer + book_bytes(source, plan));
      auto* const out = reinterpret_cast<uint4*>(pointer(stages.buffer()));
      barrier_wait(codes.full(), codes.parity);
      barrier_wait(stages.empty(), stages.parity ^ 1);
#pragma unroll 1
      for (int row = threadIdx.x % (kDecoderWarps * kWarp); row < kRowTile;
           row += kDecoderWarps * kWarp) {
        decode_row<Parts>(coding, {words + row, height, first}, row < height, chunk,
                          2 * (step + steps), books, out + row);
      }
      publish_stores();
      __syncwarp();
      if (threadIdx.x % kWarp == 0) barrier_arrive(stages.full()), barrier_arrive(codes.empty());
      stages.advance(), codes.advance();
    });
  }
};

}  // namespace gpuknn::sm90
