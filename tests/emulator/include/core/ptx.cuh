// Stands in for cuda/core/ptx.cuh. Addresses are dereferenced here, where the sanitizers see
// them.
#pragma once

#include <cuda_runtime.h>

#include "core/api.h"

namespace gpuknn {

inline uint32_t warp_or(uint32_t bits, emulator::Site site = {}) {
  return emulator::warp_or(~0u, bits, site);
}

inline void sync_half_block(emulator::Site site = {}) { __syncthreads(site); }

inline void prefetch_l2(const void*) {}
inline void prefetch_l1(const void*) {}

inline float approximate_sqrt(float value) {
  return std::fpclassify(value) == FP_SUBNORMAL ? 0 : sqrtf(value);
}

inline float approximate_inverse(float value) { return 1 / value; }

inline float approximate_inverse_sqrt(float value) { return 1 / sqrtf(value); }

inline void load_matrices(uint32_t (&to)[4], const void* row, emulator::Site site = {}) {
  const auto& halves = *static_cast<const emulator::Bytes16*>(row);
  emulator::load_matrices(to, halves.low, halves.high, site);
}

inline void mma_16x8x16(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                        emulator::Site site = {}) {
  emulator::mma(c, a, b0, b1, site);
}

template <OperandType Type>
void mma_integers(int* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                  emulator::Site site = {}) {
  using emulator::Integers;
  constexpr Integers kRows = Type == OperandType::int8    ? Integers::int8
                             : Type == OperandType::uint8 ? Integers::uint8
                                                          : Integers::bits;
  emulator::mma(kRows, c, a, b0, b1, site);
}

// The destination holds garbage from now until the wait that covers the copy.
inline void copy_async(void* to, const void* from) {
  auto* destination = static_cast<emulator::Bytes16*>(to);
  *destination = emulator::copy_async(destination, *static_cast<const emulator::Bytes16*>(from));
}

inline void copy_async_if(bool is_wanted, void* to, const void* from) {
  if (is_wanted) copy_async(to, from);
}

using emulator::commit_copies;

template <int Pending>
void wait_copies() {
  emulator::wait_copies(Pending);
}

}  // namespace gpuknn
