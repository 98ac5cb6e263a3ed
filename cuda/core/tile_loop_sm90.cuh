// The tile loop for Hopper, on the copy engine and wgmma.
//
// A producer fills a ring of stages. Two consumer warpgroups, with 64 queries each, multiply from
// it and take turns (ping-pong), so that one runs its epilogue while the other keeps the tensor
// cores busy. If an item has queries for only one, both take those, and each takes every other
// tile. In a cluster of two, each block fetches half of every stage of rows for both.
//
// Shared memory: barriers, the epilogues' scratch, query_slots whole query tiles, the stages, then
// the producer's own. With no slots the queries follow the rows in each stage.
#pragma once

#include "core/ptx_sm90.cuh"
#include "core/tile_integers.cuh"

namespace gpuknn::sm90 {

constexpr int kWarpgroup = 4 * kWarp;

constexpr int kMaxStages = 14;
constexpr int kMaxStageSteps = 4;
constexpr int kBarrierBytes = 16 * (kMaxStages + 2);

// Whether a source's queries come in swizzled panels (gather_panels). Such a source may keep its
// tile of rows in the producer's memory, and then the stages hold only queries.
template <class Source>
constexpr bool kGathersQueries = false;

template <class Source>
__host__ __device__ bool keeps_rows(const Source& source) {
  if constexpr (kGathersQueries<Source>) return source.keeps_rows;
  return false;
}

// The rows' part of a stage.
template <class Source>
__host__ __device__ int staged_row_bytes(const Source& source, const TilePlan& plan) {
  return keeps_rows(source) ? 0 : plan.stage_steps * step_bytes(plan.row_tile);
}

template <class Source>
__host__ __device__ int stage_bytes(const Source& source, const TilePlan& plan) {
  return staged_row_bytes(source, plan) +
         (plan.query_slots ? 0 : plan.stage_steps * kQueryStepBytes);
}

// A place in a ring of buffers, each with a barrier for "full" and one for "empty".
struct Ring {
  uint32_t barriers, buffers;
  int size, bytes;
  int slot = 0, parity = 0;

  __device__ uint32_t buffer() const { return buffers + slot * bytes; }
  __device__ uint32_t full() const { return barriers + slot * 16; }
  __device__ uint32_t empty() const { return full() + 8; }

  __device__ void advance() {
    if (++slot == size) slot = 0, parity ^= 1;
  }

  __device__ void init(int writers, int readers) const {
    for (int i = 0; i < size; ++i) {
      barrier_init(barriers + i * 16, writers);
      barrier_init(barriers + i * 16 + 8, readers);
    }
  }

  // For the producer: waits until the buffer is free, and announces what will arrive in it.
  __device__ void claim(int arriving) const {
    barrier_wait(empty(), parity ^ 1);
    barrier_expect(full(), arriving);
  }
};

__device__ inline void fill_slot(const Product& product, const Item& item, const Ring& slots) {
  const char* const queries = item.queries(product, 0);
  if (!product.is_streamed) {
    slots.claim(slots.bytes);
    return bulk_copy(slots.buffer(), queries, slots.bytes, slots.full());
  }
  // A slot keeps the zeros of the first tile that it gets.
  constexpr int kHalfStep = kQueryStepBytes / 2;
  const bool skips =
      product.has_zero_half_step && item.first_query >= slots.size * gridDim.x * kQueryTile;
  const int last = slots.bytes - kHalfStep, head = skips ? last - kHalfStep : last;
  slots.claim(head + kHalfStep);
  bulk_copy_once(slots.buffer(), queries, head, slots.full());
  bulk_copy(slots.buffer() + last, queries + last, kHalfStep, slots.full());
}

template <class Source>
__device__ void produce(const Source& product, const TilePlan& plan, Ring stages, Ring slots) {
  for_each_item(product, plan, [&](Item item) {
    if (plan.query_slots) {
      fill_slot(product, item, slots);
      slots.advance();
    }
    const char* rows = product.rows_of(item.first_tile, 0, plan.row_tile);
    for (int tile = item.first_tile; tile < item.last_tile; ++tile) {
      for (int step = 0; step < product.steps; step += plan.stage_steps) {
        const int steps = min(plan.stage_steps, product.steps - step);
        const int row_bytes = steps * step_bytes(plan.row_tile);
        const int query_bytes = plan.query_slots ? 0 : steps * kQueryStepBytes;
        stages.claim(row_bytes + query_bytes);
        if (plan.cluster == 1) {
          bulk_copy(stages.buffer(), rows, row_bytes, stages.full());
        } else {
          const int offset = blockIdx.x % 2 * row_bytes / 2;
          bulk_copy_to_pair(stages.buffer() + offset, rows + offset, row_bytes / 2, stages.full());
        }
        if (query_bytes) {
          bulk_copy(stages.buffer() + plan.stage_steps * step_bytes(plan.row_tile),
                    item.queries(product, step), query_bytes, stages.full());
        }
        rows += row_bytes;
        stages.advance();
      }
    }
  });
}

// The warpgroups after the consumers', and how they fill the stages from a source. Unless that has
// a producer of its own, it is a Product, and one thread drives the copy engine.
template <class Source>
struct Producer {
  static constexpr int kWarpgroups = 1, kConsumerRegisters = 232;
  static constexpr int kWriters = 1;  // the arrivals that make a stage full

