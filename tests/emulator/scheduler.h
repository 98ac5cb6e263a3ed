// The rendezvous on which every collective is built.
#pragma once

#include "emulator.h"

namespace emulator {

// What a lane brings to a collective and takes from it.
struct Operands {
  uint64_t in[2];
  const void* source;
  void* target;
  uint64_t out;
};

struct Collective {
  const char* name;
  // Does the whole warp's work, given 32 operands and a bit for each lane that has not exited.
  void (*combine)(Operands* lanes, uint32_t live);
  bool needs_every_lane = false;
};

// Suspends the thread until its warp has arrived and been combined. Returns the lane's `out`.
uint64_t meet(const Collective& collective, Site site, uint64_t in0, uint64_t in1 = 0,
              const void* source = nullptr, void* target = nullptr);

}  // namespace emulator
