// What each metric does before, and after, its operator. doc/metrics.md has the definitions.
#pragma once

#include "core/distance.cuh"

namespace gpuknn {

// These take two passes over the features: the denominator, then the numerator.
__host__ __device__ inline bool is_ratio(Metric metric) {
  return metric == Metric::braycurtis || metric == Metric::jaccard;
}

template <class Real>
__device__ Real operand(Metric metric, Real value) {
  if (metric == Metric::hellinger) return sqrt(value);
  if (metric == Metric::jaccard) return value != 0;
  // RelativeGap cannot take these. NaN sends their pairs to careful_distance.
  if (metric == Metric::canberra && fabs(value) > kMaxFinite<Real> / 8) {
    return std::numeric_limits<Real>::quiet_NaN();
  }
  return value;
}

// Calls body(operator).
template <class Body>
__device__ __forceinline__ void with_operator(Formula formula, bool denominator, Body body) {
  switch (formula.metric) {
    case Metric::inner_product:
      return body(NegatedProduct{});
    case Metric::chebyshev:
      return body(MaxGap{});
    case Metric::minkowski:
      return body(PoweredGap{{}, formula.p});
    case Metric::canberra:
      return body(RelativeGap{});
    case Metric::jensenshannon:
      return body(Divergence{});
    case Metric::hamming:
      return body(Unequal{});
    case Metric::manhattan:
    case Metric::braycurtis:
    case Metric::jaccard:
      return denominator ? body(AbsoluteTotal{}) : body(AbsoluteGap{});
    default:
      return body(SquaredGap{});
  }
}

// The distance of a pair that working precision could not give, one feature after another in
// double. Rare, except for haversine, which has no sum to speak of.
__device__ __noinline__ inline double careful_distance(Formula formula, Row<double> a,
                                                       Row<double> b) {
  const Metric metric = formula.metric;
  if (metric == Metric::haversine) {
    // The haversine and its complement, each without cancellation, so that antipodes are accurate.
    constexpr double kPerTurn = 0.15915494309189535;
    const auto square = [](double x) { return x * x; };
    double sine, cosine;
    sincospi((a[1] - b[1]) * kPerTurn, &sine, &cosine);
    const double parallels = cospi(2 * a[0] * kPerTurn) * cospi(2 * b[0] * kPerTurn);
    const double near = square(sinpi((a[0] - b[0]) * kPerTurn)) + parallels * square(sine);
    const double far = square(sinpi((a[0] + b[0]) * kPerTurn)) + parallels * square(cosine);
    return 2 * atan2(sqrt(fmax(near, 0.)), sqrt(fmax(far, 0.)));
  }
  double unit = 0, sum = 0, total = 0;
  for (int i = 0; i < a.width(); ++i) unit = MaxGap::add(unit, a[i] / 2, b[i] / 2);
  if (unit == 0) return 0;
  for (int i = 0; i < a.width(); ++i) {
    const double x = a[i], y = b[i], gap = fabs(x / 2 - y / 2) / unit;
    if (metric == Metric::minkowski) {
      sum += PoweredGap::power(gap, formula.p);
    } else if (metric == Metric::braycurtis) {
      sum += gap, total += fabs(x / 2 + y / 2) / unit;
    } else if (metric == Metric::canberra) {
      sum = fmax(fabs(x), fabs(y)) > 1 ? RelativeGap::add(sum, x / 2, y / 2)
                                       : RelativeGap::add(sum, x, y);
    } else if (metric == Metric::hellinger) {
      sum = SquaredGap::add(sum, sqrt(x), sqrt(y));
    } else {
      sum = Divergence::add(sum, x, y);
    }
  }
  if (metric == Metric::minkowski) return PoweredGap::power(sum, 1 / formula.p) * unit * 2;
  if (metric == Metric::braycurtis) return sum / total;
  return metric == Metric::canberra ? sum : sqrt(sum / 2);
}

// The distance that a sum stands for under a metric with no product form, or -1 if only
// careful_distance can tell. `earlier` is the denominator of a ratio.
template <class Real>
__device__ Real formula_distance(Formula formula, Real sum, Real earlier, const Row<Real>& a,
                                 const Row<Real>& b) {
  const auto in_range = [](Real x) { return x >= kSmallSum<Real> && x <= kMaxFinite<Real>; };
  switch (formula.metric) {
    case Metric::haversine:
      return -1;
    case Metric::hamming:
      return sum / a.width();
    case Metric::jaccard:  // a feature of both rows is twice in `earlier`, and not in `sum`
      return sum > 0 ? 2 * sum / (earlier + sum) : 0;
    case Metric::braycurtis:
      return sum == 0 ? 0 : in_range(sum) && in_range(earlier) ? sum / earlier : -1;
    case Metric::canberra:
      return sum <= kMaxFinite<Real> ? sum : -1;
    case Metric::minkowski: {
      // The error of a float power grows with the logarithm of the gap.
      const double root = PoweredGap::power(sum, 1 / formula.p);
      const bool accurate = sizeof(Real) == 8 || (root > 0x1p-24 && root < 0x1p24);
      return in_range(sum) && accurate ? static_cast<Real>(root) : -1;
    }
    case Metric::hellinger:
    case Metric::jensenshannon: {
      if (a.has_no_direction() || b.has_no_direction()) {
        if (a.has_no_direction() == b.has_no_direction()) return 0;
        return formula.metric == Metric::hellinger ? 1 : static_cast<Real>(0.8325546111576978);
      }
      // Dividing a row by its sum rounds it, which matters between near rows.
      const Real distance = sqrt(sum / 2);
      return sizeof(Real) == 8 || distance > Real{1} / 64 ? distance : -1;
    }
    default:
      return sum;
  }
}

}  // namespace gpuknn
