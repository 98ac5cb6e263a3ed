// Kernels that run one after another, and are launched together as a CUDA graph.
//
// The graph is built node by node. Capturing a stream would be shorter, but while that lasts any
// other thread's cudaDeviceSynchronize fails.
#pragma once

#include <memory>
#include <vector>

#include "core/basics.cuh"

namespace gpuknn {

class KernelChain {
 public:
  explicit KernelChain(const std::vector<KernelCall>& calls) {
    cudaGraph_t graph;
    check(cudaGraphCreate(&graph, 0));
    const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(graph, cudaGraphDestroy);
    cudaGraphNode_t before = nullptr;
    for (const KernelCall& call : calls) {
      // Drivers before CUDA 12.3 have only plain edges. The kernel's wait then ends at once.
      const bool overlaps = before && call.grid.starts_early && driver_version() >= 12030;
      const cudaGraphNode_t node = add_node(graph, call, overlaps ? nullptr : before);
      if (overlaps) add_early_edge(graph, before, node);
      before = node;
    }
    check(cudaGraphInstantiate(&executable_, graph, 0));
  }

  KernelChain(const KernelChain&) = delete;
  ~KernelChain() { cudaGraphExecDestroy(executable_); }

  void launch(Stream stream) const {
    check(cudaGraphLaunch(executable_, static_cast<cudaStream_t>(stream)));
  }

 private:
  static void add_early_edge(cudaGraph_t graph, cudaGraphNode_t from, cudaGraphNode_t to) {
    cudaGraphEdgeData edge{};
    edge.from_port = cudaGraphKernelNodePortProgrammatic;
    edge.type = cudaGraphDependencyTypeProgrammatic;
#if CUDART_VERSION >= 13000
    check(cudaGraphAddDependencies(graph, &from, &to, &edge, 1));
#else
    check(cudaGraphAddDependencies_v2(graph, &from, &to, &edge, 1));
#endif
  }

  static cudaGraphNode_t add_node(cudaGraph_t graph, const KernelCall& call,
                                  cudaGraphNode_t before) {
    cudaKernelNodeParams parameters{};
    parameters.func = const_cast<void*>(call.kernel);
    parameters.gridDim = dim3(static_cast<unsigned>(call.grid.blocks));
    parameters.blockDim = dim3(call.grid.threads);
    parameters.sharedMemBytes = static_cast<unsigned>(call.grid.shared_bytes);
    parameters.kernelParams = call.arguments;
    cudaGraphNode_t node;
    check(cudaGraphAddKernelNode(&node, graph, before ? &before : nullptr, before ? 1 : 0,
                                 &parameters));
    if (call.grid.cluster > 1) {
      cudaKernelNodeAttrValue cluster{};
      cluster.clusterDim = {static_cast<unsigned>(call.grid.cluster), 1, 1};
      check(cudaGraphKernelNodeSetAttribute(node, cudaLaunchAttributeClusterDimension, &cluster));
    }
    return node;
  }

  cudaGraphExec_t executable_;
};

}  // namespace gpuknn
