// The distances from queries to an index's centres or entries, among the points of its Space.
#include "core/distance.cuh"
#include "index/api.h"

namespace gpuknn {
namespace {

constexpr int kThreads = 128;

// For a few queries: a team of lanes for each of them and each centre.
__global__ __launch_bounds__(kThreads) void coarse_kernel(Matrix points, Matrix centres,
                                                          Metric metric, int lanes, Output out) {
  follow_earlier_kernel();
  const int blocks = gridDim.x / points.count, query = blockIdx.x / blocks;
  const int centre = blockIdx.x % blocks * (kThreads / lanes) + team_of(threadIdx.x, lanes);
  const float distance = team_distance<float>(metric, {points, points.first + query},
                                              {centres, min(centre, centres.count - 1)}, lanes);
  if (centre < centres.count && lane_in(lanes) == 0) {
    static_cast<float*>(out.data)[query * out.stride + centre] = distance;
  }
}

}  // namespace

size_t measure_centres_bytes(int columns, CoarsePlan plan) {
  return plan.by_product ? product_distances_bytes(columns, plan.product) : 0;
}

void measure_centres(Matrix points, Matrix centres, Metric metric, Output out, CoarsePlan plan,
                     void* workspace, Stream stream) {
  if (metric != Metric::inner_product) metric = Metric::sqeuclidean;
  if (!plan.by_product) {
    const int lanes = lanes_for(ceil_div(points.width, kRun));
    const int64_t blocks = ceil_div(centres.count, kThreads / lanes);
    return launch<coarse_kernel>(early({blocks * points.count, kThreads}), stream, points, centres,
                                 metric, lanes, out);
  }
  for (Matrix some = centres; some.first < centres.count; some.first += some.count) {
    some.count = std::min(plan.product.chunk, centres.count - some.first);
    const Output place{static_cast<float*>(out.data) + some.first, out.stride};
    product_distances({points, some, centres, metric, place, kNoSelf}, plan.product, workspace,
                      nullptr, stream);
  }
}

}  // namespace gpuknn
