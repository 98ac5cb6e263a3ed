// The copies that a graph search walks, and how it measures a query against them.
//
// A row is a run of 16-byte vectors: 8 columns each in fp16, or 16 in int8. Product codes are the
// words of codes.cuh, one row after another, with the row's list in place of its norm, and a
// "vector" of them is a chunk. A row with no direction is put far from everything.
//
// A team of lanes takes a row, a vector for each lane at a time. The team, the width and the metric
// are run-time values. Compiling with GPUKNN_GRAPH_WIDTH fixes all three, for Euclidean rows of
// that width in fp16 or int8, so that benchmarks/specialised.py can measure what that would gain.
#pragma once

#include "api_graphs.h"
#include "common/codes.cuh"

namespace gpuknn {

__host__ __device__ constexpr int vectors_in(CopyKind kind, int columns) {
  return ceil_div(columns, kind == CopyKind::int8 ? 16 : 8);
}

// The team that idles least and, of those, reads the most at once.
__host__ __device__ constexpr int team_for(int vectors) {
  int best = lanes_for(vectors);
  for (int lanes = best / 2; lanes >= 8; lanes /= 2) {
    if (round_up(vectors, lanes) < round_up(vectors, best)) best = lanes;
  }
  return best;
}

// What a block needs to measure its query. `shared` has room for the query as floats.
struct Walker {
  const GraphSearch& job;
  const Coding& coding;
  int number;
  const float* point;
  QueryScale scale;
  char* shared;
};

// The loop that the compressed copies share. `term` is one vector's part of a row's cost.
template <CopyKind Kind>
class TeamMeasure {
 public:
  __device__ explicit TeamMeasure(const Walker& walker)
      : data_(walker.job.copy.data),
#ifdef GPUKNN_GRAPH_WIDTH
        columns_(round_up(GPUKNN_GRAPH_WIDTH, 8)),
        dot_(false),
#else
        columns_(walker.job.copy.quantiser.space.columns),
        dot_(walker.job.copy.quantiser.space.metric == Metric::inner_product),
#endif
        vectors_(vectors_in(Kind, columns_)),
        lanes_(team_for(vectors_)),
        row_bytes_(Kind == CopyKind::pq ? 4 * walker.coding.words : 16 * vectors_) {
  }

  __device__ void prefetch(int row) const {
    for (int at = 0; at < row_bytes_; at += 128) prefetch_line(row_at(row) + at);
    if (row_bytes_ % 128 != 0) prefetch_line(row_at(row) + row_bytes_ - 1);
  }

 protected:
  __device__ const char* row_at(int row) const { return data_ + int64_t{row} * row_bytes_; }

  // Calls take(row, cost) in one thread for each of the rows. A team has Rows of them in flight.
  template <int Rows, class Term, class Take>
  __device__ __forceinline__ void measure_by(const int* rows, int count, Term term,
                                             Take take) const {
    const int shift = __ffs(lanes_) - 1, teams = kWarp >> shift;
    const int team = threadIdx.x % kWarp >> shift, lane = threadIdx.x & (lanes_ - 1);
    for (int first = threadIdx.x / kWarp * teams * Rows; first < count;
         first += blockDim.x / kWarp * teams * Rows) {
      int mine[Rows];
      float sums[Rows] = {};
#pragma unroll
      for (int i = 0; i < Rows; ++i) mine[i] = rows[min(first + i * teams + team, count - 1)];
      for (int vector = lane; vector < vectors_; vector += lanes_) {
#pragma unroll
        for (int i = 0; i < Rows; ++i) sums[i] += term(row_at(mine[i]), vector);
      }
#pragma unroll
      for (int step = kWarp / 2; step > 0; step /= 2) {
        if (step >= lanes_) continue;
#pragma unroll
        for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, step);
      }
      // Every lane has all the sums now, so different lanes can hand them over together.
      for (int i = lane; i < Rows && first + i * teams + team < count; i += lanes_) {
        int row = mine[0];
        float sum = sums[0];
#pragma unroll
        for (int j = 1; j < Rows; ++j) row = i == j ? mine[j] : row, sum = i == j ? sums[j] : sum;
        take(row, sum);
      }
    }
  }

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

  __device__ const float* stage_query(const Walker& walker) const {
    float* const query = reinterpret_cast<float*>(walker.shared);
    const float gain = dot_ ? 1 : walker.job.copy.quantiser.gain;
    for (int i = threadIdx.x; i < columns_; i += blockDim.x)
      query[i] = fminf(fmaxf(walker.point[i] * gain, -0x1p50f), 0x1p50f);
    return query;
  }

  const char* data_;
  int columns_;
  bool dot_;
  int vectors_, lanes_, row_bytes_;
};