  static int shared_bytes(const Source&) { return 0; }
  __device__ static void init(const Source&, char*) {}

  __device__ static void run(const Source& product, const TilePlan& plan, Ring stages, Ring slots,
                             char*, int) {
    shrink_registers<40>();
    if (threadIdx.x == kConsumerWarps * kWarp) produce(product, plan, stages, slots);
  }
};

// A whole warpgroup gathers rows, four threads to each, in panels of two steps. There a row's 64
// bytes lie together, swizzled, so that both global and shared memory serve whole requests.
constexpr int kPanelBytes = 2 * step_bytes(kRowTile), kPanelAlignment = 1024;
constexpr int kPanelRowsAtOnce = kWarpgroup / 4;

// Starts this thread's copies for some steps of a tile, whose rows have `size` bytes.
template <int Each>
__device__ __forceinline__ void gather_panels(uint32_t to, const void* rows,
                                              const int (&numbers)[Each], int size, int step,
                                              int steps) {
  const int row = threadIdx.x % kWarpgroup / 4, chunk = threadIdx.x % 4;
  const int end = min(size, (step + steps) * step_bytes(1));
  to += row * 64 + (chunk ^ row / 2 % 4) * 16;
#pragma unroll 1
  for (int at = step * step_bytes(1) + chunk * 16; at < end; at += 64) {
#pragma unroll
    for (int i = 0; i < Each; ++i, to += kPanelRowsAtOnce * 64)
      copy_from_row(to, static_cast<const char*>(rows) + at, numbers[i], size);
  }
}

// Packed integers are copied as fp16 is. Rows in place are gathered, by a plan with no cluster.
template <>
struct Producer<IntegerProduct> : Producer<Product> {
  __device__ static void run(const IntegerProduct& product, const TilePlan& plan, Ring stages,
                             Ring slots, char*, int) {
    shrink_registers<40>();
    if (product.is_in_place()) return gather(product, plan, stages, slots);
    if (threadIdx.x == kConsumerWarps * kWarp) produce(product, plan, stages, slots);
  }

 private:
  static constexpr int kRowsEach = kRowTile / kPanelRowsAtOnce;

  __device__ static void gather(const IntegerProduct& product, const TilePlan& plan, Ring stages,
                                Ring slots) {
    const int thread = threadIdx.x % kWarpgroup, size = row_bytes(product.gathered);
    for_each_item(product, plan, [&](Item item) {
      if (plan.query_slots && thread == 0) fill_slot(product, item, slots), slots.advance();
      for (int tile = item.first_tile; tile < item.last_tile; ++tile) {
        int numbers[kRowsEach];
#pragma unroll
        for (int i = 0; i < kRowsEach; ++i)
          numbers[i] = product.number_at(tile, thread / 4 + i * kPanelRowsAtOnce);
        if (const int next = (tile + 1) * kRowTile + thread * 8;
            product.gathered.ids && thread < kRowTile / 8 && next < product.gathered.count) {
          prefetch_l1(product.gathered.ids + product.gathered.first + next);
        }
#pragma unroll 1
        for (int step = 0; step < product.steps; step += plan.stage_steps) {
          const int steps = min(plan.stage_steps, product.steps - step);
          barrier_wait(stages.empty(), stages.parity ^ 1);
          if (thread == 0 && !plan.query_slots) {
            barrier_expect(stages.full(), steps * kQueryStepBytes);
            bulk_copy(stages.buffer() + plan.stage_steps * step_bytes(kRowTile),
                      item.queries(product, step), steps * kQueryStepBytes, stages.full());
          }
          // The queries are zeros past the end of a row, so nothing need be there.
          gather_panels(stages.buffer(), product.gathered.data, numbers, size, step, steps);
          barrier_arrive_after_copies(stages.full());
          stages.advance();
        }
      }
    });
    wait_all_copies();
  }
};

template <class Source>
constexpr int kThreads = (2 + Producer<Source>::kWarpgroups) * kWarpgroup;

template <class Source>
__host__ __device__ bool is_gathered(const Source& source) {
  if constexpr (std::is_same_v<Source, IntegerProduct>) return source.is_in_place();
  return false;
}

// Starts a stage's products, issue(0) to issue(steps - 1), as one group. In a loop of unknown
// length, ptxas would make a group of each, and the wait for the stage before would become a wait
// for this one.
template <int Steps = kMaxStageSteps, class Issue>
__device__ __forceinline__ void issue_group(int steps, Issue issue) {
  if constexpr (Steps > 1) {
    if (steps < Steps) return issue_group<Steps - 1>(steps, issue);
  }
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < Steps; ++i) issue(i);
  wgmma_commit();
}

