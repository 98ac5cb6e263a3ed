// Half-precision conversions, and ldmatrix and mma with the fragment layouts of the PTX manual.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "scheduler.h"

namespace emulator {
namespace {

const std::vector<float> kHalves = [] {
  std::vector<float> values(1 << 16);
  for (int bits = 0; bits < 1 << 15; ++bits) {
    const int exponent = bits >> 10, fraction = bits & 1023;
    values[bits] = exponent == 31  ? (fraction ? NAN : INFINITY)
                   : exponent == 0 ? std::ldexp(fraction, -24)
                                   : std::ldexp(1024 + fraction, exponent - 25);
    values[bits | 0x8000] = -values[bits];
  }
  return values;
}();

// Lane i gets the halves 2 (i % 4) and 2 (i % 4) + 1 of row i / 4 of each matrix.
void combine_load(Operands* lanes, uint32_t) {
  for (int i = 0; i < 32; ++i) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const uint64_t* row = lanes[8 * matrix + i / 4].in;
      static_cast<uint32_t*>(lanes[i].target)[matrix] = row[i % 4 / 2] >> i % 2 * 32;
    }
  }
}

using Floats = float __attribute__((vector_size(32)));  // a row of b or c
using Ints = int32_t __attribute__((vector_size(32)));

// c += a b for one row, as a tensor core adds: the products are exact, each term is truncated 24
// bits below the leading bit of the largest, and their sum is truncated to a float.
__attribute__((always_inline)) inline void accumulate_row(Floats& c, const float* a,
                                                          const Floats* b) {
  constexpr int32_t kExponent = 0x7f800000;
  Floats ieee = c;
  Ints largest = (Ints)c & kExponent;
  largest = largest > 25 << 23 ? largest : 25 << 23;  // keeps `unit` a normal number
  for (int k = 0; k < 16; ++k) {
    const Floats product = a[k] * b[k];
    const Ints exponent = (Ints)product & kExponent;
    largest = exponent > largest ? exponent : largest;
    ieee += product;
  }
  const Floats unit = (Floats)(largest - (24 << 23)), scale = 1 / unit;
  Ints sum = __builtin_convertvector(c * scale, Ints);
  for (int k = 0; k < 16; ++k) sum += __builtin_convertvector(a[k] * b[k] * scale, Ints);
  const Floats nearest = __builtin_convertvector(sum, Floats);
  const Ints rounded = __builtin_convertvector(nearest, Ints);
  const Ints rounded_outwards = sum < 0 ? rounded < sum : rounded > sum;  // -1 where true
  c = largest == kExponent ? ieee : (Floats)((Ints)nearest + rounded_outwards) * unit;
}

// With g = lane / 4 and t = 2 (lane % 4), each of a lane's registers holds the pair that starts at
//   a: [g][t], [g + 8][t], [g][t + 8], [g + 8][t + 8]
//   b: [t][g], [t + 8][g], running down the column
//   c: [g][t], [g + 8][t]
#ifdef __x86_64__
__attribute__((target_clones("avx2", "default")))
#endif
void combine_mma(Operands* lanes, uint32_t) {
  float a[16][16];
  alignas(32) Floats b[16], c[16];
  const float* halves = kHalves.data();
  for (int lane = 0; lane < 32; ++lane) {
    const int g = lane / 4, t = lane % 4 * 2;
    const auto* a_registers = static_cast<const uint32_t*>(lanes[lane].source);
    const auto* c_registers = static_cast<const float*>(lanes[lane].target);
    for (int i = 0; i < 2; ++i) {
      for (int j = 0; j < 2; ++j) {
        a[g + 8 * i][t + j] = halves[a_registers[i] >> 16 * j & 0xffff];
        a[g + 8 * i][t + 8 + j] = halves[a_registers[2 + i] >> 16 * j & 0xffff];
        b[t + 8 * i + j][g] = halves[lanes[lane].in[i] >> 16 * j & 0xffff];
        c[g + 8 * i][t + j] = c_registers[2 * i + j];
      }
    }
  }
  for (int row = 0; row < 16; ++row) accumulate_row(c[row], a[row], b);
  for (int lane = 0; lane < 32; ++lane) {
    auto* c_registers = static_cast<float*>(lanes[lane].target);
    for (int i = 0; i < 4; ++i) c_registers[i] = c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

// The same layouts, where a register holds four bytes in the place of a pair.
#ifdef __x86_64__
__attribute__((target_clones("avx2", "default")))
#endif
void combine_integers(Operands* lanes, uint32_t) {
  const auto type = static_cast<Integers>(lanes[0].in[1]);
  uint32_t a[16][8], b[8][8];
  for (int lane = 0; lane < 32; ++lane) {
    const int g = lane / 4, t = lane % 4;
    for (int i = 0; i < 4; ++i)
      a[g + i % 2 * 8][t + i / 2 * 4] = static_cast<const uint32_t*>(lanes[lane].source)[i];
    b[g][t] = lanes[lane].in[0], b[g][t + 4] = lanes[lane].in[0] >> 32;
  }
  int16_t wide_a[16][32], wide_b[8][32];
  std::copy_n(reinterpret_cast<const int8_t*>(a), sizeof a, wide_a[0]);
  type == Integers::uint8 ? std::copy_n(reinterpret_cast<const uint8_t*>(b), sizeof b, wide_b[0])
                          : std::copy_n(reinterpret_cast<const int8_t*>(b), sizeof b, wide_b[0]);
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
      int sum = 0;
      if (type == Integers::bits) {
        for (int k = 0; k < 8; ++k) sum += __builtin_popcount(a[row][k] & b[column][k]);
      } else {
        for (int k = 0; k < 32; ++k) sum += wide_a[row][k] * wide_b[column][k];
      }
      static_cast<int*>(lanes[lane].target)[i] += sum;
    }
  }
}

const Collective kIntegers{"mma", combine_integers, true};
const Collective kLoad{"ldmatrix", combine_load, true};
const Collective kMma{"mma", combine_mma, true};

}  // namespace

void load_matrices(uint32_t* to, uint64_t row_low, uint64_t row_high, Site site) {
  meet(kLoad, site, row_low, row_high, nullptr, to);
}

void mma(float* c, const uint32_t* a, uint32_t b0, uint32_t b1, Site site) {
  meet(kMma, site, b0, b1, a, c);
}

void mma(Integers type, int* c, const uint32_t* a, uint32_t b0, uint32_t b1, Site site) {
  meet(kIntegers, site, b0 | uint64_t{b1} << 32, static_cast<uint64_t>(type), a, c);
}

float half_to_float(uint16_t bits) { return kHalves[bits]; }

uint16_t round_to_half(double value, double (*round_to_integer)(double)) {
  if (std::isnan(value)) return 0x7fff;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isinf(value)) return sign | 0x7c00;
  value = std::clamp(value, -65535.0, 65535.0);  // still beyond the largest half
  const int exponent = std::max(std::ilogb(value), -14);
  const int significand = std::fabs(round_to_integer(std::ldexp(value, 10 - exponent)));
  return sign | (((exponent + 14) << 10) + significand);
}

}  // namespace emulator
