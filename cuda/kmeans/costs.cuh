// What a point costs in k-means++ and in the inertia.
#pragma once

#include "core/basics.cuh"
#include "kmeans/api.h"

namespace gpuknn {

constexpr int kCostBlock = 1024;  // points that share a partial sum of costs

template <class Real>
__device__ double cost_of(const Costs& costs, Real distance) {
  return costs.squared ? double{distance} * distance : distance;
}

// A point of no weight adds nothing, even if its cost has overflowed.
__device__ inline double weighted(const Costs& costs, int64_t i, double cost) {
  const double weight = costs.weights ? costs.weights[i] : 1;
  return weight != 0 ? weight * cost : 0;
}

template <class Real>
__device__ double weighted_cost(const Costs& costs, int64_t i) {
  return weighted(costs, i, cost_of(costs, static_cast<const Real*>(costs.distances)[i]));
}

}  // namespace gpuknn
