// Stands in for the CUDA runtime under the objects that nvcc compiled. A launch is reported to
// `listener`, and nothing runs: whatever the host reads back is zero.
#include <cuda_runtime.h>

#include <cstring>
#include <map>

namespace {

std::map<const void*, const char*>& kernel_names() {
  static std::map<const void*, const char*> names;
  return names;
}

}  // namespace

extern "C" {

void (*listener)(const char* kernel, unsigned blocks, unsigned threads, size_t shared,
                 unsigned cluster);

void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name) {
  kernel_names()[kernel] = name;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
  unsigned cluster = 1;
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    if (config->attrs[i].id == cudaLaunchAttributeClusterDimension)
      cluster = config->attrs[i].val.clusterDim.x;
  }
  listener(kernel_names().at(kernel), config->gridDim.x, config->blockDim.x,
           config->dynamicSmemBytes, cluster);
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  return *attributes = {}, cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void*, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  if (kind == cudaMemcpyDeviceToHost) std::memset(to, 0, bytes);
  return cudaSuccess;
}

// The linker gives this every other name of the runtime.
int succeed() { return 0; }

}  // extern "C"
