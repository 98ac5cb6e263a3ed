// CUDA failures travel as C++ exceptions, which the Cython wrapper turns into Python's.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace gpuknn {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears the error, so that the next call starts clean
  throw std::runtime_error(std::string(cudaGetErrorName(status)) + ": " +
                           cudaGetErrorString(status));
}

}  // namespace gpuknn
