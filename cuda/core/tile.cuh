// What the two tile loops share: the layout of their operands, the order of their work, and the
// contract with their epilogues.
//
// A block multiplies a tile of 128 queries by a tile of 256 rows, a step at a time: 16 columns of
// fp16, or as many bytes of integers or bits. A tile is stored as [byte / 16][row][byte % 16]. Any
// run of steps is then one contiguous copy, and lands as the core matrices that wgmma and ldmatrix
// read.
//
// Each of eight consumer warps ends up with the scores of 16 queries against all 256 rows, in the
// same registers under both loops (but see SplitScores), and hands them to its own epilogue:
//
//   struct Epilogue {
//     static constexpr int kRows;            // the plan's row_tile: with 64, it has 16 scores
//     struct Arguments;                      // passed from the host
//     struct Scratch;                        // this warp's shared memory
//     Epilogue(const Arguments&, Scratch&);
//     void begin(int query);                 // this lane now has queries `query` and `query + 8`
//     void process_tile(Scores&, int row_tile);
//     void end();                            // no more tiles follow for these queries in this item
//   };
//
// What feeds a loop is its source: a Product of packed operands, an IntegerProduct
// (tile_integers.cuh), or the lists of an index, decoded on the way (list_source.cuh). A source has
// `queries`, `steps`, a for_each_item, and Operands.
#pragma once

#include "core/basics.cuh"

namespace gpuknn {

constexpr int kQueryTile = 128;
constexpr int kRowTile = 256;
constexpr int kShortTile = 64;  // for few rows, and to spread a small product over more blocks
constexpr int kStep = 16;
constexpr int kQueryStepBytes = kQueryTile * kStep * 2;

constexpr int kConsumerWarps = kQueryTile / 16;

__host__ __device__ constexpr int step_bytes(int tile) { return tile * kStep * 2; }

// Where the eight halves from `column`, a multiple of 8, of a row are: in units of 16 bytes.
__device__ inline int64_t packed_index(unsigned row, unsigned column, unsigned tile, int steps) {
  return (int64_t{row / tile} * (2 * steps) + column / 8) * tile + row % tile;
}

// A lane's share of a tile: 64 scores for each of its two queries.
struct Scores {
  static constexpr int kEach = kRowTile / 4;
  static constexpr int kSides = 1;  // see SplitScores
  float registers[2 * kEach];

  // Score i of query `half`. Both must be known at compile time.
  __device__ float& at(int half, int i) { return registers[index(half, i)]; }
  __device__ static constexpr int index(int half, int i) { return i / 2 * 4 + half * 2 + i % 2; }

  // Score i belongs to row first_row() + row_offset(i) of the tile.
  __device__ static int first_row() { return threadIdx.x % 4 * 2; }
  __device__ static constexpr int row_offset(int i) { return i / 2 * 8 + i % 2; }

  // From the bits of TileMask::of_lane, one for each i.
  __device__ static uint64_t allowed(uint64_t bits) { return bits; }
};

// A warp's other share of a tile, on the portable loop: 32 queries against one side of the rows,
// which reads 40% less shared memory. The later half of each query's scores are instead those of
// the query 16 further on, against the rows of the earlier half.
struct SplitScores : Scores {
  static constexpr int kSides = 2;

  __device__ static int side() { return threadIdx.x / (kConsumerWarps / kSides * kWarp); }
  __device__ static int first_row() { return side() * (kRowTile / kSides) + Scores::first_row(); }
  __device__ static uint64_t allowed(uint64_t bits) {
    return static_cast<uint32_t>(bits >> 32 * side()) * 0x100000001ull;
  }
};

// What an epilogue takes for a tile, unless it says otherwise.
template <class Epilogue>
struct TileFor {
  using Type = Scores;
};

// What the portable loop runs for an epilogue: itself, or a form of it that takes SplitScores.
template <class Epilogue, class Source>
struct PortableForm {
  using Type = Epilogue;
};

struct Item;

// The operand type of a source, as each consumer thread sees it. Unless it says otherwise that is
// fp16, whose sums are the scores.
template <class Source>
class Operands {
 public:
  __device__ explicit Operands(const Source&) {}
  __device__ void begin(int) {}  // as an epilogue's

  // multiply(sums) adds up a tile, by the instruction that goes with the type of the sums.
  // The scores matter only if this warp is busy, and has queries.
  template <class Multiply>
  __device__ __forceinline__ void score(Scores& scores, const Item&, int, bool,
                                        Multiply multiply) const {
    multiply(scores.registers);
  }
};

// The rows that a filter allows. A tile has four words of 64 bits, in the order of the scores of
// the four lanes that share a query.
class TileMask {
 public:
  __host__ __device__ TileMask(const void* words = nullptr)
      : words_(static_cast<const uint64_t*>(words)) {}
  __host__ __device__ explicit operator bool() const { return words_; }

