// Each row's mean distance to each cluster, of which only its own and the nearest are kept.
//
// The rows are in order of cluster. On the tile loop, a warp takes 16 of them through all the
// others, with the split product of distances/split.cuh. It finishes each distance in its register,
// and adds it to the present cluster's sum. The expanded form is least accurate for close pairs, so
// a bound on the error is added up as well, and a row that it does not clear is left as NaN.
//
// Among many clusters, few can be a row's nearest. So a first pass may take a single product, whose
// bound is far wider, and only mark the tiles of the clusters that it cannot rule out.
//
// Rows left as NaN, and other metrics, take whole rows of the distance matrix, a block for each.
#include "core/matrix.cuh"
#include "density/marked_tiles.cuh"
#include "distances/split.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 1024;
// The float sums, and the relative part of the split product's error, stay under this.
constexpr float kRelativeError = 4e-6f;
constexpr float kMinSquare = 0x1p-120f;

// A squared distance d^2 is off by some share of the two squared norms, which come to at most
// 3 |x|^2 + 2 d^2. These are its two parts: a share of |x|^2, and one of the mean distance.
struct Errors {
  float of_square, of_mean;

  static Errors of(bool split, int width) {
    if (split) return {3 * kExpandedError, kRelativeError};
    const float share = 0x1p-10f + (width + 16) * 0x1p-22f;  // two roundings to fp16, and the sum's
    return {3 * share, 3 * share + kRelativeError};
  }
};

// A row's mean distances so far, and how far off they may be.
template <class Real>
struct Means {
  Real own = 0, own_error = 0;
  Real nearest = kInfinity<Real>;
  Real least = kInfinity<Real>, most = kInfinity<Real>;  // that the nearest may truly be
  bool is_alone = false;

  // Returns a figure that is above `most` only if the silhouette cannot depend on this cluster.
  __device__ Real add(int position, int begin, int end, double sum, Real error = 0) {
    const bool is_own = begin <= position && position < end;
    const int size = max(1, end - begin - is_own);
    // On the tile loop, the tensor cores would wait for a division.
    const Real share = std::is_same_v<Real, float> ? approximate_inverse(size) : 1.0 / size;
    const Real mean = static_cast<Real>(sum * share);
    error *= share;
    if (is_own) {
      own = mean, own_error = error, is_alone = end - begin == 1;
      return -kInfinity<Real>;
    }
    const Real lowest = fmax(mean - error, -kInfinity<Real>);  // never NaN
    nearest = fmin(nearest, mean), least = fmin(least, lowest), most = fmin(most, mean + error);
    return lowest;
  }

  __device__ Real silhouette() const {
    const Real value = (nearest - own) / fmax(nearest, own);
    return is_alone || value != value ? 0 : value;
  }
};

// The clusters with the lowest such figures. They wait here, since a later one may rule them out.
struct Shortlist {
  struct Entry {
    float lowest = kInfinity<float>;
    int cluster = -1;
  } entries[5];

  // Returns the one that there is no room for.
  __device__ Entry insert(Entry entry) {
#pragma unroll 1
    for (Entry& kept : entries) {
      if (const Entry other = kept; entry.lowest < other.lowest) kept = entry, entry = other;
    }
    return entry;
  }
};

__device__ int begin_of(const ClusteredRows& clusters, int cluster) {
  return cluster == 0 ? 0 : clusters.ends[cluster - 1];
}

struct SumArguments {
  Operand queries, rows;
  SilhouetteJob job;
  Errors errors;
};

class SumByCluster {
 public:
  static constexpr int kRows = kRowTile;
  using Arguments = SumArguments;
  struct Scratch {
    Means<float> means[16];
    Shortlist shortlists[16];
  };

  __device__ SumByCluster(const Arguments& arguments, Scratch& scratch)
      : in_(arguments), scratch_(scratch) {}

