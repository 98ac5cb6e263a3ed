// Rounds residuals to scalar codes, as ScalarCodec.encode in gpuknn/_engines/codes/scalar.py says.
// A team of lanes takes a row, and each lane whole steps of it. It makes several passes, which the
// L1 cache serves.
#include "codes/residual.cuh"
#include "codes/scalar.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 128;
constexpr int kTries = 8, kBisections = 5;

// The integer on the grid of these bits that is nearest to a value.
class ScalarGrid {
 public:
  __device__ explicit ScalarGrid(int bits)
      : spacing_(256 >> bits), offset_(0x80 >> bits), inverse_(1 / spacing_) {}

  __device__ float operator()(float value) const {
    const float steps = (fminf(fmaxf(value, offset_ - 128), 128 - spacing_ + offset_) - offset_);
    return fmaf(fmaf(steps, inverse_, 0x1.8p23f) - 0x1.8p23f, spacing_, offset_);
  }

 private:
  float spacing_, offset_, inverse_;
};

class RowEncoder {
 public:
  __device__ RowEncoder(const Quantiser& quantiser, const float* points, int64_t row, int list,
                        int steps, int lanes)
      : quantiser_(quantiser),
        points_(points),
        row_(row),
        list_(list),
        steps_(steps),
        lanes_(lanes),
        grid_(quantiser.bits) {
    float largest = 0, product = 0, centre_square = 0;
    for_each_column([&](float value, float centre) {
      square = fmaf(value, value, square), largest = fmaxf(largest, fabsf(value));
      product = fmaf(value, centre, product), centre_square = fmaf(centre, centre, centre_square);
    });
    square = sum(square), product = sum(product), centre_square = sum(centre_square);
    const float across = centre_square - product / square * product;
    if (across > 0x1p-12f * centre_square + 0x1p-80f)
      of_centre_ = 1 / sqrtf(across), of_value_ = -product / square * of_centre_;
    choose_scale(team_max(largest, lanes));
    choose_lean();
  }

  // Writes this lane's steps, and returns the row's factor.
  __device__ float write(uint32_t* words) const {
    float along = 0;
    for (int step = lane_in(lanes_); step < steps_; step += lanes_) {
      uint32_t integers[8] = {};
      for_each_in(step, [&](int i, float value, float centre) {
        const float integer = grid_(fmaf(lean_, direction(value, centre), value * scale_));
        along = fmaf(fmaf(-value, scale_, integer), value, along);
        integers[i / 4] |= (__float_as_uint(integer + 0x1.8p23f) & 0xff) << i % 4 * 8;
      });
      with_bits(quantiser_.bits, [&](auto bits) {
        uint32_t stored[bits] = {};
        for_each_field<bits>([&](int word, int to, int i, int from, uint32_t mask) {
          stored[word] |= (integers[i] >> from & mask) << to;
        });
#pragma unroll
        for (int i = 0; i < bits; ++i) words[step * bits + i] = stored[i];
      });
    }
    const float inverse = scale_ + sum(along) / square;
    return inverse > 0x1p-20f ? 1 / inverse : 0;
  }

  float square = 0;

 private:
  __device__ float sum(float value) const { return team_sum(value, lanes_); }

  // The unit vector towards the centre, at right angles to the residual.
  __device__ float direction(float value, float centre) const {
    return fmaf(centre, of_centre_, value * of_value_);
  }

  template <class Body>
  __device__ __forceinline__ void for_each_in(int step, Body body) const {
#pragma unroll
    for (int chunk = 0; chunk < kScalarStep / 8; ++chunk) {
      float values[8], centre[8];
      load_residual(quantiser_, points_, row_, list_, step * (kScalarStep / 8) + chunk, values,
                    centre);
#pragma unroll
      for (int i = 0; i < 8; ++i) body(8 * chunk + i, values[i], centre[i]);
    }
  }

  template <class Body>
  __device__ __forceinline__ void for_each_column(Body body) const {
    for (int step = lane_in(lanes_); step < steps_; step += lanes_)
      for_each_in(step, [&](int, float value, float centre) { body(value, centre); });
  }

  // Errors are summed, and not products, which would all be the same to within float32's rounding.
  __device__ void choose_scale(float largest) {
    const float bits = quantiser_.bits, spread = 0.16f * exp2f(-bits / 2);
    const float usual = (1.3f + bits / 3) * sqrtf(square / quantiser_.space.columns);
    const float reach = fmaxf(fminf(usual, largest), 0x1p-40f);
    float scales[kTries], errors[kTries] = {}, along[kTries] = {};
#pragma unroll
    for (int i = 0; i < kTries; ++i) scales[i] = 128 / (reach * (1 + (i - 3.5f) * spread));
    for_each_column([&](float value, float) {
#pragma unroll
      for (int i = 0; i < kTries; ++i) {
        const float error = fmaf(-value, scales[i], grid_(value * scales[i]));
        errors[i] = fmaf(error, error, errors[i]), along[i] = fmaf(error, value, along[i]);
      }
    });
    float lowest = kInfinity<float>;
    scale_ = scales[0];
#pragma unroll
    for (int i = 0; i < kTries; ++i) {
      const float shift = sum(along[i]) / square, unit = 1 / (scales[i] + shift);
      const float across = (sum(errors[i]) - shift * shift * square) * unit * unit;
      if (across < lowest) lowest = across, scale_ = scales[i];
    }
  }

  __device__ void choose_lean() {
    float lean = 0, step = 0, lowest = kInfinity<float>;
#pragma unroll 1
    for (int i = 0; i <= kBisections; ++i) {
      float error = 0;
      for_each_column([&](float value, float centre) {
        const float towards = direction(value, centre), scaled = value * scale_;
        error = fmaf(grid_(fmaf(lean, towards, scaled)) - scaled, towards, error);
      });
      error = sum(error);
      if (fabsf(error) < lowest) lowest = fabsf(error), lean_ = lean;
      if (i == 0)
        step = 2.5f * lowest + (1024 >> quantiser_.bits) / sqrtf(quantiser_.space.columns);
      step /= 2, lean -= copysignf(step, error);
    }
  }

  const Quantiser& quantiser_;
  const float* points_;
  int64_t row_;
  int list_, steps_, lanes_;
  ScalarGrid grid_;
  float of_centre_ = 0, of_value_ = 0, scale_, lean_ = 0;
};

__global__ __launch_bounds__(kThreads) void scalar_codes_kernel(
    const __grid_constant__ Quantiser quantiser, Coding coding, Matrix rows, const float* points,
    int lanes, Codes out) {
  const int64_t row = team_of(global_thread(), lanes);
  const int steps = row < out.count ? coding.steps() : 0;
  const RowEncoder encoder(quantiser, points, row, steps ? out.labels[row] : 0, steps, lanes);
  uint32_t* const words = reinterpret_cast<uint32_t*>(out.codes + row * coding.code_bytes);
  const float factor = encoder.write(words);
  if (steps == 0 || lane_in(lanes) != 0) return;
  words[coding.words - 2] = __float_as_uint(factor);
  out.norms[row] = stored_norm(quantiser, rows, row, encoder.square);
}

}  // namespace

void ScalarCodec::encode(const Quantiser& quantiser, Matrix rows, const float* points,
                         const int64_t*, Codes out, Stream stream) {
  const Coding coding = layout(quantiser);
  const int lanes = lanes_for(coding.steps());
  launch<scalar_codes_kernel>(grid_for(out.count * lanes, kThreads), stream, quantiser, coding,
                              rows, points, lanes, out);
}

}  // namespace gpuknn
