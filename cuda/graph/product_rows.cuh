// Measures a query against product codes. It is the loop of compressed_rows.cuh.
//
// A row is a byte for each part, in vectors of 8, and then a CodedRow. It stands for the point
// c + r, where c is its centre and r its scale times its codewords. All parts share 256 codewords
// of int8, so a block keeps them in 1 KiB of shared memory, and builds no table for its query.
//
// The cost |q - c - r|^2 is |q - c|^2 + (2 c.r + |r|^2) - 2 q.r. The product that measures the
// entries gives the first term, and the row holds the second. Under inner product it is -q.c - q.r.
#pragma once

#include "graph/compressed_rows.cuh"

namespace gpuknn {

constexpr int kCodewords = 256;

struct alignas(8) CodedRow {
  uint32_t scale_and_label;  // the top half of a float, and the centre's number
  float offset;              // 2 c.r + |r|^2, or 0 under inner product
};

// A query is rounded to int16. Each 16 bytes of it meet a word of codes, or half of one if a part
// has four columns. They lie in planes, so that the lanes of a team read side by side.
__host__ __device__ constexpr int planes_for(int part_width) { return part_width > 2 ? 4 : 2; }

class MeasureCodes : public TeamMeasure<Compression::pq> {
 public:
  __device__ explicit MeasureCodes(const BeamQuery& query)
      : TeamMeasure(query), job_(query.job), to_centres_(query.coarse + query.job.n_entries) {
    for (int i = threadIdx.x; i < kCodewords; i += blockDim.x)
      codewords()[i] = job_.copy.codewords[i];
    float largest = 0x1p-100f;
    for (int i = threadIdx.x % kWarp; i < columns_; i += kWarp)
      largest = fmaxf(largest, fabsf(query.point[i]));
    largest = team_max(largest);
    weight_ = (dot_ ? -1 : -2) * largest / 32767;

    const int parts = job_.copy.quantiser.parts, part_width = job_.copy.quantiser.part_width;
    const int planes = planes_for(part_width);  // and so many places for each part
    for (int i = threadIdx.x; i < 8 * planes * vectors_; i += blockDim.x) {
      const int part = team_of(i, planes), place = i & (planes - 1), plane = i / 8 & (planes - 1);
      const bool is_used = part < parts && place < part_width;
      const float value = is_used ? query.point[part * part_width + place] : 0;
      reinterpret_cast<int16_t*>(query.shared)[8 * (plane * vectors_ + part / 8) + i % 8] =
          static_cast<int16_t>(rintf(value * (32767 / largest)));
    }
  }

  template <class Take>
  __device__ __forceinline__ void measure(const int* rows, int count, Take take) const {
    if (planes_for(job_.copy.quantiser.part_width) == 4) {
      measure_in<4>(rows, count, take);
    } else {
      measure_in<2>(rows, count, take);
    }
  }

 private:
  __device__ static int* codewords() {
    __shared__ int codewords[kCodewords];
    return codewords;
  }

  template <int Planes, class Take>
  __device__ __forceinline__ void measure_in(const int* rows, int count, Take take) const {
    const auto load = [&](int row, int vector) {
      return __ldg(reinterpret_cast<const uint2*>(row_at(row)) + static_cast<unsigned>(vector));
    };
    const auto term = [&](uint2 codes, int vector) {
      int sum = 0;
#pragma unroll
      for (int plane = 0; plane < Planes; ++plane) {
        const Vector<int> pairs =
            reinterpret_cast<const Vector<int>*>(dynamic_shared())[plane * vectors_ + vector];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int part = (4 * plane + i) * 2 / Planes;
          const int word = codewords()[(part < 4 ? codes.x : codes.y) >> part % 4 * 8 & 255];
          sum = Planes == 4 && i % 2 ? __dp2a_hi(pairs.at[i], word, sum)
                                     : __dp2a_lo(pairs.at[i], word, sum);
        }
      }
      return static_cast<float>(sum);
    };
    measure_by(rows, count, load, term, take, [&](int row) {
      return [this, coded = load(row, vectors_)](float sum) {
        const float scale = __uint_as_float(coded.x & 0xFFFF0000);
        return fmaf(weight_ * scale, sum, __uint_as_float(coded.y)) + to_centres_[coded.x & 0xFFFF];
      };
    });
  }

  const GraphSearch& job_;
  const float* to_centres_;
  float weight_;
};

}  // namespace gpuknn
