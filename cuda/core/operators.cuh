// One small operator for each way in which a metric combines two rows, feature by feature.
#pragma once

#include "core/basics.cuh"

namespace gpuknn {

struct Sum {
  template <class Real>
  __device__ static Real join(Real a, Real b) {
    return a + b;
  }
};

struct SquaredGap : Sum {
  template <class Real>
  __device__ static Real add(Real sum, Real a, Real b) {
    return fma(a - b, a - b, sum);
  }
};

struct NegatedProduct : Sum {
  template <class Real>
  __device__ static Real add(Real sum, Real a, Real b) {
    return fma(-a, b, sum);
  }
};

struct AbsoluteGap : Sum {
  template <class Real>
  __device__ static Real add(Real sum, Real a, Real b) {
    return sum + fabs(a - b);
  }
};

struct AbsoluteTotal : Sum {
  template <class Real>
  __device__ static Real add(Real sum, Real a, Real b) {
    return sum + fabs(a + b);
  }
};

struct Unequal : Sum {
  template <class Real>
  __device__ static Real add(Real sum, Real a, Real b) {
    return a != b ? sum + 1 : sum;
  }
};

struct MaxGap {
  template <class Real>
  __device__ static Real join(Real a, Real b) {
    return fmax(a, b);
  }
  template <class Real>
  __device__ static Real add(Real max_gap, Real a, Real b) {
    return fmax(max_gap, fabs(a - b));
  }
};

// In double, the next three are calls: inlined for every pair, they would double the build time.

struct PoweredGap : Sum {
  double p;
  __device__ float add(float sum, float a, float b) const {
    return sum + __powf(fabsf(a - b), static_cast<float>(p));
  }
  __device__ double add(double sum, double a, double b) const { return sum + power(a - b, p); }
  __device__ __noinline__ static double power(double x, double p) { return pow(fabs(x), p); }
};

// For values of at most an eighth of the largest.
struct RelativeGap : Sum {
  __device__ static float add(float sum, float a, float b) {
    return a != b ? sum + __fdividef(fabsf(a - b), fabsf(a) + fabsf(b)) : sum;
  }
  __device__ __noinline__ static double add(double sum, double a, double b) {
    return a != b ? sum + fabs(a - b) / (fabs(a) + fabs(b)) : sum;
  }
};

// a log(a / m) + b log(b / m), where m is their mean. The two terms cancel when a is near b, so
// there it is written in t = (a - b) / (a + b).
struct Divergence : Sum {
  __device__ static float add(float sum, float a, float b) {
    const float t = a != b ? __fdividef(fabsf(a - b), a + b) : 0, u = t * t;
    float series = 1.f / 120;
#pragma unroll
    for (int n = 7; n > 0; --n) series = fmaf(series, u, 1.f / (n * (2 * n - 1)));
    const float logs = (1 + t) * __logf(1 + t) + (t < 1 ? (1 - t) * __logf(1 - t) : 0);
    return fmaf((a + b) / 2, t < 0.5f ? u * series : logs, sum);
  }
  __device__ __noinline__ static double add(double sum, double a, double b) {
    const double t = a != b ? fabs(a - b) / (a + b) : 0;
    const double up = log1p(t), down = t < 1 ? log1p(t < 0.5 ? -t * t : -t) : 0;
    return fma((a + b) / 2, (t < 0.5 ? 2 * t : 1 + t) * up + (1 - t) * down, sum);
  }
};

}  // namespace gpuknn
