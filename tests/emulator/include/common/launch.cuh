// Stands in for cuda/common/launch.cuh: a launch runs the whole grid before it returns.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>

#include "common/error.cuh"

namespace gpuknn {

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  int cluster = 1;
};

using emulator::dynamic_shared;

template <auto Kernel, class... Args>
void launch(Grid grid, void* /*stream*/, Args... args) {
  if (grid.blocks == 0) return;
  if (grid.cluster != 1) throw std::runtime_error("emulator: the card has no clusters");
  emulator::run_grid(grid.blocks, grid.threads, grid.shared_bytes, [&] { Kernel(args...); });
}

}  // namespace gpuknn