  __device__ void begin(int query) {
    begin_ = kNowhere;
    if (position_ == in_.job.first + query) return;
    position_ = in_.job.first + query;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // A silhouette has no scale, so a query measures in the unit that spares it a product.
      const float unit = in_.queries.units[query + 8 * half];
      const float inverse = __int_as_float(0x7f000000 - __float_as_int(unit));  // of a power of two
      gain_[half] = unit > 0 ? inverse * (in_.job.metric == Metric::cosine ? 1 : 0.5f) : 1;
      const float square = in_.queries.squares[query + 8 * half] * gain_[half];
      square_[half] = fmaxf(fmaf(square, in_.errors.of_square, square), kMinSquare);
      if (is_leader()) means(half) = {}, shortlist(half) = {};
    }
  }

  __device__ __forceinline__ void process_tile(Scores& scores, int row_tile) {
    const int first = row_tile * kRows;
    if (begin_ == kNowhere) open_cluster(first_cluster_from(first));
    prefetch_terms(first + kRows);
    const int of_warp = position_ - threadIdx.x % kWarp / 4;
    const bool has_self = of_warp / kRows == row_tile;  // a batch starts at a multiple of 16
    const bool is_plain = is_rooted() && !has_self;
    if (is_plain && begin_ <= first && first + kRows < end_) return add<true>(scores, first, true);
#pragma unroll
    for (int i = 0; i < Scores::kEach; i += 4) finish_squares(scores, first, i);
    while (begin_ < first + kRows && begin_ < end_) {
      add<false>(scores, first, is_plain);
      if (end_ > first + kRows) break;
      close_cluster();
    }
  }

  // What a query's last item writes is final.
  __device__ void end() {
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const int position = position_ + 8 * half;
      if (!is_leader() || position >= in_.job.first + in_.job.count) continue;
      const Means<float>& means = this->means(half);
      if (is_screen()) {
#pragma unroll 1
        for (const Shortlist::Entry entry : shortlist(half).entries) mark(entry, means.most);
        continue;
      }
      const float error = means.own_error + (means.nearest - means.least);
      const float scale = fmaxf(means.own - means.own_error, means.least);
      const bool is_sound = means.is_alone || error < in_.job.tolerance * scale;
      in_.job.out[position] = is_sound && fmaxf(means.own, means.nearest) <= kMaxFinite<float>
                                  ? means.silhouette()
                                  : std::numeric_limits<float>::quiet_NaN();
    }
  }

 private:
  static constexpr int kNowhere = -1;

  __device__ static bool is_leader() { return threadIdx.x % 4 == 0; }
  // Only the first lane of a query touches these two.
  __device__ Means<float>& means(int half) const { return scratch_.means[place_of(half)]; }
  __device__ Shortlist& shortlist(int half) const { return scratch_.shortlists[place_of(half)]; }
  __device__ static int place_of(int half) { return threadIdx.x % kWarp / 4 + 8 * half; }
  __device__ bool is_screen() const { return !in_.job.out; }
  __device__ bool is_rooted() const { return in_.job.metric == Metric::euclidean; }
  __device__ float error_of(int half) const {
    return fmaxf(square_[half] * in_.errors.of_square, kMinSquare);
  }

  __device__ void prefetch_terms(int first) const {
    const int row = min(first, in_.rows.padded - kRows) + threadIdx.x % kWarp * 8;
    prefetch_l1(in_.rows.squares + row), prefetch_l1(in_.rows.units + row);
  }

  // Four of each query's, from score i. They are raised by their error, which keeps them positive.
  __device__ __forceinline__ void finish_squares(Scores& scores, int first, int i) const {
    const int64_t own = first + threadIdx.x % 4 * 4;  // so that all the loads share one address
    const Vector<float> squares = load_four(in_.rows.squares + own + 4 * i),
                        units = load_four(in_.rows.units + own + 4 * i);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const int half = j / 4;
      float& score = scores.at(half, i + j % 4);
      const float norms = fmaf(squares.at[j % 4], gain_[half], square_[half]);
      score = fmaf(-score, units.at[j % 4], norms);
    }
  }

  // Adds the present cluster's part of a tile, which `is_plain` if it has roots and no query's own
  // row. A whole tile's squares are finished on the way, among the slow roots.
  template <bool IsWhole>
  __device__ __forceinline__ void add(Scores& scores, int first, bool is_plain) {
    float sums[2] = {}, inverses[2] = {};
#pragma unroll
    for (int i = 0; i < Scores::kEach; i += 4) {
      const int start = first + 4 * i;
      const auto add_eight = [&](bool takes_all) {
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const int half = j / 4, position = start + threadIdx.x % 4 * 4 + j % 4;
          const float square = scores.at(half, i + j % 4);
          float inverse = takes_all || is_rooted() ? approximate_inverse_sqrt(square) : 1;
          if (!takes_all &&
              (position < begin_ || position >= end_ || position == position_ + 8 * half))
            inverse = 0;
          sums[half] = fmaf(square, inverse, sums[half]), inverses[half] += inverse;
        }
      };
      if (IsWhole) finish_squares(scores, first, i);
      if (IsWhole || (is_plain && begin_ <= start && start + 16 <= end_)) {
        add_eight(true);
      } else if (begin_ < start + 16 && start < end_) {
        add_eight(false);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half)
      sum_[half] += sums[half], inverses_[half] += inverses[half];
  }

  // An item leaves out the clusters that reach past its ends.
  __device__ int first_cluster_from(int position) const {
    int low = 0, high = in_.job.clusters.count;
    while (low < high) {
      const int middle = low + (high - low) / 2;
      begin_of(in_.job.clusters, middle) < position ? low = middle + 1 : high = middle;
    }
    return low;
  }

  __device__ __forceinline__ void open_cluster(int cluster) {
    const ClusteredRows& clusters = in_.job.clusters;
    cluster_ = cluster, begin_ = begin_of(clusters, cluster);
    end_ = clusters.ends[min(cluster, clusters.count - 1)];
#pragma unroll
    for (int half = 0; half < 2; ++half) sum_[half] = 0, inverses_[half] = 0;
  }

  __device__ __forceinline__ void close_cluster() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // A raised square is too high by up to twice its error, and its root by that times its
      // inverse. The middle of that range counts.
      const float excess = team_sum(inverses_[half], 4) * error_of(half);
      double sum = team_sum(sum_[half], 4) - excess;
      if (sum < 0) sum = 0;
      const float error = excess + static_cast<float>(sum) * in_.errors.of_mean;
      if (!is_leader()) continue;
      const float lowest = means(half).add(position_ + 8 * half, begin_, end_, sum, error);
      if (const float most = means(half).most; is_screen() && lowest <= most)
        mark(shortlist(half).insert({lowest, cluster_}), most);
    }
    __syncwarp();
    open_cluster(cluster_ + 1);
  }

  __device__ void mark(Shortlist::Entry entry, float most) const {
    if (entry.cluster < 0 || entry.lowest > most) return;
    bool* const marks =
        in_.job.marks + MarkedTiles::first_mark(position_ - in_.job.first, in_.rows.padded / kRows);
    const int last = (in_.job.clusters.ends[entry.cluster] - 1) / kRows;
#pragma unroll 1
    for (int tile = begin_of(in_.job.clusters, entry.cluster) / kRows; tile <= last; ++tile)
      marks[tile] = true;
  }

  const Arguments& in_;
  Scratch& scratch_;
  int position_ = kNowhere;
  int cluster_, begin_, end_;  // past the last cluster, the two are equal
  float square_[2], gain_[2], inverses_[2];
  double sum_[2];
};

