// Entries of a distance matrix that the tensor cores could not give are left as NaN, and counted by
// region, so that the repair finds them without reading the whole matrix.
#pragma once

#include "core/basics.cuh"

namespace gpuknn {

struct Marks {
  static constexpr int kQueries = 16, kRows = 64;  // one count
  static constexpr int kRegionQueries = 4 * kQueries,
                       kRegionRows = 2 * kRows;  // one block of a repair
  // With more marks than this in a region, computing all of it beats fetching two rows for each.
  static constexpr int kMaxSparse = 192;

  uint16_t* counts;
  int stride;

  __device__ int in_region(int first_query, int first_row) const {
    const uint16_t* count = counts + int64_t{first_query / kQueries} * stride + first_row / kRows;
    int sum = 0;
    for (int i = 0; i < 8; ++i) sum += count[i / 2 * stride + i % 2];
    return sum;
  }
};

// Recomputes the marked entries of the crowded regions. (distances.cu)
void repair_crowded(Matrix queries, Matrix rows, Metric metric, Output out, Marks marks,
                    Stream stream);

}  // namespace gpuknn
