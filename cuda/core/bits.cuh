// Distances between rows of packed bits. Whatever fills a row's last byte must be zeros.
#pragma once

#include "core/matrix.cuh"

namespace gpuknn {

// The distance between rows that differ in `apart` bits, and both have `shared` others set.
template <class Real>
__device__ Real bit_distance(Metric metric, int apart, int shared, int width) {
  if (metric == Metric::bitwise_hamming) return apart;
  const int whole = metric == Metric::hamming ? width : max(apart + shared, 1);
  return static_cast<Real>(apart) / static_cast<Real>(whole);
}

// The 16 bytes of a row from `first`, a multiple of 16. Those past the `size` of the row are 0.
__device__ inline Vector<uint32_t> load_bytes(const char* row, int first, int size) {
  if (reinterpret_cast<uintptr_t>(row) % 16 == 0 && first + 16 <= size) {
    return *reinterpret_cast<const Vector<uint32_t>*>(row + first);
  }
  Vector<uint32_t> words{};
#pragma unroll
  for (int word = 0; word < 4; ++word) {
#pragma unroll 1
    for (int i = first + 4 * word; i < min(first + 4 * word + 4, size); ++i)
      words.at[word] |= uint32_t{static_cast<uint8_t>(row[i])} << i % 4 * 8;
  }
  return words;
}

// As team_distance, for rows of `width` bits. Every lane of the team gets it.
template <class Real>
__device__ __noinline__ Real team_bit_distance(Metric metric, const char* a, const char* b,
                                               int width, int lanes) {
  const int size = ceil_div(width, 8);
  int apart = 0, shared = 0;
  for (int first = lane_in(lanes) * 16; first < size; first += lanes * 16) {
    const Vector<uint32_t> x = load_bytes(a, first, size), y = load_bytes(b, first, size);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      apart += __popc(x.at[i] ^ y.at[i]), shared += __popc(x.at[i] & y.at[i]);
  }
  return bit_distance<Real>(metric, team_sum(apart, lanes), team_sum(shared, lanes), width);
}

}  // namespace gpuknn
