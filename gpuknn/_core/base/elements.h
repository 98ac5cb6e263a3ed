// The table of element types. The kernels include it, and elements.py and build_wrapper.py read it.
#pragma once

#include <cstdint>

// Each row has NumPy's name, the C++ type, the type that such values are computed in, and what
// rows of it are kept as. Integers are computed in float64, as scikit-learn does.
//
// The last two are features of one bit, eight to a byte, as numpy.packbits leaves them: those that
// a user has packed, and those that gpuknn has.
// clang-format off
#define GPUKNN_ELEMENTS(ROW)                 \
  ROW(float32,  float,    float32, float32)  \
  ROW(float64,  double,   float64, float64)  \
  ROW(float16,  __half,   float32, float16)  \
  ROW(bfloat16, BFloat16, float32, bfloat16) \
  ROW(int8,     int8_t,   float64, int8)     \
  ROW(uint8,    uint8_t,  float64, uint8)    \
  ROW(bool_,    bool,     float64, uint8)    \
  ROW(int16,    int16_t,  float64, float32)  \
  ROW(uint16,   uint16_t, float64, float32)  \
  ROW(int32,    int32_t,  float64, float64)  \
  ROW(uint32,   uint32_t, float64, float64)  \
  ROW(int64,    int64_t,  float64, float64)  \
  ROW(uint64,   uint64_t, float64, float64)  \
  ROW(bits,     Bits,     float32, bits)     \
  ROW(booleans, Bits,     float64, booleans)
// clang-format on

namespace gpuknn {

enum class Element : uint8_t {
#define ROW(name, ...) name,
  GPUKNN_ELEMENTS(ROW)
#undef ROW
};

}  // namespace gpuknn
