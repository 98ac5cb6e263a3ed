// The terms of team_distance (core/distance.cuh) in another order, which reads whole cache lines.
// The result is as accurate but has other bits, so it cannot decide a near-tie.
#pragma once

#include "core/distance.cuh"
#include "kmeans/api.h"

namespace gpuknn {

// Calls body(Real{}, std::bool_constant<IsPlain>{}). Plain points and centres are aligned float32.
template <class Body>
void with_plain_apart(const Nearest& job, Body body) {
  const auto bits = [](const Matrix& rows) { return reinterpret_cast<uintptr_t>(rows.data); };
  const bool aligned = (bits(job.points) | bits(job.centres) | row_bytes(job.points)) % 16 == 0;
  if (aligned && job.points.type == Element::float32) return body(float{}, std::true_type{});
  with_real(job.points.type, [&](auto real) { body(real, std::false_type{}); });
}

// As team_distance, from a point to a centre under euclidean, sqeuclidean or cosine. It is NaN if
// the sum over- or underflows, or is 0.
template <class Real, bool IsPlain>
__device__ Real quick_distance(const Nearest& job, int point, int centre, int lanes) {
  constexpr int kPart = Vector<Real>::kSize, kParts = kRun / kPart;
  const int lane = lane_in(lanes), width = job.points.width;
  Real sum = 0, stretch = 0;
#pragma unroll 1
  for (int first = 0; first < width; first += lanes * kRun) {
    const auto start = [&](int part) { return first + (part * lanes + lane) * kPart; };
    const Row<Real> a(job.points, point), b(job.centres, centre);
    Vector<Real> x[kParts] = {}, y[kParts] = {};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if constexpr (!IsPlain) {
        a.load_raw(x[part].at, start(part));
        b.template load_raw<kRealTypes<Real>>(y[part].at, start(part));
      } else if (start(part) < width) {
        x[part] = *reinterpret_cast<const Vector<Real>*>(a.raw() + start(part));
        y[part] = *reinterpret_cast<const Vector<Real>*>(b.raw() + start(part));
      }
    }
    if (job.points.normalisers) {
      // Read only now, so that they take no registers while the rows arrive.
      const Row<Real> a(job.points, point), b(job.centres, centre);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const int at = IsPlain ? 0 : start(part);  // a plain part is never cut short
        if (start(part) < width) a.normalise(x[part].at, at), b.normalise(y[part].at, at);
      }
    }
    Real run = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      run = SquaredGap::add(run, x[i / kPart].at[i % kPart], y[i / kPart].at[i % kPart]);
    if (first % (kWarp * kStretch) == 0) sum += stretch, stretch = 0;
    stretch += run;
  }
  sum = team_sum(sum + stretch, lanes);
  if (left_range(job.metric, sum, true)) return std::numeric_limits<Real>::quiet_NaN();
  const Row<Real> a(job.points, point), b(job.centres, centre);
  return distance_of(job.metric, sum, a.has_no_direction() || b.has_no_direction());
}

// The nearest of some centres by their quick distances.
template <class Real>
class QuickNearest {
 public:
  __device__ void take(Entry<Real> entry) {
    if (entry.row == best_.row) return;
    is_known_ &= entry.value == entry.value;
    second_ = fmin(second_, fmax(entry.value, best_.value));
    if (entry < best_) best_ = entry;
  }

  __device__ Entry<Real> best() const { return best_; }

  // Whether team_distance would choose the same one.
  __device__ bool is_clear(int width) const {
    const Real margin = static_cast<Real>(1 + 5 * direct_error<Real>(width));
    return is_known_ && second_ > best_.value * margin + kSmallSum<Real> &&
           best_.value < kMaxFinite<Real> / 2;
  }

 private:
  Entry<Real> best_ = Entry<Real>::last();
  Real second_ = kInfinity<Real>;
  bool is_known_ = true;
};

}  // namespace gpuknn
