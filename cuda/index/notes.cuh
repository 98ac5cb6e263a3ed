// How a kernel tells the host of a query's effort, and of whether its answer can be trusted.
#pragma once

#include "core/basics.cuh"
#include "index/api.h"

namespace gpuknn {

// One thread calls this for a query. The notes are on the host, so most queries write none.
__device__ inline void note(const Margin& margin, int query, int effort, Verdict verdict) {
  if (verdict != Verdict::sure || margin.notes_all)
    margin.notes[query] = 4 * effort + static_cast<int>(verdict);
}

}  // namespace gpuknn
