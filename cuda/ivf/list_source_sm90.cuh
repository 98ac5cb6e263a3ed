// Feeds Hopper's tile loop from the lists of an index.
//
// One thread copies codes into a ring of the producer's own, well ahead of their use. Two
// warpgroups decode them into the loop's stages, a row for each thread. Another thread copies the
// queries there.
//
// Its shared memory: barriers, the codebooks if they are resident, then the ring. Otherwise each
// buffer of the ring begins with its chunks' codebooks.
#pragma once

#include "core/tile_loop_sm90.cuh"
#include "ivf/list_source.cuh"

namespace gpuknn::sm90 {

template <>
struct Producer<ListSource> {
  static constexpr int kDecoderWarps = kRowTile / kWarp;
  static constexpr int kSteps = 2, kChunks = 2 * kSteps;  // of a stage; the plan must agree
  static constexpr int kWarpgroups = 3, kConsumerRegisters = 176;
  static constexpr int kWriters = kDecoderWarps + 1;

  static int shared_bytes(const ListSource& source) {
    return kBarrierBytes + resident_bytes(source) + source.code_stages * buffer_bytes(source);
  }

  __device__ static void init(const ListSource& source, char* own) {
    barrier_init(shared_address(own), 1);
    Ring{shared_address(own) + 16, 0, source.code_stages}.init(1, kRowTile);
  }

  __device__ __forceinline__ static void run(const ListSource& source, const TilePlan&, Ring stages,
                                             Ring, char* own, int warp) {
    const uint32_t base = shared_address(own);
    const Ring codes{base + 16, base + kBarrierBytes + resident_bytes(source), source.code_stages,
                     buffer_bytes(source)};
    if (warp < kDecoderWarps) {
      shrink_registers<48>();
      if (source.books_resident) barrier_wait(base, 0);
      with_decoder(source.coding,
                   [&](auto decoder) { decode<decltype(decoder)>(source, codes, stages, own); });
    } else {
      shrink_registers<32>();
      if (threadIdx.x % kWarpgroup == 0) load_codes(source, codes, base);
      if (threadIdx.x % kWarpgroup == kWarp) load_queries(source, stages, kSteps);
    }
  }

 protected:
  __host__ __device__ static int resident_bytes(const ListSource& source) {
    return source.books_resident ? source.coding.chunks * source.coding.book_bytes : 0;
  }

  // Of one buffer.
  __host__ __device__ static int book_bytes(const ListSource& source) {
    return source.books_resident ? 0 : kChunks * source.coding.book_bytes;
  }

  __host__ __device__ static int buffer_bytes(const ListSource& source) {
    return book_bytes(source) + source.coding.max_words(kChunks) * 4 * kRowTile;
  }

  // Calls body(item, tile) for every tile.
  template <class Body>
  __device__ __forceinline__ static void for_each_tile(const ListSource& source, Body body) {
    for_each_item(source, {}, [&](const ListItem& item) {
#pragma unroll 1
      for (int tile = item.first_tile; tile < item.last_tile; ++tile) body(item, tile);
    });
  }

  __device__ static void load_queries(const ListSource& source, Ring stages, int stage_steps) {
    for_each_tile(source, [&](const ListItem& item, int) {
      const char* from = item.queries(source, 0);
#pragma unroll 1
      for (int step = 0; step < source.steps; step += stage_steps) {
        const int bytes = min(stage_steps, source.steps - step) * step_bytes(item.height);
        stages.claim(bytes);
        bulk_copy(stages.buffer() + stage_steps * step_bytes(kRowTile), from, bytes, stages.full());
        stages.advance(), from += bytes;
      }
    });
  }

  __device__ static void load_codes(const ListSource& source, Ring codes, uint32_t base) {
    const Coding& coding = source.coding;
    if (source.books_resident) {
      barrier_expect(base, resident_bytes(source));
      bulk_copy(base + kBarrierBytes, source.books, resident_bytes(source), base);
    }
    for_each_tile(source, [&](const ListItem& item, int tile) {
      const uint32_t* const from = source.words_of(item, tile);
      const int height = item.rows_in(tile);
#pragma unroll 1
      for (int chunk = 0; chunk <= coding.chunks; chunk += kChunks) {
        const int first = coding.first_word(chunk);
        const int bytes = 4 * (coding.end_word(chunk + kChunks) - first) * height;
        const int books =
            source.books_resident ? 0 : min(kChunks, coding.chunks - chunk) * coding.book_bytes;
        codes.claim(bytes + books);
        bulk_copy(codes.buffer() + book_bytes(source), from + first * height, bytes, codes.full());
        if (books > 0)
          bulk_copy(codes.buffer(), source.books + chunk * coding.book_bytes, books, codes.full());
        codes.advance();
      }
    });
  }

  __device__ static char* pointer(char* own, uint32_t address) {
    return own + static_cast<int>(address - shared_address(own));
  }

  // For each decoding thread, once it has written its row.
  __device__ __forceinline__ static void hand_over(Ring& stages) {
    publish_stores();
    __syncwarp();
    if (threadIdx.x % kWarp == 0) barrier_arrive(stages.full());
    stages.advance();
  }

  // Scalar instructions set the pace here, so the regular codes get a loop with next to none.
  template <class Decoder>
  __device__ __forceinline__ static void decode(const ListSource& source, Ring codes, Ring stages,
                                                char* own) {
    const Coding& coding = source.coding;
    const int row = threadIdx.x % kRowTile;
    const int regular = Decoder::is_regular(coding) ? coding.chunks : 0;
    for_each_tile(source, [&](const ListItem& item, int tile) {
      const int height = item.rows_in(tile);
      const uint64_t mask = source.mask.word_for(tile, row);  // needed last
      int chunk = 0;
      const auto fill_stage = [&](auto body) {
        const char* const buffer = pointer(own, codes.buffer());
        const char* const books =
            source.books_resident ? own + kBarrierBytes + chunk * coding.book_bytes : buffer;
        barrier_wait(codes.full(), codes.parity);
        barrier_wait(stages.empty(), stages.parity ^ 1);
        body(reinterpret_cast<const uint32_t*>(buffer + book_bytes(source)) + row, books,
             reinterpret_cast<uint4*>(pointer(own, stages.buffer())) + row);
        hand_over(stages);
        barrier_arrive(codes.empty()), codes.advance();
      };
#pragma unroll 1
      for (; chunk + kChunks <= regular; chunk += kChunks) {
        fill_stage([&](const uint32_t* words, const char* books, uint4* out) {
          if (row < height)
            decode_chunks<Decoder, kChunks, true>(coding, RowWords{words, height, 0}, 0, books,
                                                  out);
        });
      }
#pragma unroll 1
      for (; chunk <= coding.chunks; chunk += kChunks) {
        fill_stage([&](const uint32_t* words, const char* books, uint4* out) {
          decode_row<Decoder>(coding, RowWords{words, height, coding.first_word(chunk)},
                              row < height && TileMask::allows(mask, row), chunk,
                              min(chunk + kChunks, 2 * source.steps), books, out);
        });
      }
    });
  }
};

}  // namespace gpuknn::sm90
