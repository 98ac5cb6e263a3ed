// Measures a query against rows of int8, uint8 or packed bits, where they are stored. It is the
// loop of compressed_rows.cuh, but nothing pads a row, so one may begin at any address.
#pragma once

#include "graph/compressed_rows.cuh"

namespace gpuknn {

// The array itself must begin at a multiple of 4 bytes.
template <Compression Kind>
class MeasureInPlace : public TeamMeasure<Kind> {
 public:
  __device__ explicit MeasureInPlace(const BeamQuery& query)
      : TeamMeasure<Kind>(query), job_(query.job) {
    if (threadIdx.x > 0) return;
    const char* const end = this->row_at(job_.edges.count);
    const int size = reinterpret_cast<uintptr_t>(end) % 4;
    last_bytes() = load_bytes(end - size, 0, size).at[0];
  }

 protected:
  __device__ bool is_aligned() const {
    return (this->row_bytes_ | reinterpret_cast<uintptr_t>(this->data_)) % 16 == 0;
  }

  // As measure_by. The bytes past a row's end are zeros.
  template <class Term, class Take>
  __device__ __forceinline__ void measure_rows(const int* rows, int count, Term term,
                                               Take take) const {
    if (is_aligned()) {
      const auto load = [&](int row, int vector) { return this->load_vector(row, vector); };
      this->measure_by(rows, count, load, term, take);
    } else {
      const auto load = [&](int row, int vector) { return load_unaligned(row, vector); };
      this->measure_by(rows, count, load, term, take);
    }
  }

  const GraphSearch& job_;

 private:
  // Those that follow the array's last whole word.
  __device__ static uint32_t& last_bytes() {
    __shared__ uint32_t bytes;
    return bytes;
  }

  // Cuts a vector out of the five words that it lies in.
  __device__ uint4 load_unaligned(int row, int vector) const {
    const char* const start = this->row_at(row) + 16 * vector;
    const int skipped = reinterpret_cast<uintptr_t>(start) % 4;
    const auto* const from = reinterpret_cast<const uint32_t*>(start - skipped);
    const int left = min(int64_t{this->row_at(job_.edges.count) - start} + skipped, int64_t{20});
    uint32_t words[5];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = 4 * i + 4 <= left ? __ldg(from + i) : last_bytes();
    const auto word = [&](int i) {
      const int size = min(max(int(this->row_bytes_) - 16 * vector - 4 * i, 0), 4);
      const uint32_t mask = ~(~uint64_t{0} << 8 * size);
      return static_cast<uint32_t>((uint64_t{words[i + 1]} << 32 | words[i]) >> 8 * skipped) & mask;
    };
    return make_uint4(word(0), word(1), word(2), word(3));
  }
};

class MeasureBits : public MeasureInPlace<Compression::bits> {
 public:
  __device__ explicit MeasureBits(const BeamQuery& query) : MeasureInPlace(query) {
    const char* const own = Row<float>(job_.queries, query.number).bytes();
    for (int i = threadIdx.x; i < 16 * vectors_; i += blockDim.x)
      query.shared[i] = i < row_bytes_ ? own[i] : 0;
  }

  __device__ bool is_exact() const { return true; }
  __device__ CostScale cost_scale(const BeamQuery&) const { return {CostScale::squared, 0}; }

  template <class Take>
  __device__ __forceinline__ void measure(const int* rows, int count, Take take) const {
    const auto term = [&](uint4 x, int vector) {
      const uint4 y = reinterpret_cast<const uint4*>(dynamic_shared())[vector];
      return static_cast<float>(__popc(x.x ^ y.x) + __popc(x.y ^ y.y) + __popc(x.z ^ y.z) +
                                __popc(x.w ^ y.w));
    };
    measure_rows(rows, count, term, take);
  }
};

// The query q is split into whole + step * rest, two vectors of bytes of which the first is the
// nearest that a row can be. So a query of the rows' own type has no rest, and any other keeps 8
// more bits. uint8 is read as int8, 128 lower.
//
// A row's sum is |x - whole|^2 - 2 step x.rest, which is |x - q|^2 less a constant, and stays small
// enough for a float however far the rows are from the origin. Under cosine it is turned into the
// squared gap of the unit vectors. Under inner product it is -x.q.
class MeasureBytes : public MeasureInPlace<Compression::bytes> {
 public:
  __device__ explicit MeasureBytes(const BeamQuery& query) : MeasureInPlace(query) {
    if (threadIdx.x < kWarp) split_query(query);
  }

  __device__ void prefetch(int row) const {
    MeasureInPlace::prefetch(row);
    if (is_cosine()) prefetch_l2(job_.vectors.normalisers + row);
  }

  __device__ bool is_exact() const { return split().is_exact; }

