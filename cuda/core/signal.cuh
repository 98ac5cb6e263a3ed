// A number that a kernel hands to the waiting host, through pinned memory. An event or a copy would
// take the host as long as a launch, and would keep the next kernel from starting early.
#pragma once

#include <atomic>

#include "core/basics.cuh"

namespace gpuknn {

// Waits for a kernel to set the number to anything but 0. Returns it, and clears it.
inline double take_signal(volatile double* signal, Stream stream) {
  for (unsigned spins = 1; *signal == 0; ++spins) {
    if (spins % (1 << 16) != 0) continue;
    const cudaError_t state = cudaStreamQuery(static_cast<cudaStream_t>(stream));
    if (state == cudaErrorNotReady) continue;
    check(state);
    break;
  }
  std::atomic_thread_fence(std::memory_order_acquire);
  const double value = *signal;
  *signal = 0;
  return value;
}

}  // namespace gpuknn
