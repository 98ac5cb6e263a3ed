// Scans lists for a few queries, by lookup tables.
//
// A block takes a pair and up to four tiles of its list, with a thread for each row. It builds
// the table of v.codeword for 32 parts at a time in shared memory, so the table is the same size
// for any index, and sums in float. For flat lists, the table is v itself.
#include "ivf/api.h"
#include "ivf/list_work.cuh"

namespace gpuknn {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kPassParts = 32;  // their codes fill whole words
constexpr int kTableSize = kPassParts << 8;

// The table for `count` parts from `first`. A thread takes 16 bytes of the codebooks at a time.
template <int Parts>
__device__ void build_table(const Coding& coding, const void* books, const QueryResidual& residual,
                            int first, int count, float* table) {
  constexpr int kWidth = 8 / Parts;
  const int bits = coding.bits, slices = Parts == 1 ? coding.part_chunks : 1;
#pragma unroll 4
  for (int i = threadIdx.x * Parts; i < count << bits; i += blockDim.x * Parts) {
    float sums[Parts] = {};
    for (int s = 0; s < slices; ++s) {
      const int slice = (first + (i >> bits)) * slices + s;
      const auto halves = static_cast<const Vector<__half>*>(
          books)[((int64_t{slice} << bits) + (i & ((1 << bits) - 1))) / Parts];
      float values[kWidth], centre[kWidth];
      residual.load(slice * kWidth, values, centre);
#pragma unroll
      for (int j = 0; j < 8; ++j)
        sums[j / kWidth] = fmaf(values[j % kWidth], __half2float(halves.at[j]), sums[j / kWidth]);
    }
#pragma unroll
    for (int j = 0; j < Parts; ++j) table[i + j] = sums[j];
  }
}

template <int Bits = 8>
__device__ __forceinline__ float look_up(int bits, const uint32_t (&words)[8], int count,
                                         const float* table) {
  if constexpr (Bits > 4) {
    if (bits < Bits) return look_up<Bits - 1>(bits, words, count, table);
  }
  float sums[2] = {};
#pragma unroll
  for (int part = 0; part < kPassParts; ++part) {
    const int word = part * Bits / 32, shift = part * Bits % 32;
    const uint32_t high = shift + Bits > 32 ? words[(word + 1) % 8] : 0;
    const uint32_t code = __funnelshift_r(words[word], high, shift) & ((1 << Bits) - 1);
    if (part < count) sums[part % 2] += table[(part << Bits) + code];
  }
  return sums[0] + sums[1];
}

__device__ float product_by_tables(const Quantiser& quantiser, const Coding& coding,
                                   const QueryResidual& residual, const RowWords& row, bool stored,
                                   float* table) {
  float sum = 0;
  for (int first = 0; first < quantiser.parts; first += kPassParts) {
    const int count = min(kPassParts, quantiser.parts - first),
              word = first / kPassParts * coding.bits;
    uint32_t words[8];  // they arrive while the table is built
#pragma unroll
    for (int i = 0; i < 8; ++i)
      words[i] = stored && 32 * i < count * coding.bits ? row[word + i] : 0;
    with_chunk_parts(coding, [&](auto parts) {
      if constexpr (parts > 0)
        build_table<parts>(coding, quantiser.books, residual, first, count, table);
    });
    __syncthreads();
    if (stored) sum += look_up(coding.bits, words, count, table);
    __syncthreads();
  }
  return sum;
}

__device__ float flat_product(int columns, const QueryResidual& residual, const RowWords& row,
                              bool stored, float* table) {
  float sum = 0;
  for (int first = 0; first < columns; first += kTableSize) {
    const int count = min(kTableSize, columns - first);
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      float value[1], centre[1];
      residual.load(first + i, value, centre);
      table[i] = value[0];
    }
    __syncthreads();
#pragma unroll 16
    for (int i = 0; i < (stored ? count : 0); i += 2) {
      const uint32_t word = row[(first + i) / 2];
      const float2 values = reinterpret_cast<const float2*>(table)[i / 2];
      sum = fmaf(values.x, __half2float(__ushort_as_half(word & 0xffff)), sum);
      sum = fmaf(values.y, __half2float(__ushort_as_half(word >> 16)), sum);
    }
    __syncthreads();
  }
  return sum;
}

__device__ __forceinline__ void scan_piece(const Quantiser& quantiser, const Coding& coding,
                                           const InvertedLists& lists, const ListWork& work,
                                           const ListPlan& plan, int query, Entry<float> probe) {
  __shared__ __align__(16) float table[kTableSize];
  __shared__ int place;
  const int first_tile = lists.first_tiles[probe.row] + blockIdx.x % plan.pieces * plan.block_tiles;
  const int n_tiles = min(plan.block_tiles, lists.first_tiles[probe.row + 1] - first_tile);
  if (n_tiles <= 0) return;
  const int mine = threadIdx.x / kRowTile, tile = first_tile + min(mine, n_tiles - 1);
  const int start = lists.tile_starts[tile], height = lists.tile_starts[tile + 1] - start;
  const int taken = threadIdx.x == 0 ? atomicAdd(work.tables.used + query, n_tiles) : 0;

  const bool stored = mine < n_tiles && threadIdx.x % kRowTile < height &&
                      work.passing.mask.from(tile * kRowTile + threadIdx.x % kRowTile) & 1;
  const RowWords row{lists.words + int64_t{start} * coding.words + threadIdx.x % kRowTile, height,
                     0};
  const float norm = stored ? __uint_as_float(row[coding.words - 1]) : kInfinity<float>;
  const QueryResidual residual(quantiser, work, query, probe.row);
  const float product = coding.bits
                            ? product_by_tables(quantiser, coding, residual, row, stored, table)
                            : flat_product(quantiser.space.columns, residual, row, stored, table);
  const float offset = probe.value * (residual.shrink * quantiser.gain) * quantiser.gain /
                       (residual.centred ? 2 : 1);
  const float cost = offset + fmaf(residual.shrink / 2, norm, -product);

  if (threadIdx.x == 0) place = taken;
  __syncthreads();
  if (mine >= n_tiles) return;
  const int64_t at = int64_t{query} * plan.max_tiles + place;
  const float lowest = team_min(cost);
  work.tables.costs[at * kRowTile + threadIdx.x] = cost;
  if (threadIdx.x % kWarp == 0) work.tables.minima[at * kTileWarps + threadIdx.x / kWarp] = lowest;
  if (threadIdx.x % kRowTile == 0) work.tables.tiles[at + mine] = tile;
}

// A query with more than n_probes gives its blocks several pairs each.
__global__ __launch_bounds__(kMaxThreads) void table_kernel(Quantiser quantiser, Coding coding,
                                                            InvertedLists lists, ListWork work,
                                                            ListPlan plan) {
  follow_earlier_kernel();
  const int pair = blockIdx.x / plan.pieces, query = pair / plan.n_probes;
  const int count = work.runs[query].count;
  for (int i = pair % plan.n_probes; i < count; i += plan.n_probes) {
    scan_piece(quantiser, coding, lists, work, plan, query,
               work.probes[query * plan.max_probes + i]);
  }
}

}  // namespace

void scan_by_tables(const ListSearch& job, const ListWork& work, const ListPlan& plan,
                    Stream stream) {
  const Grid grid{
      int64_t{work.n_queries} * plan.n_probes * plan.pieces,
      job.quantiser.bits ? kMaxThreads : plan.block_tiles * kRowTile};  // all of them build tables
  launch<table_kernel>(early(grid), stream, job.quantiser, Coding(job.quantiser), job.lists, work,
                       plan);
}

}  // namespace gpuknn
