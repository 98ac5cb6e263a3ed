// Reading rows of a Matrix, whatever their type, width and alignment.
#pragma once

#include "core/elements.cuh"
#include "core/ptx.cuh"

namespace gpuknn {

// All the rows of an array.
__host__ __device__ inline Matrix matrix_of(const void* data, int count, int width,
                                            Element type = Element::float32) {
  return {data, width, type, 0, count};
}

// Which row of the array is row i of the view.
__device__ inline int row_number(const Matrix& matrix, int i) {
  return matrix.ids ? matrix.ids[matrix.first + i] : matrix.first + i;
}

// As Row::has_no_direction, for row i of a view of any type.
__device__ inline bool has_no_direction(const Matrix& matrix, int i) {
  return matrix.normalisers && matrix.normalisers[row_number(matrix, i)].factor == 0;
}

// Reads an element as a little-endian integer, from any address.
__device__ inline uint64_t load_bits(const Strided& array, int64_t row, int64_t column) {
  const auto* const from = static_cast<const unsigned char*>(array.data) + row * array.row_stride +
                           column * array.column_stride;
  const int size = array.item_size;
  if ((reinterpret_cast<uintptr_t>(from) & (size - 1)) == 0) {
    if (size == 1) return *from;
    if (size == 2) return *reinterpret_cast<const uint16_t*>(from);
    if (size == 4) return *reinterpret_cast<const uint32_t*>(from);
    if (size == 8) return *reinterpret_cast<const uint64_t*>(from);
  }
  uint64_t bits = 0;
  for (int i = 0; i < size; ++i) bits |= uint64_t{from[i]} << 8 * i;
  return bits;
}

// out[to] = table[from]
__device__ inline void copy_item(const Items& table, int64_t from, void* out, int64_t to) {
  const auto copy = [&](auto item) {
    using Item = decltype(item);
    static_cast<Item*>(out)[to] = static_cast<const Item*>(table.data)[from];
  };
  const int size = table.item_size;
  size == 8   ? copy(uint64_t{})
  : size == 4 ? copy(uint32_t{})
  : size == 2 ? copy(uint16_t{})
              : copy(uint8_t{});
}

// Whether every row can be read in place as vectors of Real.
template <class Real>
__device__ bool is_aligned(const Matrix& matrix) {
  constexpr Element kReal = sizeof(Real) == 8 ? Element::float64 : Element::float32;
  return matrix.type == kReal && matrix.width % Vector<Real>::kSize == 0 &&
         reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0;
}

// One row of an array, read as Real, and normalised if the matrix says so. Real must be as wide as
// the type that the matrix is computed in.
template <class Real>
class Row {
 public:
  Row() = default;

  __device__ Row(const Matrix& matrix, int64_t number)
      : data_(static_cast<const char*>(matrix.data) + number * row_bytes(matrix)),
        width_(matrix.width),
        type_(matrix.type),
        is_normalised_(matrix.normalisers),
        mean_(0),
        factor_(1),
        rest_(0) {
    if (!is_normalised_) return;
    const Normaliser normaliser = matrix.normalisers[number];
    mean_ = static_cast<Real>(normaliser.mean);
    factor_ = static_cast<Real>(normaliser.factor);
    rest_ = static_cast<Real>((mean_ - normaliser.mean) * normaliser.factor);
  }

  __device__ int width() const { return width_; }
  __device__ Element type() const { return type_; }
  __device__ const char* bytes() const { return data_; }

  // True only for a row that cannot be normalised, such as a zero row under cosine.
  __device__ bool has_no_direction() const { return factor_ == 0; }

  // Reads the N features from `first`, a multiple of N. Those past the width are 0.
  template <unsigned Types = kRowTypes<Real>, int N>
  __device__ void load(Real (&values)[N], int first) const {
    load_raw<Types>(values, first);
    normalise(values, first);
  }

  // The two halves of load, for callers that have other work to do while the values arrive.
  // It spells out with_stored, since a lambda that refers to the Row changes the machine code.
  template <unsigned Types = kRowTypes<Real>, int N>
  __device__ void load_raw(Real (&values)[N], int first) const {
    if constexpr (constexpr unsigned kRest = Types & (Types - 1); kRest != 0) {
      if (type_ != kFirstOf<Types>) return load_raw<kRest>(values, first);
    }
    load_as<typename ElementTraits<kFirstOf<Types>>::Stored>(values, first);
  }

  template <int N>
  __device__ void normalise(Real (&values)[N], int first) const {
    if (!is_normalised_) return;
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = first + i < width_ ? normalised(values[i]) : 0;
  }

  // The stored values, for a row of a matrix that is_aligned.
  __device__ const Real* raw() const { return reinterpret_cast<const Real*>(data_); }

  __device__ Real operator[](int feature) const {
    return normalised(with_stored<Real>(type_, [data = data_, feature](auto stored, auto) {
      return widen<Real>(reinterpret_cast<const decltype(stored)*>(data)[feature]);
    }));
  }

  // Asks for as much of the row as a team reads first.
  __device__ void prefetch_start() const {
    for (int feature = 0; feature < min(width_, 128); feature += 16)
      prefetch_l2(data_ + feature * stored_size(type_));
  }

 private:
  __device__ Real normalised(Real value) const { return fma(value - mean_, factor_, rest_); }

  template <class Stored, int N>
  __device__ void load_as(Real (&values)[N], int first) const {
    constexpr int kSize = std::min<int>(N, 16 / sizeof(Stored));
    const Stored* from = reinterpret_cast<const Stored*>(data_) + first;
    if (reinterpret_cast<uintptr_t>(data_) % 16 == 0 && first + N <= width_) {
#pragma unroll
      for (int i = 0; i < N; i += kSize) {
        const auto vector = *reinterpret_cast<const Vector<Stored, kSize>*>(from + i);
#pragma unroll
        for (int j = 0; j < kSize; ++j) values[i + j] = widen<Real>(vector.at[j]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = widen<Real>(first + i < width_ ? from[i] : Stored{});
    }
  }

  const char* data_;
  int width_;
  Element type_;
  bool is_normalised_;
  Real mean_, factor_, rest_;  // rest_ makes up for the rounding of mean_
};

}  // namespace gpuknn
