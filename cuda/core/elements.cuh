// Dispatch over the table of element types, and the converting load.
//
// A value is stored as one type and computed in another, its Real: float or double. Most kernels
// are compiled for each Real (with_real), and read rows of any stored type through a Row. The few
// that only stream rows are compiled for each stored type (with_stored), and those that a Row's
// test of the type would slow are compiled once more for float32 (with_float32_apart).
#pragma once

#include <cstring>
#include <type_traits>

#include "core/basics.cuh"

namespace gpuknn {

// The upper half of a float.
struct BFloat16 {
  uint16_t bits;
};

// Eight features, the first in the highest bit. Only bits.cuh reads them.
enum class Bits : uint8_t {};

template <Element Type>
struct ElementTraits;

#define ROW(name, type, real, kept_as)                                                 \
  template <>                                                                          \
  struct ElementTraits<Element::name> {                                                \
    using Stored = type;                                                               \
    using Real = std::conditional_t<Element::real == Element::float32, float, double>; \
  };
GPUKNN_ELEMENTS(ROW)
#undef ROW

// Sets of types have a bit for each.
#define ROW(name, type, ...) | !std::is_same_v<type, Bits> << int(Element::name)
constexpr unsigned kNumberTypes = 0 GPUKNN_ELEMENTS(ROW);
#undef ROW

#define ROW(name, type, real, ...) | (Element::real == Element::float32) << int(Element::name)
constexpr unsigned kComputedInFloat = 0 GPUKNN_ELEMENTS(ROW);
#undef ROW

// Rows that can be read as Real have one of these.
#define ROW(name, type, real, kept_as) | (Element::name == Element::kept_as) << int(Element::name)
template <class Real>
constexpr unsigned kRowTypes =
    (0 GPUKNN_ELEMENTS(ROW)) & kNumberTypes & (sizeof(Real) == 4 ? kComputedInFloat : ~0u);
#undef ROW

// Those of them that centres and queries have.
template <class Real>
constexpr unsigned kRealTypes =
    kRowTypes<Real> & (1 << int(Element::float32) | 1 << int(Element::float64));

template <unsigned Types>
constexpr Element kFirstOf = Element{__builtin_ctz(Types)};

// Returns body(Stored{}, Real{}) for a type in the set. The last in a set costs no test.
#pragma nv_exec_check_disable
template <unsigned Types, class Body>
__host__ __device__ __forceinline__ auto with_element(Element type, Body body) {
  if constexpr (constexpr unsigned kRest = Types & (Types - 1); kRest != 0) {
    if (type != kFirstOf<Types>) return with_element<kRest>(type, body);
  }
  using Traits = ElementTraits<kFirstOf<Types>>;
  return body(typename Traits::Stored{}, typename Traits::Real{});
}

// The same, for the type of some rows.
template <class Real = double, class Body>
__host__ __device__ __forceinline__ auto with_stored(Element type, Body body) {
  return with_element<kRowTypes<Real>>(type, body);
}

// The type that rows of this one are computed in.
__host__ __device__ constexpr Element real_type(Element type) {
  return kComputedInFloat >> int(type) & 1 ? Element::float32 : Element::float64;
}

__host__ __device__ constexpr bool is_packed(Element type) {
  return !(kNumberTypes >> int(type) & 1);
}

// Returns body(Real{}).
template <class Body>
auto with_real(Element type, Body body) {
  return real_type(type) != Element::float32 ? body(double{}) : body(float{});
}

// Returns body(Real{}, std::bool_constant<IsFloat32>{}), for a kernel that calls fix_type.
template <class Body>
auto with_float32_apart(Element type, Body body) {
  if (type == Element::float32) return body(float{}, std::true_type{});
  return with_real(type, [&](auto real) { return body(real, std::false_type{}); });
}

// The same, for queries and the rows that they are measured against.
template <class Body>
auto with_float32_apart(const Matrix& queries, const Matrix& rows, Body body) {
  if (rows.type == Element::float32) return with_float32_apart(queries.type, body);
  return with_real(queries.type, [&](auto real) { return body(real, std::false_type{}); });
}

// Makes the type a constant, so that the compiler drops the loads of all other types.
template <bool IsFloat32>
__device__ void fix_type(Matrix& matrix) {
  if (IsFloat32) matrix.type = Element::float32;
}

__host__ __device__ constexpr int stored_size(Element type) {
#define ROW(name, stored, ...) | uint64_t{sizeof(stored)} << 4 * int(Element::name)
  return (0 GPUKNN_ELEMENTS(ROW)) >> 4 * int(type) & 15;
#undef ROW
}

__host__ __device__ constexpr int64_t row_bytes(const Matrix& rows) {
  const unsigned items = is_packed(rows.type) ? (rows.width + 7u) / 8 : rows.width;
  return uint64_t{items} * static_cast<unsigned>(stored_size(rows.type));
}

inline int real_size(Element type) { return stored_size(real_type(type)); }

// N values that are loaded and stored together, up to 16 bytes an instruction.
template <class T, int N = 16 / sizeof(T)>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
  static constexpr int kSize = N;
  T at[N];
};

// Every stored value becomes a Real here.
template <class Real, class Stored>
__device__ Real widen(Stored value) {
  if constexpr (std::is_same_v<Stored, __half>) {
    return __half2float(value);
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    return __int_as_float(uint32_t{value.bits} << 16);
  } else {
    return static_cast<Real>(value);
  }
}

// The way back. A type narrower than float must hold the value exactly.
template <class Stored, class Real>
__device__ Stored narrowed(Real value) {
  if constexpr (std::is_same_v<Stored, __half>) {
    return __float2half_rn(static_cast<float>(value));
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    return {static_cast<uint16_t>(__float_as_int(static_cast<float>(value)) >> 16)};
  } else {
    return static_cast<Stored>(value);
  }
}

}  // namespace gpuknn