  __device__ static int row_of(int bit) {
    return bit / Scores::kEach * 2 + Scores::row_offset(bit % Scores::kEach);
  }

  // Bit i is for this lane's score i.
  __device__ uint64_t of_lane(int tile) const { return words_[tile * 4 + threadIdx.x % 4]; }

  // The lowest bit is for position tile * 256 + row, and the next for its lane's later scores.
  __device__ uint32_t from(unsigned position) const {
    if (!words_) return ~0u;
    const unsigned row = position % kRowTile;
    return words_[position / kRowTile * 4 + row % 8 / 2] >> (row / 8 * 2 + row % 2);
  }

  // The same bit in two steps, for a caller that has work to do while the word arrives.
  __device__ uint64_t word_for(int tile, unsigned row) const {
    return words_ ? words_[tile * 4 + row % 8 / 2] : ~0ull;
  }
  __device__ static bool allows(uint64_t word, unsigned row) {
    return word >> (row / 8 * 2 + row % 2) & 1;
  }

  __device__ int count_in(int tile) const {
    int count = 0;
    for (int i = 0; i < 4; ++i) count += __popcll(words_[tile * 4 + i]);
    return count;
  }

 private:
  const uint64_t* words_;
};

struct Product {
  const char* queries;
  const char* rows;
  int steps;
  int query_tiles;  // a multiple of the plan's cluster
  int row_tiles;
  // Hints for a product whose items span all the rows, so that reading its queries can bound it.
  bool is_streamed = false;         // the queries are too many for the L2 cache
  bool has_zero_half_step = false;  // if so, whether the first half of their last step is all zeros
  int first_tile = 0;               // the number that epilogues get for the first tile of `rows`

  __device__ const char* rows_of(int tile, int step, int row_tile) const {
    return rows + (int64_t{tile - first_tile} * steps + step) * step_bytes(row_tile);
  }
};

// The product of packed queries and rows, by their counts.
inline Product packed_product(const void* queries, int n_queries, const void* rows, int n_rows,
                              int steps, const TilePlan& plan) {
  return {static_cast<const char*>(queries), static_cast<const char*>(rows), steps,
          round_up(ceil_div(n_queries, kQueryTile), plan.cluster), ceil_div(n_rows, plan.row_tile)};
}

// A tile of queries against a span of row tiles.
struct Item {
  int first_query;
  int height;  // of the query tile as it is stored: whole warps' worth, up to kQueryTile
  int first_tile, last_tile;

  __device__ bool has_queries(int warp) const { return height == kQueryTile || warp * 16 < height; }
  __device__ unsigned turn_of(int tile) const { return tile; }  // goes up by one for each
  __device__ int query_of(int warp) const {
    return first_query + warp * 16 + threadIdx.x % kWarp / 4;
  }

  template <class Source>
  __device__ const char* queries(const Source& source, int step) const {
    return source.queries + (int64_t{first_query} * source.steps + step * height) * step_bytes(1);
  }
};

// Calls body(item) for this block's items. The blocks of a cluster take neighbouring query tiles
// against the same rows. Items run band by band of queries and, within a band, span by span of
// rows, so what is in flight at one time fits in the L2 cache.
template <class Body>
__device__ __forceinline__ void for_each_item(const Product& product, const TilePlan& plan,
                                              Body body) {
  const int groups = product.query_tiles / plan.cluster;
  const int spans = ceil_div(product.row_tiles, plan.span);
  const int rank = blockIdx.x & (plan.cluster - 1), workers = gridDim.x / plan.cluster;
  for (int i = blockIdx.x / plan.cluster; i < groups * spans; i += workers) {
    int group = i, first_tile = 0;
    if (spans > 1) {
      const int first_group = i / (plan.band * spans) * plan.band;
      const int band = min(plan.band, groups - first_group), within = i - first_group * spans;
      group = first_group + within % band, first_tile = within / band * plan.span;
    }
    body(Item{(group * plan.cluster + rank) * kQueryTile, kQueryTile,
              product.first_tile + first_tile,
              product.first_tile + min(first_tile + plan.span, product.row_tiles)});
  }
}

template <class Epilogue>
constexpr int kScratchBytes =
    round_up(kConsumerWarps * static_cast<int>(sizeof(typename Epilogue::Scratch)), 128);

}  // namespace gpuknn