  __device__ CostScale cost_scale(const BeamQuery&) const {
    if (dot_) return {CostScale::product, split().length / float(job_.copy.quantiser.space.scale)};
    return {CostScale::squared, is_cosine() ? 0 : -split().constant};
  }

  template <class Take>
  __device__ __forceinline__ void measure(const int* rows, int count, Take take) const {
    const uint32_t flip = job_.vectors.type == Element::uint8 ? 0x80808080 : 0;
    if (is_exact() && this->is_aligned()) {
      const auto load = [&](int row, int vector) { return load_vector(row, vector); };
      const auto term = [&](uint4 x, int vector) {
        const uint4 y = reinterpret_cast<const uint4*>(dynamic_shared())[vector];
        const auto add = [&](uint32_t a, uint32_t whole, uint32_t sum) {
          const uint32_t gaps = __vabsdiffu4(a ^ flip ^ 0x80808080, whole ^ 0x80808080);
          return __dp4a(gaps, gaps, sum);
        };
        return static_cast<float>(add(x.x, y.x, add(x.y, y.y, add(x.z, y.z, add(x.w, y.w, 0)))));
      };
      return measure_by(rows, count, load, term, take);
    }
    const float weight = (dot_ ? -1 : -2) * split().step;
    const auto term = [&](uint4 loaded, int vector) {
      const int4 x = make_int4(loaded.x ^ flip, loaded.y ^ flip, loaded.z ^ flip, loaded.w ^ flip);
      const int4* const parts = reinterpret_cast<const int4*>(dynamic_shared());
      const int4 whole = parts[vector], rest = parts[vectors_ + vector];
      const int product = dot(x, whole, 0);
      const int sum = dot_ ? -product : dot(x, x, dot(whole, whole, 0)) - 2 * product;
      return fmaf(dot(x, rest, 0), weight, sum);
    };
    measure_rows(rows, count, term,
                 [&](int row, float sum) { take(row, is_cosine() ? unit_gap(row, sum) : sum); });
  }

 private:
  struct Split {
    float step, constant, length;
    bool is_exact;
  };

  __device__ static Split& split() {
    __shared__ Split split;
    return split;
  }

  __device__ static int dot(int4 a, int4 b, int sum) {
    return __dp4a(a.x, b.x, __dp4a(a.y, b.y, __dp4a(a.z, b.z, __dp4a(a.w, b.w, sum))));
  }

  __device__ bool is_cosine() const { return job_.copy.quantiser.space.metric == Metric::cosine; }

  __device__ float unit_gap(int row, float sum) const {
    const float factor = job_.vectors.normalisers[row].factor, length = split().length;
    if (factor == 0 || length == 0) return 2;
    const float longer = __fdividef(1, factor) - length;
    return fmaf(-longer, longer, sum + split().constant) * __fdividef(factor, length);
  }

  // One warp calls this. Where a query's length changes no ranking, it is scaled to fill a byte.
  __device__ void split_query(const BeamQuery& query) const {
    const Space& space = job_.copy.quantiser.space;
    const float unit = 1 / static_cast<float>(space.scale);
    const auto feature = [&](int i) {
      return dot_ ? query.point[i] : fmaf(query.point[i], unit, static_cast<float>(space.mean[i]));
    };
    float low = 0, high = 0x1p-100f;
#pragma unroll 4
    for (int i = threadIdx.x; i < space.width; i += kWarp)
      low = fminf(low, feature(i)), high = fmaxf(high, feature(i));
    low = team_min(low), high = team_max(high);

    const float zero = job_.vectors.type == Element::uint8 && !dot_ ? -128 : 0;
    const bool is_scaled = dot_ || is_cosine();
    const float gain = is_scaled ? (127 - zero) / fmaxf(-low, high) : 1;
    const float step = fmaxf(fmaxf(gain * high + zero - 127, -128 - gain * low - zero), 0.5f) / 127;
    int8_t* const bytes = reinterpret_cast<int8_t*>(query.shared);
    float constant = 0, square = 0, largest_rest = 0;
    for (int i = threadIdx.x; i < 16 * vectors_; i += kWarp) {
      const float value = (i < space.width ? gain * feature(i) : 0) + zero;
      const float whole = fminf(fmaxf(rintf(value), -128), 127);
      const float steps = rintf((value - whole) * (1 / step)), rest = steps * step;
      bytes[i] = static_cast<int8_t>(whole), bytes[16 * vectors_ + i] = static_cast<int8_t>(steps);
      constant = fmaf(rest, 2 * whole + rest, constant);
      square = fmaf(whole - zero + rest, whole - zero + rest, square);
      largest_rest = fmaxf(largest_rest, fabsf(rest));
    }
    const Split result{step, team_sum(constant), sqrtf(team_sum(square)),
                       team_max(largest_rest) == 0 && !is_scaled};
    if (threadIdx.x == 0) split() = result;
  }
};

}  // namespace gpuknn