class MeasureHalves : public TeamMeasure<CopyKind::fp16> {
 public:
  __device__ explicit MeasureHalves(const Walker& walker)
      : TeamMeasure(walker), query_(stage_query(walker)) {}

  template <class Take>
  __device__ __forceinline__ void measure(const int* rows, int count, Take take) const {
    const auto term = [&](const char* row, int vector) {
      const uint4 loaded = __ldg(reinterpret_cast<const uint4*>(row) + vector);
      float values[8];
      widen(loaded, values);
      return cost_of(values, query_ + 8 * vector);
    };
    measure_by<4>(rows, count, term, take);
  }

 private:
  const float* query_;
};

// The query is rounded to bytes too, with a step of its own. The cost is |x|^2 / 2 - q.x.
class MeasureBytes : public TeamMeasure<CopyKind::int8> {
 public:
  __device__ explicit MeasureBytes(const Walker& walker)
      : TeamMeasure(walker), query_(reinterpret_cast<const int4*>(walker.shared)) {
    float largest = 0x1p-100f;
    for (int i = threadIdx.x % kWarp; i < columns_; i += kWarp)
      largest = fmaxf(largest, fabsf(walker.point[i]));
    largest = team_max(largest);
    step_ = dot_ ? 1 : fminf(largest * walker.job.copy.quantiser.gain / 127, 0x1p80f);
    for (int i = threadIdx.x; i < 16 * vectors_; i += blockDim.x) {
      reinterpret_cast<int8_t*>(walker.shared)[i] =
          static_cast<int8_t>(i < columns_ ? rintf(walker.point[i] * (127 / largest)) : 0);
    }
  }

  template <class Take>
  __device__ __forceinline__ void measure(const int* rows, int count, Take take) const {
    const auto term = [&](const char* row, int vector) {
      const int4 x = __ldg(reinterpret_cast<const int4*>(row) + vector);
      const auto times = [&](int4 y) {
        return __dp4a(x.x, y.x, __dp4a(x.y, y.y, __dp4a(x.z, y.z, __dp4a(x.w, y.w, 0))));
      };
      return fmaf(times(x), dot_ ? 0 : 0.5f, -step_ * times(query_[vector]));
    };
    measure_by<4>(rows, count, term, take);
  }

 private:
  const int4* query_;
  float step_;
};

class MeasureCodes : public TeamMeasure<CopyKind::pq> {
 public:
  __device__ explicit MeasureCodes(const Walker& walker)
      : TeamMeasure(walker),
        quantiser_(walker.job.copy.quantiser),
        coding_(walker.coding),
        query_(stage_query(walker)) {}

  template <class Take>
  __device__ __forceinline__ void measure(const int* rows, int count, Take take) const {
    const auto term = [&](const char* row, int chunk) {
      const RowWords words{reinterpret_cast<const uint32_t*>(row), 1, 0};
      const int list = words[coding_.words - 1];
      if (list < 0) return 0x1p110f;
      uint4 decoded;
      with_chunk_parts(coding_, [&](auto parts) {
        const char* const books =
            static_cast<const char*>(quantiser_.books) + chunk * coding_.book_bytes;
        if constexpr (parts > 0) decode_chunks<parts, 1>(coding_, words, chunk, books, &decoded);
      });
      float values[8], centre[8];
      widen(decoded, values);
      Row<float>({quantiser_.centres, columns_}, list).load_raw(centre, 8 * chunk);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = fmaf(centre[i], quantiser_.gain, values[i]);
      return cost_of(values, query_ + 8 * chunk);
    };
    measure_by<1>(rows, count, term, take);
  }

 private:
  const Quantiser& quantiser_;
  const Coding& coding_;
  const float* query_;
};

// The rows themselves. Their distances are brought into the Space, where they fit a float.
template <class Real>
class MeasureRows {
 public:
  __device__ explicit MeasureRows(const Walker& walker) : walker_(walker) {}

  __device__ void prefetch(int row) const { Row<Real>(walker_.job.vectors, row).prefetch_start(); }

  template <class Take>
  __device__ __forceinline__ void measure(const int* rows, int count, Take take) const {
    const GraphSearch& job = walker_.job;
    const Space& space = job.copy.quantiser.space;
    const Metric metric = space.metric == Metric::sqeuclidean ? Metric::euclidean : space.metric;
    const double unit = metric == Metric::inner_product ? walker_.scale.unit : 1;
    const Row<Real> query(job.queries, walker_.number);
    for_each_in_teams(count, query.width(), [&](int i, int lanes, bool writes) {
      const Real distance = team_distance(metric, query, Row<Real>(job.vectors, rows[i]), lanes);
      if (writes)
        take(rows[i], static_cast<float>((distance - walker_.scale.shift) / unit * space.scale));
    });
  }

 private:
  const Walker& walker_;
};

}  // namespace gpuknn
