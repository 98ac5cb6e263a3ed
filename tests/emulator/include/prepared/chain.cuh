// Stands in for cuda/prepared/chain.cuh. The calls' arguments must outlive it.
#pragma once

#include <vector>

#include "core/basics.cuh"

namespace gpuknn {

class KernelChain {
 public:
  explicit KernelChain(const std::vector<KernelCall>& calls) : calls_(calls) {}

  void launch(Stream stream) const {
    for (const KernelCall& call : calls_) start_kernel(call, stream);
  }

 private:
  std::vector<KernelCall> calls_;
};

}  // namespace gpuknn
