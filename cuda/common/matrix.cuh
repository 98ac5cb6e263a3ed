// Reading rows of a Matrix, whatever their width and alignment.
#pragma once

#include "common/basics.cuh"

namespace gpuknn {

// Which row of the array is row i of the view.
__device__ inline int row_number(const Matrix& matrix, int i) {
  return matrix.ids ? matrix.ids[matrix.first + i] : matrix.first + i;
}

// Products that the compiler may not fuse into a later sum, so that every kernel rounds alike.
__device__ inline float rounded_product(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double rounded_product(double a, double b) { return __dmul_rn(a, b); }

template <class T>
struct alignas(16) Vector {
  static constexpr int kSize = 16 / sizeof(T);
  T at[kSize];
};

// One row of an array, read as Real. Rows with an inverse norm are read as unit vectors.
template <class Real>
class Row {
 public:
  Row() = default;

  __device__ Row(const Matrix& matrix, int64_t number)
      : data_(static_cast<const char*>(matrix.data) +
              number * matrix.width * (matrix.is_double ? 8 : 4)),
        width_(matrix.width),
        is_double_(matrix.is_double),
        factor_(matrix.inverse_norms ? static_cast<Real>(matrix.inverse_norms[number]) : 1) {}

  __device__ int width() const { return width_; }

  // True only for a zero row under cosine.
  __device__ bool has_no_direction() const { return factor_ == 0; }

  // Reads the N features from `first`, a multiple of four. Those past the width are 0.
  template <int N>
  __device__ void load(Real (&values)[N], int first) const {
    load_unscaled(values, first);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = scaled(values[i]);
  }

  // The two halves of load, for callers that have other work to do while the values arrive.
  template <int N>
  __device__ void load_unscaled(Real (&values)[N], int first) const {
    if (sizeof(Real) == 8 && is_double_) {
      load_as<Real>(values, first);
    } else {
      load_as<float>(values, first);
    }
  }
  __device__ Real scaled(Real value) const { return rounded_product(value, factor_); }

  __device__ Real operator[](int feature) const {
    const Real value = sizeof(Real) == 8 && is_double_
                           ? reinterpret_cast<const Real*>(data_)[feature]
                           : reinterpret_cast<const float*>(data_)[feature];
    return scaled(value);
  }

 private:
  template <class Stored, int N>
  __device__ void load_as(Real (&values)[N], int first) const {
    constexpr int kSize = Vector<Stored>::kSize;
    const Stored* from = reinterpret_cast<const Stored*>(data_) + first;
    if (reinterpret_cast<uintptr_t>(data_) % 16 == 0 && first + N <= width_) {
#pragma unroll
      for (int i = 0; i < N; i += kSize) {
        const auto vector = *reinterpret_cast<const Vector<Stored>*>(from + i);
#pragma unroll
        for (int j = 0; j < kSize; ++j) values[i + j] = vector.at[j];
      }
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = first + i < width_ ? from[i] : 0;
    }
  }

  const char* data_;
  int width_;
  bool is_double_;
  Real factor_;
};

}  // namespace gpuknn
