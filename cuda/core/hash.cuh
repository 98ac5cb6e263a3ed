// Tables of row numbers in shared memory. A free slot holds -1.
#pragma once

#include "core/basics.cuh"

namespace gpuknn {

// The fewest bits, from 1, that number this many slots.
constexpr int bits_for(int slots) {
  int bits = 1;
  while (1 << bits < slots) ++bits;
  return bits;
}

__device__ inline int hash_of(int row, int bits) { return row * 0x9E3779B1u >> (32 - bits); }

// Adds a row to a set that has room, and returns whether it is new there.
__device__ inline bool insert_new(int* set, int bits, int row) {
  for (int slot = hash_of(row, bits);; slot = (slot + 1) & ((1 << bits) - 1)) {
    const int there = atomicCAS(set + slot, -1, row);
    if (there == -1 || there == row) return there == -1;
  }
}

}  // namespace gpuknn
