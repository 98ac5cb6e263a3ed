// The compressed rows that a beam search reads, and how it measures a query against them.
//
// A row is a run of 16-byte vectors: 8 columns each in fp16, or 16 in int8. product_rows.cuh has
// product codes. A row with no direction is put far from everything.
//
// A team of lanes takes a row, a vector for each lane at a time. The team, the width and the metric
// are run-time values. Compiling with GPUKNN_GRAPH_WIDTH fixes all three, for Euclidean rows of
// that width in fp16 or int8, so that benchmarks/specialised.py can measure what that would gain.
#pragma once

#include "codes/layout.cuh"
#include "core/distance.cuh"
#include "graph/api.h"

namespace gpuknn {

__host__ __device__ constexpr int vectors_in(Compression kind, int columns, int parts) {
  if (kind == Compression::pq) return ceil_div(parts, 8);
  return ceil_div(columns, kind == Compression::fp16 ? 8 : 16);
}

// Of a row in a copy. Product codes have vectors of 8 bytes, and one more for their CodedRow.
__host__ __device__ constexpr int copied_bytes(Compression kind, int vectors) {
  return kind == Compression::pq ? 8 * vectors + 8 : 16 * vectors;
}

// The rows that a team has in flight. It has at least as many lanes.
constexpr int kTeamRows = 4;

// The team that idles least and, of those, reads the most at once.
__host__ __device__ constexpr int team_for(int vectors) {
  int best = lanes_for(vectors < kTeamRows ? kTeamRows : vectors);
  for (int lanes = best / 2; lanes >= 8; lanes /= 2) {
    if (round_up(vectors, lanes) < round_up(vectors, best)) best = lanes;
  }
  return best;
}

// What a block needs to measure its query. `shared` has room for the query as floats.
struct BeamQuery {
  const GraphSearch& job;
  int number;
  const float* point;
  const float* coarse;  // its distances to the job's entry_points
  QueryScale scale;
  char* shared;
};

// What a query's costs stand for, which decides how far a margin reaches: see Graph.attempt.
struct CostScale {
  enum { squared, euclidean, product } kind;
  // Of a squared distance, the cost of the query itself. Of a product, what a step of 1 towards the
  // query takes off a cost.
  float base;

  // What a share is multiplied by, from the costs of the k-th row and of a start's middle entry.
  __device__ float weight(const GraphSearch& job, float kth, float start) const {
    if (kind == product || !(start > base)) return 1;
    const float ratio = __fdividef(kth - base, start - base);
    const float contrast = kind == euclidean ? ratio * ratio : ratio;
    const float relative =
        __fdividef(fminf(fmaxf(contrast, job.min_contrast), job.max_contrast), job.max_contrast);
    return relative * relative * relative;
  }

  __device__ float limit(float first, float kth, float share) const {
    if (kind == euclidean) {
      const float ratio = kth > 0 ? first / kth : 1;
      return kth * sqrtf((ratio * ratio + 1 + share) / 2);
    }
    return first / 2 + kth / 2 + share / 2 * (kind == product ? base : fmaxf(kth - base, 0));
  }
};

// The squared length of a query's point, for a whole warp.
__device__ inline float squared_length(const BeamQuery& query) {
  float sum = 0;
  for (int i = threadIdx.x % kWarp; i < query.job.copy.quantiser.space.columns; i += kWarp)
    sum = fmaf(query.point[i], query.point[i], sum);
  return team_sum(sum);
}

// The loop that the compressed copies share. `term` is one vector's part of a row's cost.
template <Compression Kind>
class TeamMeasure {
 public:
  __device__ explicit TeamMeasure(const BeamQuery& query)
      : data_(query.job.copy.data),
#ifdef GPUKNN_GRAPH_WIDTH
        columns_(round_up(GPUKNN_GRAPH_WIDTH, 8)),
        dot_(false),
#else
        columns_(query.job.copy.quantiser.space.columns),
        dot_(query.job.copy.quantiser.space.metric == Metric::inner_product),
#endif
        vectors_(vectors_in(Kind, columns_, query.job.copy.quantiser.parts)),
        lanes_(team_for(vectors_)),
        row_bytes_(Kind <= Compression::bits ? query.job.copy.quantiser.space.width
                                             : copied_bytes(Kind, vectors_)) {
  }

