// The shape of a launch.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gpuknn {

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  int cluster = 1;
  bool starts_early = false;
};

// Programmatic dependent launch: the blocks are placed while the kernel before them still runs,
// which saves a chain of short kernels its gaps. See follow_earlier_kernel in launch.cuh.
inline Grid early(Grid grid) {
  grid.starts_early = true;
  return grid;
}

}  // namespace gpuknn