// Large clusters take the whole block, one after another, and the rest a warp each.
template <class Real>
__global__ __launch_bounds__(kThreads) void matrix_silhouettes_kernel(ClusteredRows clusters,
                                                                      const int* positions,
                                                                      const Real* distances,
                                                                      double* out) {
  __shared__ double nearest[kWarp], own;
  __shared__ bool is_alone;
  const int position = positions[blockIdx.x], warp = threadIdx.x / kWarp;
  distances += int64_t{blockIdx.x} * clusters.rows.count;
  Means<double> means;
  const auto add = [&](int cluster, int thread, int threads) {
    const int begin = begin_of(clusters, cluster), end = clusters.ends[cluster];
    double sum = 0;
#pragma unroll 4
    for (int64_t i = begin + thread; i < end; i += threads) sum += i == position ? 0 : distances[i];
    means.add(position, begin, end, threads == kWarp ? team_sum(sum) : block_sum(sum));
    if (thread == 0 && begin <= position && position < end)
      own = means.own, is_alone = means.is_alone;
  };
  for (int cluster = 0; cluster < clusters.n_large; ++cluster) add(cluster, threadIdx.x, kThreads);
  for (int cluster = clusters.n_large + warp; cluster < clusters.count; cluster += kThreads / kWarp)
    add(cluster, threadIdx.x % kWarp, kWarp);
  if (threadIdx.x % kWarp == 0) nearest[warp] = means.nearest;
  __syncthreads();
  if (warp != 0) return;
  means.nearest = team_min(nearest[threadIdx.x]), means.own = own, means.is_alone = is_alone;
  if (threadIdx.x == 0) out[position] = means.silhouette();
}

