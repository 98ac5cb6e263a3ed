// What the stand-in headers ask of the emulator: running a grid, and the points at which a thread
// waits for others. scheduler.cpp and tensor_core.cpp implement it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace emulator {

constexpr int kMultiprocessors = 3;
constexpr size_t kSharedBytes = 163 * 1024;  // a block's limit at compute capability 8.0

struct Index {
  unsigned x;
};

struct alignas(16) Bytes16 {
  uint64_t low, high;
};

// As a default argument, the place of the call.
struct Site {
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
  const char* file;
  int line;
};

// Calls `kernel` once for each thread. Throws on a launch that a GPU rejects, and on divergence.
void run_grid(int64_t blocks, int threads, size_t shared_bytes,
              const std::function<void()>& kernel);
char* dynamic_shared();
int64_t& count_launches(const char* kernel);  // a new counter, for reached.py

int sync_block(bool vote, Site site);  // returns the number of true votes
void sync_warp(unsigned mask, Site site);
uint32_t warp_or(unsigned mask, uint32_t bits, Site site);
uint64_t shuffle(unsigned mask, uint64_t value, int source_lane, Site site);

void load_matrices(uint32_t* to, uint64_t row_low, uint64_t row_high, Site site);
void mma(float* c, const uint32_t* a, uint32_t b0, uint32_t b1, Site site);
enum class Integers { int8, uint8, bits };  // of b; a is int8 unless both are bits
void mma(Integers type, int* c, const uint32_t* a, uint32_t b0, uint32_t b1, Site site);

Bytes16 copy_async(Bytes16* to, Bytes16 value);  // returns garbage
void commit_copies();
void wait_copies(int pending);

float half_to_float(uint16_t bits);
uint16_t round_to_half(double value, double (*round_to_integer)(double));

}  // namespace emulator

extern __attribute__((visibility("hidden"))) emulator::Index threadIdx, blockIdx, blockDim, gridDim;
