// The table of element types. The kernels include it, and elements.py and build_wrapper.py read it.
#pragma once

#include <cstdint>

// Each row has NumPy's name, the C++ type, the type that such values are computed in, and whether
// rows are kept in it. Other rows are converted as they arrive.
// clang-format off
#define GPUKNN_ELEMENTS(ROW)             \
  ROW(float32, float,    float32, true)  \
  ROW(float64, double,   float64, true)  \
  ROW(float16, __half,   float32, false) \
  ROW(bool_,   bool,     float32, false) \
  ROW(int8,    int8_t,   float32, false) \
  ROW(uint8,   uint8_t,  float32, false) \
  ROW(int16,   int16_t,  float32, false) \
  ROW(uint16,  uint16_t, float32, false) \
  ROW(int32,   int32_t,  float64, false) \
  ROW(uint32,  uint32_t, float64, false) \
  ROW(int64,   int64_t,  float64, false) \
  ROW(uint64,  uint64_t, float64, false)
// clang-format on

namespace gpuknn {

enum class Element : uint8_t {
#define ROW(name, ...) name,
  GPUKNN_ELEMENTS(ROW)
#undef ROW
};

}  // namespace gpuknn
