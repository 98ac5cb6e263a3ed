// What the tile loop notes about a point's centres, so that later steps can skip it (pruning.cu).
//
// Four lanes share a point's centres, each as groups of eight columns (rank_centres.cuh). A lane's
// two lowest groups and two lowest columns cross in four cells, which hold its two nearest centres.
//
// Bounds are on reaches: Euclidean distances in the frame, which obey the triangle inequality.
// Under cosine they are between unit vectors.
#pragma once

#include "core/bound.cuh"
#include "core/epilogues.cuh"
#include "kmeans/api.h"

namespace gpuknn {

// A group is 8 of the 32 centres from 32 * group: those that one lane sees.
constexpr int kCentresPerGroup = 4 * kGroup;
constexpr int kNoteLanes = 4, kCells = 4;

__device__ inline int centre_at(int group, int lane, int column) {
  return group * kCentresPerGroup + 2 * lane + Scores::row_offset(column & (kGroup - 1));
}

__device__ inline int min3(int a, int b, int c) { return min(min(a, b), c); }

struct alignas(16) Note {
  uint32_t places;  // two of 16 bits, each kGroup * group + column
  // Lower bounds: for cell 0, for the other cells, and for the lane's other centres.
  float first, others, rest;

  // The centre in a cell. It may be past the last one.
  __device__ int centre(int lane, int cell) const {
    return centre_at((places >> cell / 2 * 16 & 0xffff) / kGroup, lane, places >> cell % 2 * 16);
  }

  __device__ void make_first(int cell) {
    const uint32_t swapped = (cell / 2 ? 0xfff8fff8 : 0) | (cell % 2 ? 0x00070007 : 0);
    places = (places & ~swapped) | ((places << 16 | places >> 16) & swapped);
  }
};

// Turns distances and scores into bounds on reaches.
class Reaches {
 public:
  Reaches() = default;

  template <class Real>
  __device__ static Reaches of(Metric metric, int width, double scale) {
    Reaches made;
    made.scale_ = scale, made.is_cosine_ = metric == Metric::cosine;
    made.relative_ = static_cast<float>(8 * direct_error<float>(width));
    const double underflow = 4.0 * std::numeric_limits<Real>::denorm_min();
    made.tiny_ = __double2float_ru(fmax((made.is_cosine_ ? 0x1p-50 : underflow) * scale, 0x1p-40));
    made.max_ = static_cast<float>(fmin(kMaxFinite<Real> / 2 * scale, 0x1p30));
    return made;
  }

  __device__ static Reaches of(const Nearest& job, double scale) {
    return job.centres.type == Element::float64 ? of<double>(job.metric, job.points.width, scale)
                                                : of<float>(job.metric, job.points.width, scale);
  }

  // A centre with a greater reach is also farther by direct subtraction.
  __device__ float widened(float reach) const { return fmaf(reach, relative_, reach) + tiny_; }

  // Bounds for a distance that was computed directly.
  __device__ float above(double distance) const { return widened(reach_of(distance)); }
  __device__ float below(double distance) const { return narrowed(reach_of(distance)); }

  // Bounds for a lifted score that is one itself. `norm` is the point's reach from the centre.
  __device__ float above(float score, const BoundColumns& own, float norm) const {
    return widened(sqrtf(square_of(score, own, norm, 1)));
  }
  __device__ float below(float score, const BoundColumns& own, float norm) const {
    return narrowed(sqrtf(fmaxf(square_of(score, own, norm, -1), 0)));
  }

  // The lower bound in two parts, for a point whose gain is 1. The first is its own.
  __device__ float offset(const BoundColumns& own, float norm) const {
    return square_of(0, own, norm, -1);
  }
  __device__ float below(float score, float offset) const {
    return narrowed(sqrtf(fmaxf(fmaf(score, 2, offset), 0)));
  }

  // Bounds after a move, whatever the rounding.
  __device__ static float raised(float upper, float move) {
    return (upper + move) * (1 + 0x1p-22f);
  }
  __device__ static float lowered(float lower, float move) {
    return (lower - move) * (1 - 0x1p-22f);
  }

 private:
  __device__ float reach_of(double distance) const {
    return static_cast<float>((is_cosine_ ? sqrtf(static_cast<float>(2 * distance)) : distance) *
                              scale_);
  }

  __device__ float narrowed(float reach) const {
    return fminf(reach * (1 - relative_) - tiny_, max_);
  }

  __device__ float square_of(float score, const BoundColumns& own, float norm, float sign) const {
    const float cost = score - own.lift() + 2 * sign * own.lift_error();
    return cost * (2 / own.gain()) + norm * norm * (1 + sign * relative_);
  }

  double scale_;
  float relative_, tiny_, max_;
  bool is_cosine_;
};

}  // namespace gpuknn