  __device__ void prefetch(int row) const {
    const char* const start = row_at(row);
    prefetch_l2(start + row_bytes_ - 1);
#pragma unroll 1
    for (unsigned at = 0; at < row_bytes_; at += 128) prefetch_l2(start + at);
  }

  // Whether costs are in the order of the true distances.
  __device__ bool is_exact() const { return false; }

  // A whole warp calls this, here and below.
  __device__ CostScale cost_scale(const BeamQuery& query) const {
    if (!dot_) return {CostScale::squared, 0};
    return {CostScale::product, query.job.copy.quantiser.gain * sqrtf(squared_length(query))};
  }

 protected:
  __device__ const char* row_at(unsigned row) const { return data_ + uint64_t{row} * row_bytes_; }

  // Calls take(row, cost) in one thread for each of the rows. term(load(row, vector), vector) is
  // one vector's part of a cost.
  template <class Load, class Term, class Take>
  __device__ __forceinline__ void measure_by(const int* rows, int count, Load load, Term term,
                                             Take take) const {
    measure_by(rows, count, load, term, take, [](int) { return [](float sum) { return sum; }; });
  }

  // The same, if a cost is finisher(row)(sum). What the first call loads arrives with the vectors.
  template <class Load, class Term, class Take, class Finisher>
  __device__ __forceinline__ void measure_by(const int* rows, int count, Load load, Term term,
                                             Take take, Finisher finisher) const {
    const int shift = __ffs(lanes_) - 1;
    const int lane = threadIdx.x & (lanes_ - 1), team = threadIdx.x % kWarp >> shift;
    for (int first = (threadIdx.x >> shift) * kTeamRows; first - team * kTeamRows < count;
         first += (blockDim.x >> shift) * kTeamRows) {
      int mine[kTeamRows];
      float sums[kTeamRows] = {};
#pragma unroll
      for (int i = 0; i < kTeamRows; ++i) mine[i] = rows[min(first + i, count - 1)];
      const auto finish = finisher(rows[min(first + lane % kTeamRows, count - 1)]);

      for (int vector = lane; vector < vectors_; vector += lanes_) {
        decltype(load(0, 0)) loaded[kTeamRows];
#pragma unroll
        for (int i = 0; i < kTeamRows; ++i) loaded[i] = load(mine[i], vector);
#pragma unroll
        for (int i = 0; i < kTeamRows; ++i) sums[i] += term(loaded[i], vector);
      }
      // The first two steps of the sum over the team leave each lane with one row.
      const auto trade = [&](float even, float odd, int mask) {
        return (lane & mask ? odd : even) +
               __shfl_xor_sync(kAllLanes, lane & mask ? even : odd, mask);
      };
      float sum = trade(trade(sums[0], sums[1], 1), trade(sums[2], sums[3], 1), 2);
#pragma unroll
      for (int mask = kTeamRows; mask < kWarp; mask *= 2) {
        const float other = __shfl_xor_sync(kAllLanes, sum, mask);
        if (mask < lanes_) sum += other;
      }
      if (lane < kTeamRows && first + lane < count) take(rows[first + lane], finish(sum));
    }
  }

  __device__ uint4 load_vector(int row, int vector) const {
    return __ldg(reinterpret_cast<const uint4*>(row_at(row)) + static_cast<unsigned>(vector));
  }

  const char* data_;
  int columns_;
  bool dot_;
  int vectors_, lanes_;
  unsigned row_bytes_;
};

class MeasureFp16 : public TeamMeasure<Compression::fp16> {
 public:
  __device__ explicit MeasureFp16(const BeamQuery& query)
      : TeamMeasure(query), query_(stage_query(query)) {}

  template <class Take>
  __device__ __forceinline__ void measure(const int* rows, int count, Take take) const {
    const auto term = [&](uint4 loaded, int vector) {
      float values[8];
      unpack_halves(loaded, values);
      return cost_of(values, query_ + 8 * vector);
    };
    measure_by(
        rows, count, [&](int row, int vector) { return load_vector(row, vector); }, term, take);
  }

 private:
  // Eight columns' part of the cost of `values` to `query`.
  __device__ float cost_of(const float (&values)[8], const float* query) const {
    const auto* const halves = reinterpret_cast<const Vector<float>*>(query);
    const Vector<float> mine[2] = {halves[0], halves[1]};
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float gap = fmaf(values[i], dot_ ? 0 : -1, mine[i / 4].at[i % 4]);
      sum = fmaf(gap, dot_ ? -values[i] : gap, sum);
    }
    return sum;
  }

