// The layout of the tree over rows up to four wide.
//
// The rows are stored in k-d order, padded to four features. Level 0 of the tree is the rows
// themselves; a node of each level above is the bounding box of 32 consecutive nodes below it. The
// top level has at most 32 nodes, so a warp looks at all the children of a node at once.
#pragma once

#include "core/matrix.cuh"

namespace gpuknn {

constexpr int kTreeWidth = 4;
constexpr int kMaxLevels = 7;  // 32^7 > 2^31

struct Level {
  Matrix low, high;  // the corners of each box; the same array at level 0
  int* first_row;    // the lowest row number in each box, which breaks ties; INT_MAX if masked
};

struct Tree {
  Level levels[kMaxLevels];
  int top = 0;
  size_t bytes;

  Tree(void* base, Matrix rows) {
    Arena arena(base);
    for (int count = rows.count;; count = ceil_div(count, kWarp), ++top) {
      const auto corners = [&] {
        const size_t size = size_t{kTreeWidth} * count * real_size(rows.type);
        return matrix_of(arena.take<char>(size), count, kTreeWidth, real_type(rows.type));
      };
      Level& level = levels[top];
      level.low = corners();
      level.high = top == 0 ? level.low : corners();
      level.first_row = arena.take<int>(count);
      if (count <= kWarp) break;
    }
    bytes = arena.bytes();
  }
};

}  // namespace gpuknn
