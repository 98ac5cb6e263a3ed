// Moves encoded rows from their own order into the lists of codes/layout.cuh, and back.
//
// The order within a list may differ from run to run. That changes no answer, since every selection
// breaks ties by row number.
#include "codes/codes.cuh"
#include "ivf/api.h"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;

// The last i below `count` for which start_of(i) is at most `value`.
template <class StartOf>
__device__ int run_of(int value, int count, StartOf start_of) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (start_of(middle) <= value ? low : high) = middle;
  }
  return low;
}

__global__ void count_kernel(const int* labels, int count, int* sizes) {
  if (global_thread() < count) atomicAdd(sizes + labels[global_thread()], 1);
}

// Multiplying by a prime shuffles a list, which makes its first tile a fair sample.
__global__ void place_kernel(InvertedLists lists, const int* labels, int count, int first,
                             const int* sizes, int* cursors) {
  if (global_thread() >= count) return;
  const int list = labels[global_thread()];
  const int64_t rank = atomicAdd(cursors + list, 1) * int64_t{2654435761} % sizes[list];
  lists.ids[lists.tile_starts[lists.first_tiles[list]] + rank] = first + global_thread();
}

// A block for each tile.
__global__ __launch_bounds__(kRowTile) void fill_kernel(Coding coding, InvertedLists lists,
                                                        const Codes* batches, int n_batches,
                                                        int first, int end) {
  const int start = lists.tile_starts[blockIdx.x],
            height = lists.tile_starts[blockIdx.x + 1] - start;
  if (threadIdx.x >= height) return;
  const int id = lists.ids[start + threadIdx.x];
  if (max(id, 0) < first || id >= end) return;  // Padding gets the codes of row 0.
  const Codes batch = batches[run_of(id, n_batches, [&](int i) { return batches[i].count; })];
  const int64_t row = id < 0 ? 0 : id - batch.count;
  const uint8_t* const from = batch.codes + row * coding.code_bytes;
  uint32_t* const to = lists.words + int64_t{start} * coding.words + threadIdx.x;
  if (coding.code_bytes % 16 == 0 && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
#pragma unroll 4
    for (int word = 0; word < coding.words - 1; word += 4) {
      const auto four = reinterpret_cast<const Vector<uint32_t>*>(from)[word / 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) to[(word + i) * height] = four.at[i];
    }
  } else {
#pragma unroll 8
    for (int word = 0; word < coding.words - 1; ++word)
      to[word * height] = code_word(coding, from, word);
  }
  to[(coding.words - 1) * height] = __float_as_uint(id < 0 ? kInfinity<float> : batch.norms[row]);
}

// The reverse of code_word.
__device__ void put_code_word(const Coding& coding, uint8_t* codes, int word, uint32_t bits) {
  if (coding.code_bytes % 4 == 0) {
    reinterpret_cast<uint32_t*>(codes)[word] = bits;
    return;
  }
  for (int i = 4 * word; i < min(4 * word + 4, coding.code_bytes); ++i)
    codes[i] = static_cast<uint8_t>(bits >> i % 4 * 8);
}

__global__ __launch_bounds__(kRowTile) void read_kernel(Coding coding, InvertedLists lists,
                                                        int n_lists, const int* places, int first,
                                                        Codes out) {
  const int start = lists.tile_starts[blockIdx.x],
            height = lists.tile_starts[blockIdx.x + 1] - start;
  const int id = threadIdx.x < height ? lists.ids[start + threadIdx.x] : -1;
  int row = id >= 0 && places ? places[id] : id - first;
  if (row >= out.count) row = -1;
  const RowWords words{lists.words + int64_t{start} * coding.words + threadIdx.x, height, 0};
  if (row >= 0) {
    out.labels[row] = run_of(blockIdx.x, n_lists, [&](int i) { return lists.first_tiles[i]; });
    out.norms[row] = words.norm(coding);
  }

  // A warp transposes 32 words of its rows, so that it writes each row's together.
  __shared__ uint32_t transposed[kRowTile][kWarp + 1];
  const int lane = threadIdx.x % kWarp, size = out.codes ? coding.words - 1 : 0;
  for (int word = 0; word < size; word += kWarp) {
#pragma unroll 8
    for (int i = 0; i < (row >= 0 ? min(kWarp, size - word) : 0); ++i)
      transposed[threadIdx.x][i] = words[word + i];
    __syncwarp();
#pragma unroll 4
    for (int i = 0; i < kWarp; ++i) {
      const int64_t target = __shfl_sync(kAllLanes, row, i);
      if (target >= 0 && word + lane < size)
        put_code_word(coding, out.codes + target * coding.code_bytes, word + lane,
                      transposed[threadIdx.x - lane + i][lane]);
    }
    __syncwarp();
  }
}