  __device__ const float* stage_query(const BeamQuery& query) const {
    float* const staged = reinterpret_cast<float*>(query.shared);
    const float gain = dot_ ? 1 : query.job.copy.quantiser.gain;
    for (int i = threadIdx.x; i < columns_; i += blockDim.x)
      staged[i] = fminf(fmaxf(query.point[i] * gain, -0x1p50f), 0x1p50f);
    return staged;
  }

  const float* query_;
};

// The query is rounded to bytes too, with a step of its own. The cost is |x|^2 / 2 - q.x.
class MeasureInt8 : public TeamMeasure<Compression::int8> {
 public:
  __device__ explicit MeasureInt8(const BeamQuery& query)
      : TeamMeasure(query), query_(reinterpret_cast<const int4*>(query.shared)) {
    float largest = 0x1p-100f;
    for (int i = threadIdx.x % kWarp; i < columns_; i += kWarp)
      largest = fmaxf(largest, fabsf(query.point[i]));
    largest = team_max(largest);
    step_ = dot_ ? 1 : fminf(largest * query.job.copy.quantiser.gain / 127, 0x1p80f);
    for (int i = threadIdx.x; i < 16 * vectors_; i += blockDim.x) {
      reinterpret_cast<int8_t*>(query.shared)[i] =
          static_cast<int8_t>(i < columns_ ? rintf(query.point[i] * (127 / largest)) : 0);
    }
  }

  __device__ CostScale cost_scale(const BeamQuery& query) const {
    float square = 0;
    for (int i = threadIdx.x; i < 16 * vectors_; i += kWarp) {
      const float byte = reinterpret_cast<const int8_t*>(query_)[i];
      square = fmaf(byte, byte, square);
    }
    square = team_sum(square);
    if (dot_) return {CostScale::product, query.job.copy.quantiser.gain * sqrtf(square)};
    return {CostScale::squared, -step_ * step_ * square / 2};
  }

  template <class Take>
  __device__ __forceinline__ void measure(const int* rows, int count, Take take) const {
    const auto term = [&](uint4 loaded, int vector) {
      const int4 x = make_int4(loaded.x, loaded.y, loaded.z, loaded.w);
      const auto times = [&](int4 y) {
        return __dp4a(x.x, y.x, __dp4a(x.y, y.y, __dp4a(x.z, y.z, __dp4a(x.w, y.w, 0))));
      };
      return fmaf(times(x), dot_ ? 0 : 0.5f, -step_ * times(query_[vector]));
    };
    measure_by(
        rows, count, [&](int row, int vector) { return load_vector(row, vector); }, term, take);
  }

 private:
  const int4* query_;
  float step_;
};

// The rows themselves. Their distances are brought into the Space, where they fit a float.
template <class Real>
class MeasureRows {
 public:
  __device__ explicit MeasureRows(const BeamQuery& query) : query_(query) {}

  __device__ void prefetch(int row) const { Row<Real>(query_.job.vectors, row).prefetch_start(); }
  __device__ bool is_exact() const { return false; }

  __device__ CostScale cost_scale(const BeamQuery& query) const {
    const Metric metric = query.job.copy.quantiser.space.metric;
    if (metric == Metric::inner_product) return {CostScale::product, sqrtf(squared_length(query))};
    return {metric == Metric::cosine ? CostScale::squared : CostScale::euclidean, 0};
  }

  template <class Take>
  __device__ __forceinline__ void measure(const int* rows, int count, Take take) const {
    const GraphSearch& job = query_.job;
    const Space& space = job.copy.quantiser.space;
    const Metric metric = space.metric == Metric::sqeuclidean ? Metric::euclidean : space.metric;
    const double unit = metric == Metric::inner_product ? query_.scale.unit : 1;
    const Row<Real> own(job.queries, query_.number);
    for_each_in_teams(count, own.width(), [&](int i, int lanes, bool writes) {
      const Real distance = team_distance(metric, own, Row<Real>(job.vectors, rows[i]), lanes);
      if (writes)
        take(rows[i], static_cast<float>((distance - query_.scale.shift) / unit * space.scale));
    });
  }

 private:
  const BeamQuery& query_;
};

}  // namespace gpuknn
