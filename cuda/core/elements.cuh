// Dispatch over the table of element types, and the converting load.
//
// A value is stored as one type and computed in another, its Real: float or double. Most kernels
// are compiled for each Real (with_real), and read rows of any stored type through a Row. The few
// that only stream rows are compiled for each stored type (with_stored).
#pragma once

#include <cstring>
#include <type_traits>

#include "core/basics.cuh"

namespace gpuknn {

template <Element Type>
struct ElementTraits;

#define ROW(name, type, real, is_kept)                                                 \
  template <>                                                                          \
  struct ElementTraits<Element::name> {                                                \
    using Stored = type;                                                               \
    using Real = std::conditional_t<Element::real == Element::float32, float, double>; \
  };
GPUKNN_ELEMENTS(ROW)
#undef ROW

// Sets of types have a bit for each. Rows that can be read as Real have one of these.
#define ROW(name, type, real, is_kept) \
  | (is_kept && sizeof(ElementTraits<Element::real>::Real) <= sizeof(Real)) << int(Element::name)
template <class Real>
constexpr unsigned kRowTypes = 0 GPUKNN_ELEMENTS(ROW);
#undef ROW

#define ROW(name, ...) | 1 << int(Element::name)
constexpr unsigned kAllTypes = 0 GPUKNN_ELEMENTS(ROW);
#undef ROW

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
#define ROW(name, stored, real, is_kept) \
  if (is_kept && Element::name != Element::real && type == Element::name) return Element::real;
  GPUKNN_ELEMENTS(ROW)
#undef ROW
  return type;
}

// Returns body(Real{}).
template <class Body>
auto with_real(Element type, Body body) {
  return real_type(type) != Element::float32 ? body(double{}) : body(float{});
}

__host__ __device__ inline int stored_size(Element type) {
  return with_stored(type, [](auto stored, auto) { return int{sizeof stored}; });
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
  } else {
    return static_cast<Real>(value);
  }
}

}  // namespace gpuknn
