// What the planner needs to know about the card and about this build.
#include <cstring>

#include "core/api.h"
#include "core/error.cuh"

namespace gpuknn {
namespace {

// The Hopper loop exists only in sm_90a code, which a Hopper card does not load if the build left
// it out or if the driver is told to compile the PTX. The launch bound tells the host which it got.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ __launch_bounds__(64) void probe() {}
#else
__global__ __launch_bounds__(32) void probe() {}
#endif

}  // namespace

const char* compiled_architectures() { return GPUKNN_ARCHITECTURES; }

int toolkit_version() { return CUDART_VERSION; }

int driver_version() {
  int version;
  check(cudaDriverGetVersion(&version));
  return version;
}

int device_count() {
  int count;
  check(cudaGetDeviceCount(&count));
  return count;
}

Card current_card() {
  int device;
  check(cudaGetDevice(&device));
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, device));
  cudaFuncAttributes code;
  check(cudaFuncGetAttributes(&code, probe));

  Card card{};
  std::memcpy(card.name, properties.name, sizeof card.name - 1);
  card.major = properties.major;
  card.minor = properties.minor;
  card.multiprocessors = properties.multiProcessorCount;
  card.shared_memory = static_cast<int>(properties.sharedMemPerBlockOptin);
  card.wgmma = code.maxThreadsPerBlock == 64;
  return card;
}

}  // namespace gpuknn
