// The native interface of the encoding of rows (project.cu, encode*.cu), under the rules of
// core/api.h.
#pragma once

#include "core/api.h"

namespace gpuknn {

struct Space {
  Metric metric;
  int width, columns;
  const double* mean;
  double scale;
  const int* features;    // of each column, or -1; null if each feature stays in its own column
  const float* rotation;  // if any: minus its rows, each at its column's place
  const float* signs;     // if any: kMixingRounds of them for each column
};

constexpr int kMixingRounds = 3;

// What turns a query's cost among the points back into its metric's terms.
struct QueryScale {
  double unit, shift;
  // Under inner product: see Space.steps in gpuknn/_engines/codes/types.py; and its point's length.
  float step, length;
};

// With `scales`, the rows are queries. A rotation needs a float of `scratch` for each value.
void project(Space space, Matrix rows, float* points, float* scratch, QueryScale* scales,
             Status* status, Stream stream);

struct Quantiser {
  Space space;
  const float* centres;
  int n_lists;
  float gain;
  int parts, part_width;
  int bits;               // 0 for flat lists, whose code is the residual in fp16
  const void* books;      // laid out as the codec says
  bool in_place = false;  // whether flat lists read narrow rows, and keep no residuals
  bool scalar = false;    // whether the bits are of each column, and not of each part
};

struct Codes {
  int* labels;
  uint8_t* codes;
  float* norms;
  int64_t count;
};

// Of one row. A flat list's code is the residual in fp16, or else the row's factor.
int code_bytes(Quantiser quantiser);
void residual_parts(Quantiser quantiser, const float* points, const int* labels, int count,
                    float* parts, Stream stream);
// Fills in codes and norms. `nearest` has the codeword of each of the rows' residual parts.
void write_codes(Quantiser quantiser, Matrix rows, const float* points, const int64_t* nearest,
                 Codes out, Stream stream);

}  // namespace gpuknn
