// Distance matrices of packed bits, on the tile loop. Its counts are exact, so nothing is repaired.
#include "core/screen.cuh"
#include "distances/api.h"

namespace gpuknn {
namespace {

struct StoreArguments {
  Pairwise job;
  const RowTerms* terms;
  const QueryBound* bounds;
};

// Scores pass through shared memory, 8 queries by 32 rows at a time, so that one short loop turns
// them into distances and stores whole lines.
class StoreBitDistances {
 public:
  static constexpr int kRows = kRowTile;
  using Arguments = StoreArguments;
  struct Scratch {
    float2 scores[8][kWarp / 2 + 4];
    int counts[16];  // of the bits that each query has set
  };

  __device__ StoreBitDistances(const Arguments& arguments, Scratch& scratch)
      : arguments_(arguments), scratch_(scratch) {}
  __device__ void end() {}

  __device__ void begin(int query) {
    const int lane = threadIdx.x % kWarp, last = arguments_.job.queries.count - 1;
    first_query_ = query - lane / 4;
    if (lane < 16)
      scratch_.counts[lane] = -arguments_.bounds[min(first_query_ + lane, last)].offset;
  }

  __device__ __forceinline__ void process_tile(Scores& scores, int row_tile) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int part = 0; part < 2 * kRowTile / kWarp; ++part) {
      const int half = part % 2, first = part / 2 * 8;
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        scratch_.scores[lane / 4][2 * i + lane % 4] =
            make_float2(scores.at(half, first + i), scores.at(half, first + i + 1));
      }
      __syncwarp();
      store(8 * half, row_tile, part / 2 * kWarp + lane);
      __syncwarp();
    }
  }

 private:
  // A score is the row's count, less twice the shared bits, plus a fraction that breaks ties.
  __device__ __forceinline__ void store(int first, int tile, int row) const {
    const Pairwise& job = arguments_.job;
    const int column = tile * kRowTile + row;
    if (column >= job.rows.count) return;
    const int count = RowTerms::at(arguments_.terms[tile].biases, row);
    const int stop = min(8, job.queries.count - first_query_ - first);
#pragma unroll 1
    for (int i = 0; i < stop; ++i) {
      const int score = floorf(reinterpret_cast<const float*>(scratch_.scores[i])[row % kWarp]);
      const int apart = score + scratch_.counts[first + i], shared = (count - score) / 2;
      const int64_t place = (first_query_ + first + i) * job.out.stride + column;
      if (real_type(job.queries.type) == Element::float32) {
        static_cast<float*>(job.out.data)[place] =
            bit_distance<float>(job.metric, apart, shared, job.rows.width);
      } else {
        static_cast<double*>(job.out.data)[place] =
            bit_distance<double>(job.metric, apart, shared, job.rows.width);
      }
    }
  }

  const Arguments& arguments_;
  Scratch& scratch_;
  int first_query_;
};

struct Workspace {
  Arena arena;
  PackedQueries queries;
  Screen screen;

  Workspace(void* base, const Pairwise& job, const TilePlan& plan)
      : arena(base),
        queries(arena, job.queries, OperandType::bits, plan),
        screen{job.rows, Metric::bitwise_hamming, {}, nullptr, nullptr, OperandType::bits} {
    screen.packed = arena.take<char>(screen_bytes(screen));
  }
};

}  // namespace

size_t bit_distances_bytes(int width, ProductPlan plan) {
  const Pairwise largest{matrix_of(nullptr, plan.batch, width),
                         matrix_of(nullptr, plan.chunk, width)};
  return Workspace(nullptr, largest, plan.tiles).arena.bytes();
}

void bit_distances(Pairwise job, ProductPlan plan, void* workspace, Stream stream) {
  const Workspace work(workspace, job, plan.tiles);
  pack_integer_queries(work.screen, job.queries, work.queries, stream);
  pack_screen(work.screen, stream);
  const IntegerProduct product = integer_product(work.screen, ScreenMemory(work.screen),
                                                 work.queries, job.rows.count, false, plan.tiles);
  run_tile_loop<StoreBitDistances>(product, plan.tiles, {job, product.terms, work.queries.bounds},
                                   stream);
}

}  // namespace gpuknn
