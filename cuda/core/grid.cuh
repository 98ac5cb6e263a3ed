// The shape of a launch, and what takes note of launches in order to repeat them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace gpuknn {

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  int cluster = 1;
  bool starts_early = false;
};

// Programmatic dependent launch: the blocks are placed while the kernel before them still runs,
// which saves a chain of short kernels its gaps. See follow_earlier_kernel in launch.cuh.
inline Grid early(Grid grid) {
  grid.starts_early = true;
  return grid;
}

struct KernelCall {
  const void* kernel;
  Grid grid;
  void** arguments;  // the address of each
  const size_t* sizes;
  int n_arguments;
};

// While a thread has one, it is told of all the work that the thread queues: see prepared/api.h.
class Recorder {
 public:
  virtual void add(const KernelCall& call) = 0;
  virtual void spoil() = 0;  // for work that is no kernel, or whose result the host reads

 protected:
  ~Recorder() = default;
};

inline thread_local Recorder* recorder = nullptr;

inline void start_kernel(const KernelCall& call, void* stream);  // in launch.cuh

// The first parameter gives the types that the arguments are converted to.
template <class... Parameters>
void start_with(void (*)(Parameters...), const void* kernel, Grid grid, void* stream,
                std::common_type_t<Parameters>... arguments) {
  void* addresses[] = {&arguments..., nullptr};
  static constexpr size_t kSizes[] = {sizeof(Parameters)..., 0};
  const KernelCall call{kernel, grid, addresses, kSizes, sizeof...(Parameters)};
  start_kernel(call, stream);
  if (recorder) recorder->add(call);
}

}  // namespace gpuknn
