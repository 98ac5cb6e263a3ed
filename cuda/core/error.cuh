// CUDA failures travel as C++ exceptions, which the Cython wrapper turns into Python's.
#pragma once

#include <cuda_runtime.h>

namespace gpuknn {

// In arrays.cu, which spares every other file the compiling of <string>.
[[noreturn]] void fail(cudaError_t status);

inline void check(cudaError_t status) {
  if (status != cudaSuccess) fail(status);
}

}  // namespace gpuknn
