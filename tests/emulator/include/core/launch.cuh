// Stands in for cuda/core/launch.cuh: a launch runs the whole grid before it returns.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <utility>

#include "core/error.cuh"
#include "core/grid.cuh"

namespace gpuknn {

using emulator::dynamic_shared;

inline thread_local int64_t threads_that_followed;
inline void follow_earlier_kernel() { ++threads_that_followed; }

// A block that waits for the host would wait for ever, so every reading is a second later.
inline uint64_t nanoseconds() {
  static uint64_t time;
  return time += 1'000'000'000;
}

// Here a call's kernel is a function of the addresses of its arguments.
template <auto Kernel, class Type = decltype(Kernel)>
struct Unpacking;

template <auto Kernel, class... Parameters>
struct Unpacking<Kernel, void (*)(Parameters...)> {
  template <size_t... I>
  static void run_with(void** arguments, std::index_sequence<I...>) {
    Kernel(*static_cast<Parameters*>(arguments[I])...);
  }
  static void run(void** arguments) {
    run_with(arguments, std::index_sequence_for<Parameters...>{});
  }
};

inline void start_kernel(const KernelCall& call, void* /*stream*/) {
  const Grid& grid = call.grid;
  if (grid.cluster != 1) throw std::runtime_error("emulator: the card has no clusters");
  const auto kernel = reinterpret_cast<void (*)(void**)>(const_cast<void*>(call.kernel));
  threads_that_followed = 0;
  emulator::run_grid(grid.blocks, grid.threads, grid.shared_bytes, [&] { kernel(call.arguments); });
  if (grid.starts_early && threads_that_followed != grid.blocks * grid.threads)
    throw std::runtime_error("emulator: a thread started early, and did not wait");
}

template <auto Kernel>
const char* signature() {
  return __PRETTY_FUNCTION__;
}

// Every kernel that can be launched gets its counter as the program is loaded.
template <auto Kernel>
inline int64_t& launches = emulator::count_launches(signature<Kernel>());

template <auto Kernel, class... Args>
void launch(Grid grid, void* stream, Args... args) {
  if (grid.blocks == 0) return;
  ++launches<Kernel>;
  start_with(Kernel, reinterpret_cast<const void*>(&Unpacking<Kernel>::run), grid, stream, args...);
}

}  // namespace gpuknn
