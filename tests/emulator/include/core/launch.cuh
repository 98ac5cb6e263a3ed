// Stands in for cuda/core/launch.cuh: a launch runs the whole grid before it returns.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>

#include "core/error.cuh"
#include "core/grid.cuh"

namespace gpuknn {

using emulator::dynamic_shared;

inline thread_local int64_t threads_that_followed;
inline void follow_earlier_kernel() { ++threads_that_followed; }

template <auto Kernel, class... Args>
void launch(Grid grid, void* /*stream*/, Args... args) {
  if (grid.blocks == 0) return;
  if (grid.cluster != 1) throw std::runtime_error("emulator: the card has no clusters");
  threads_that_followed = 0;
  emulator::run_grid(grid.blocks, grid.threads, grid.shared_bytes, [&] { Kernel(args...); });
  if (grid.starts_early && threads_that_followed != grid.blocks * grid.threads)
    throw std::runtime_error("emulator: a thread started early, and did not wait");
}

}  // namespace gpuknn