__device__ float marked(float spread, int size, double min_rows) {
  return size == 0 ? kEmptyList : size < min_rows ? kInfinity<float> : spread;
}

// A block for each list. In double, the order of a list's rows does not show in the result.
__global__ __launch_bounds__(kRowTile) void spread_kernel(Coding coding, InvertedLists lists,
                                                          float gain, int min_rows,
                                                          float* spreads) {
  double sum = 0, count = 0;
  for (int tile = lists.first_tiles[blockIdx.x]; tile < lists.first_tiles[blockIdx.x + 1]; ++tile) {
    const int start = lists.tile_starts[tile], height = lists.tile_starts[tile + 1] - start;
    if (threadIdx.x >= height || lists.ids[start + threadIdx.x] < 0) continue;
    const RowWords row{lists.words + int64_t{start} * coding.words + threadIdx.x, height, 0};
    sum += sqrt(double{row.norm(coding)}), ++count;
  }
  sum = block_sum(sum), count = block_sum(count);
  const double mean = sum / fmax(count, 1.0) / gain;
  if (threadIdx.x == 0)
    spreads[blockIdx.x] =
        marked(static_cast<float>(mean * mean), static_cast<int>(count), min_rows);
}

// A warp for each list.
__global__ void mask_kernel(InvertedLists lists, int n_lists, TileMask mask, double share,
                            const float* spreads, float* out) {
  const int64_t list = global_thread() / kWarp;
  if (list >= n_lists) return;
  int count = 0;
  for (int tile = lists.first_tiles[list] + threadIdx.x % kWarp; tile < lists.first_tiles[list + 1];
       tile += kWarp) {
    count += mask.count_in(tile);
  }
  count = team_sum(count);
  const int start = lists.tile_starts[lists.first_tiles[list]];
  int end = lists.tile_starts[lists.first_tiles[list + 1]];
  while (end > start && lists.ids[end - 1] < 0) --end;
  if (threadIdx.x % kWarp == 0) out[list] = marked(spreads[list], count, share * (end - start));
}

}  // namespace

int words_per_row(Quantiser quantiser) { return coding_of(quantiser).words; }

void count_labels(const int* labels, int count, int* sizes, Stream stream) {
  launch<count_kernel>(grid_for(count, kThreads), stream, labels, count, sizes);
}

void place_rows(InvertedLists lists, const int* labels, int count, int first, const int* sizes,
                int* cursors, Stream stream) {
  launch<place_kernel>(grid_for(count, kThreads), stream, lists, labels, count, first, sizes,
                       cursors);
}

void fill_lists(Quantiser quantiser, InvertedLists lists, const Codes* batches, int n_batches,
                int first, int end, Stream stream) {
  launch<fill_kernel>({lists.n_tiles, kRowTile}, stream, coding_of(quantiser), lists, batches,
                      n_batches, first, end);
}

void read_lists(Quantiser quantiser, InvertedLists lists, const int* places, int first, Codes out,
                Stream stream) {
  launch<read_kernel>({lists.n_tiles, kRowTile}, stream, coding_of(quantiser), lists,
                      quantiser.n_lists, places, first, out);
}

void measure_spreads(Quantiser quantiser, InvertedLists lists, int min_rows, float* spreads,
                     Stream stream) {
  launch<spread_kernel>({quantiser.n_lists, kRowTile}, stream, coding_of(quantiser), lists,
                        quantiser.gain, min_rows, spreads);
}

void mask_spreads(InvertedLists lists, int n_lists, const void* mask, double share,
                  const float* spreads, float* out, Stream stream) {
  launch<mask_kernel>({ceil_div(n_lists, kThreads / kWarp), kThreads}, stream, lists, n_lists,
                      TileMask(mask), share, spreads, out);
}

}  // namespace gpuknn