// ptxas refuses an instruction that needs more registers than a thread starts with, so a block of
// more than three warpgroups takes a tile in halves.
template <int Rows, class Source, class Sum>
__device__ __forceinline__ void issue_steps(const Source&, Sum (&sums)[128], uint32_t a, int height,
                                            uint32_t b, int steps, int accumulate) {
  if constexpr (kGathersQueries<Source>) publish_stores();
  issue_group(steps, [&](int i) {
    const uint32_t queries = a + i * (step_bytes(1) / 16) * height,
                   rows = b + i * step_bytes(Rows) / 16;
    if constexpr (kGathersQueries<Source>) {
      const uint32_t panel = a + (i / 2 * 2 * kQueryStepBytes + i % 2 * step_bytes(1)) / 16;
      wgmma_64x256x16<kSwizzled64>(sums, panel, rows, i > 0 || accumulate);
    } else if constexpr (Rows == kRowTile && kThreads<Source> > 3 * kWarpgroup) {
      wgmma_half_tile<0>(sums, queries, rows, i > 0 || accumulate);
      wgmma_half_tile<64>(sums, queries, rows + 128, i > 0 || accumulate);
    } else if constexpr (Rows == kRowTile) {
      wgmma_64x256x16(sums, queries, rows, i > 0 || accumulate);
    } else {
      wgmma_64x64x16(sums, queries, rows, i > 0 || accumulate);
    }
  });
}

template <int Rows>
__device__ __forceinline__ void issue_steps(const IntegerProduct& product, int (&sums)[128],
                                            uint32_t a, int, uint32_t b, int steps,
                                            int accumulate) {
  const bool in_place = product.is_in_place();
  if (in_place) publish_stores();
  const uint32_t odd_step = (in_place ? step_bytes(1) : step_bytes(Rows)) / 16;
  with_instruction(product, [&](auto type) {
    issue_group(steps, [&](int i) {
      wgmma_integers<decltype(type)::value>(
          sums, a + i * (kQueryStepBytes / 16), b + i / 2 * (kPanelBytes / 16) + i % 2 * odd_step,
          in_place ? kSwizzled64 : kUnswizzled, i > 0 || accumulate);
    });
  });
}

// Computes one warpgroup's sums for the next tile of rows in the ring. `rows` describes the first
// stage, and `queries` this warpgroup's resident queries or their place in that stage.
//
// Only two warps share a scheduler, so every scalar instruction here shows in the run time.
template <int Rows, class Source, class Sum>
__device__ __forceinline__ void multiply_tile(const Source& source, Sum (&sums)[128],
                                              const TilePlan& plan, Ring& stages, uint32_t queries,
                                              int height, uint32_t rows, int group) {
  const int lane = threadIdx.x % kWarp;
  uint32_t in_use = 0;
  int step = 0, until_turn = plan.lead;
  pin<Rows / 2>(sums);
  do {
    const uint32_t stage = stages.slot * (stages.bytes / 16);
    const uint32_t a = queries + (plan.query_slots ? step * (kQueryStepBytes / 16) : stage);
    barrier_wait(stages.full(), stages.parity);
    if (step == 0 && plan.lead) wait_turn(1 + group);
    issue_steps<Rows>(source, sums, a, height,
                      rows + (keeps_rows(source) ? step * (step_bytes(Rows) / 16) : stage),
                      min(plan.stage_steps, source.steps - step), step);
    if (--until_turn == 0) give_turn(2 - group);
    wgmma_wait<1>();  // the stage before this one has been read
    if (step > 0 && lane < plan.cluster) barrier_arrive_at(in_use, lane);
    in_use = stages.empty();
    stages.advance();
    step += plan.stage_steps;
  } while (step < source.steps);
  wgmma_wait<0>();
  pin<Rows / 2>(sums);
  if (lane < plan.cluster) barrier_arrive_at(in_use, lane);
}

// Lets a tile's stages go by.
__device__ inline void skip_tile(int all_steps, const TilePlan& plan, Ring& stages) {
  for (int step = 0; step < all_steps; step += plan.stage_steps) {
    barrier_wait(stages.full(), stages.parity);
    __syncwarp();
    if (threadIdx.x % kWarp == 0) barrier_arrive(stages.empty());
    stages.advance();
  }
}