__global__ __launch_bounds__(kThreads) void weigh_distances_kernel(Matrix distances,
                                                                   const double* weights,
                                                                   double* out) {
  const double* const row = Row<double>(distances, blockIdx.x).raw();
  double sum = 0;
  for (int64_t i = threadIdx.x; i < distances.width; i += blockDim.x) sum += row[i] * weights[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

struct PackedClusters {
  Operand rows;
  Matrix centre;
  size_t bytes;

  PackedClusters(void* base, const Matrix& source, bool split) {
    Arena arena(base);
    rows = take_operand(arena, source, split, kRowTile, kRowTile);
    centre = matrix_of(arena.take<double>(source.width), 1, source.width, real_type(source.type));
    bytes = arena.bytes();
  }
};

Operand take_queries(Arena& arena, const Matrix& queries, bool split, const TilePlan& plan) {
  return take_operand(arena, queries, split, kQueryTile, kQueryTile * plan.cluster);
}

// Normalising in float would blur the rows that point nearly the same way.
bool needs_float64(const Matrix& rows) {
  return rows.normalisers || real_type(rows.type) == Element::float64;
}

Operand without_rows(Operand side) {
  side.padded = 0;
  return side;
}

}  // namespace

size_t pack_clusters_bytes(Matrix rows, bool split) {
  return PackedClusters(nullptr, rows, split).bytes;
}

void pack_clusters(Matrix rows, Metric metric, bool split, void* packed, Status* status,
                   Stream stream) {
  const PackedClusters to(packed, rows, split);
  choose_centre(rows, const_cast<void*>(to.centre.data), stream);
  pack_operands(without_rows(to.rows), to.rows, to.centre, metric, split, status, stream,
                needs_float64(rows));
}

size_t product_silhouettes_bytes(Matrix queries, TilePlan plan) {
  Arena arena(nullptr);
  take_queries(arena, queries, true, plan);
  return arena.bytes();
}

void product_silhouettes(SilhouetteJob job, TilePlan plan, void* workspace, Stream stream) {
  const bool split = job.out;
  const PackedClusters packed(job.packed, job.clusters.rows, split);
  Matrix batch = job.clusters.rows;
  batch.first += job.first, batch.count = job.count;
  Arena arena(workspace);
  const Operand queries = take_queries(arena, batch, split, plan), &rows = packed.rows;
  if (!split) {
    const int64_t groups = ceil_div(job.count, kMarkedQueries);
    fill_bytes(job.marks, 0, groups * (rows.padded / kRowTile), stream);
  }
  pack_operands(queries, without_rows(rows), packed.centre, job.metric, split, nullptr, stream,
                needs_float64(batch));
  const MarkedTiles source{packed_product(queries.packed, job.count, rows.packed, rows.padded,
                                          product_steps(batch.width, split), plan),
                           split ? job.marks : nullptr};
  if (source.marks) plan.blocks = source.query_tiles;  // Their work differs, so the card deals it.
  run_tile_loop<SumByCluster>(source, plan, {queries, rows, job, Errors::of(split, batch.width)},
                              stream);
}

void matrix_silhouettes(ClusteredRows clusters, const int* positions, Matrix distances, double* out,
                        Stream stream) {
  with_real(distances.type, [&](auto real) {
    using Real = decltype(real);
    launch<matrix_silhouettes_kernel<Real>>({distances.count, kThreads}, stream, clusters,
                                            positions, static_cast<const Real*>(distances.data),
                                            out);
  });
}

void weigh_distances(Matrix distances, const double* weights, double* out, Stream stream) {
  const int threads = std::min(round_up(ceil_div(distances.width, 8), kWarp), kThreads);
  launch<weigh_distances_kernel>({distances.count, threads}, stream, distances, weights, out);
}

}  // namespace gpuknn