template <class Epilogue, class Source>
__global__ __launch_bounds__(kThreads<Source>,
                             1) void tile_loop(Source source, TilePlan plan,
                                               typename Epilogue::Arguments arguments) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const uint32_t base = shared_address(dynamic_shared());
  Ring slots{base, base + kBarrierBytes + kScratchBytes<Epilogue>, plan.query_slots,
             source.steps * kQueryStepBytes};
  Ring stages{base + 2 * 16, slots.buffers + slots.size * slots.bytes, plan.stages,
              stage_bytes(source, plan)};
  if (is_gathered(source) || kGathersQueries<Source>)
    stages.buffers = round_up(stages.buffers, kPanelAlignment);
  char* const producer_memory =
      dynamic_shared() + (stages.buffers + stages.size * stages.bytes - base);
  if (threadIdx.x == 0) {
    slots.init(1, kConsumerWarps);
    stages.init(is_gathered(source) ? kWarpgroup + !plan.query_slots : Producer<Source>::kWriters,
                kConsumerWarps * plan.cluster);
    Producer<Source>::init(source, producer_memory);
    publish_barriers();
  }
  __syncthreads();
  cluster_sync();
  follow_earlier_kernel();

  // The shuffle tells the compiler that the whole warp agrees, which keeps descriptors uniform.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  if (warp >= kConsumerWarps) {
    Producer<Source>::run(source, plan, stages, slots, producer_memory, warp - kConsumerWarps);
    __syncwarp();
  } else {
    grow_registers<Producer<Source>::kConsumerRegisters>();
    auto* scratch = reinterpret_cast<typename Epilogue::Scratch*>(dynamic_shared() + kBarrierBytes);
    Epilogue epilogue(arguments, scratch[warp]);
    Operands<Source> operands(source);
    const int group = warp / 4;
    const uint32_t rows =
        describe(keeps_rows(source) ? shared_address(producer_memory) : stages.buffers,
                 is_gathered(source) ? 16 : Epilogue::kRows * 16);
    const uint32_t first_queries =
        plan.query_slots ? slots.buffers : stages.buffers + staged_row_bytes(source, plan);
    if (group == 1 && plan.lead) give_turn(1);
    typename TileFor<Epilogue>::Type scores{};
    for_each_item(source, plan, [&](const auto& item) {
      const bool is_shared = !item.has_queries(4);  // A plan with such items has no turns.
      const int place = is_shared ? warp % 4 : warp;
      // A warp past the end of a short tile multiplies whatever lies there, and ignores the result.
      const bool busy = item.has_queries(place);
      const uint32_t queries =
          kGathersQueries<Source> ? describe(first_queries + place / 4 * 64 * 64, 16)
                                  : describe(first_queries + place / 4 * 64 * 16, item.height * 16);
      if (busy) operands.begin(item.query_of(place)), epilogue.begin(item.query_of(place));
      if (plan.query_slots) barrier_wait(slots.full(), slots.parity);
      for (int tile = item.first_tile; tile < item.last_tile; ++tile) {
        if (is_shared && item.turn_of(tile) % 2 != group) {
          skip_tile(source.steps, plan, stages);
          continue;
        }
        operands.score(scores, item, tile, busy, [&](auto& sums) {
          multiply_tile<Epilogue::kRows>(source, sums, plan, stages,
                                         queries + slots.slot * (slots.bytes / 16), item.height,
                                         rows, group);
          if (plan.query_slots && tile == item.last_tile - 1) {
            if (threadIdx.x % kWarp == 0) barrier_arrive(slots.empty());
            slots.advance();
          }
        });
        if (busy) epilogue.process_tile(scores, tile);
      }
      if (busy) epilogue.end();
    });
    if (group == 0 && plan.lead) wait_turn(1);  // takes the turn that the other group gave last
  }
  cluster_sync();  // no block leaves while its partner can still signal it
#endif
}

template <class Epilogue, class Source>
void run(Source source, TilePlan plan, typename Epilogue::Arguments arguments, Stream stream) {
  const size_t shared =
      kBarrierBytes + kScratchBytes<Epilogue> + plan.stages * stage_bytes(source, plan) +
      plan.query_slots * source.steps * kQueryStepBytes + Producer<Source>::shared_bytes(source) +
      (is_gathered(source) || kGathersQueries<Source>)*kPanelAlignment;
  launch<tile_loop<Epilogue, Source>>(early({plan.blocks, kThreads<Source>, shared, plan.cluster}),
                                      stream, source, plan, arguments);
}

}  // namespace gpuknn::sm90
