// Predictions from the labels, the targets or the densities of each query's neighbours.
//
// A warp counts a query's votes one class at a time, so it needs no memory for the classes. Every
// sum is in double and in the neighbours' order, so classes at the same distances tie exactly.
#include <climits>

#include "core/matrix.cuh"
#include "votes/api.h"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;

__device__ double value_at(const Voters& voters, int64_t place) {
  return voters.type != Element::float32 ? static_cast<const double*>(voters.values)[place]
                                         : static_cast<const float*>(voters.values)[place];
}

// One query's voters.
class Ballot {
 public:
  __device__ Ballot(const Voters& voters, int64_t query)
      : voters_(voters),
        first_(voters.starts ? voters.starts[query] : query * voters.k),
        size_(voters.starts ? static_cast<int>(voters.starts[query + 1] - first_) : voters.k) {
    for (int i = 0; voters.weighting == Weighting::distance && i < size_; ++i)
      has_match_ |= is_match(i);
  }

  __device__ int size() const { return size_; }
  __device__ int64_t row(int i) const { return voters_.indices[first_ + i]; }

  __device__ double weight(int i) const {
    if (voters_.weighting == Weighting::uniform) return 1;
    if (voters_.weighting == Weighting::given) return value(i);
    return has_match_ ? is_match(i) : 1 / value(i);
  }

  // A warp calls body(label, its weight) for the labels that have voters, ascending.
  template <class Body>
  __device__ void for_each_label(const int* labels, Body body) const {
    for (int label = -1;;) {
      int next = INT_MAX;
      for (int i = threadIdx.x % kWarp; i < size_; i += kWarp) {
        if (const int mine = labels[row(i)]; mine > label) next = min(next, mine);
      }
      label = team_min(next);
      if (label == INT_MAX) return;
      body(label, weight_of([&](int i) { return labels[row(i)] == label; }));
    }
  }

  // A warp sums the weights of the voters i for which counts(i).
  template <class Counts>
  __device__ double weight_of(Counts counts) const {
    double sum = 0;
    for (int first = 0; first < size_; first += kWarp) {
      const int i = first + threadIdx.x % kWarp;
      const bool counted = i < size_ && counts(i);
      const double mine = counted ? weight(i) : 0;
      for (unsigned left = __ballot_sync(kAllLanes, counted); left != 0; left &= left - 1)
        sum += __shfl_sync(kAllLanes, mine, __ffs(left) - 1);
    }
    return sum;
  }

 private:
  __device__ double value(int i) const { return value_at(voters_, first_ + i); }

  // Whether 1 / value is infinite.
  __device__ bool is_match(int i) const { return fabs(value(i)) <= 0x1p-1024; }

  const Voters& voters_;
  int64_t first_;
  int size_;
  bool has_match_ = false;
};

__global__ __launch_bounds__(kThreads) void vote_kernel(const __grid_constant__ Voters voters,
                                                        const int* labels, Items classes,
                                                        Output out) {
  const int64_t query = global_thread() / kWarp;
  if (query >= voters.count) return;
  int64_t winner = 0, absent = 0;
  double max_weight = -kInfinity<double>;
  Ballot(voters, query).for_each_label(labels, [&](int label, double weight) {
    if (weight > max_weight) max_weight = weight, winner = label;
    absent += label == absent;
  });
  // A class with no voters weighs 0, which only counts if no weight is positive.
  if (absent < classes.count && (max_weight < 0 || (max_weight == 0 && absent < winner)))
    winner = absent;
  if (threadIdx.x % kWarp == 0) copy_item(classes, winner, out.data, query * out.stride);
}

__global__ __launch_bounds__(kThreads) void shares_kernel(const __grid_constant__ Voters voters,
                                                          const int* labels, int n_classes,
                                                          double* out) {
  const int64_t query = global_thread() / kWarp;
  if (query >= voters.count) return;
  const Ballot ballot(voters, query);
  const double total = ballot.weight_of([](int) { return true; });
  ballot.for_each_label(labels, [&](int label, double weight) {
    if (threadIdx.x % kWarp == 0) out[query * n_classes + label] = weight / (total ? total : 1);
  });
}

// A thread for each output of each query.
template <class Real>
__global__ __launch_bounds__(kThreads) void average_kernel(const __grid_constant__ Voters voters,
                                                           const Real* targets, int width,
                                                           Real* out) {
  if (global_thread() / width >= voters.count) return;
  const Ballot ballot(voters, global_thread() / width);
  targets += global_thread() % width;
  double sum = 0, total = 0;
  for (int i = 0; i < ballot.size(); ++i) {
    const double weight = ballot.weight(i);
    sum += __dmul_rn(weight, targets[ballot.row(i) * width]), total += weight;
  }
  out[global_thread()] = static_cast<Real>(sum / total);
}

__global__ void weights_kernel(Matrix weights, Status* status) {
  if (global_thread() >= weights.count) return;
  const Row<double> row(weights, global_thread());
  int zeros = 0;
  while (zeros < weights.width && row[zeros] == 0) ++zeros;
  if (zeros == weights.width) status->has_unanswered = true;
}

// The inverse of the mean reachability distance. The small term keeps it finite among copies.
template <class ReachOf>
__device__ double density_of(const Voters& voters, int64_t query, ReachOf reach_of) {
  double sum = 0;
  for (int64_t i = query * voters.k; i < (query + 1) * voters.k; ++i)
    sum += fmax(value_at(voters, i), reach_of(voters.indices[i]));
  return 1 / (sum / voters.k + 1e-10);
}

// These two have a thread for each query.
__global__ __launch_bounds__(kThreads) void localities_kernel(const __grid_constant__ Voters voters,
                                                              Locality* out) {
  const int64_t query = global_thread();
  if (query >= voters.count) return;
  const auto reach_of = [&](int64_t row) { return value_at(voters, (row + 1) * voters.k - 1); };
  out[query] = {reach_of(query), density_of(voters, query, reach_of)};
}

__global__ __launch_bounds__(kThreads) void outliers_kernel(const __grid_constant__ Voters voters,
                                                            const Locality* localities,
                                                            double* out) {
  const int64_t query = global_thread();
  if (query >= voters.count) return;
  const double own = density_of(voters, query, [&](int64_t row) { return localities[row].reach; });
  double sum = 0;
  for (int i = 0; i < voters.k; ++i)
    sum += localities[voters.indices[query * voters.k + i]].density;
  out[query] = -sum / voters.k / own;
}

struct DistinctWork {
  int bits;
  int* table;  // the first row to come with each pattern, or -1
  int* leaders;
  int* counter;
  size_t bytes;

  DistinctWork(void* base, int count) : bits(1) {
    while (int64_t{1} << bits < int64_t{2} * count) ++bits;
    Arena arena(base);
    table = arena.take<int>(size_t{1} << bits);
    leaders = arena.take<int>(count);
    counter = arena.take<int>(1);
    bytes = arena.bytes();
  }
};

__global__ void lead_kernel(Strided column, DistinctWork work, uint64_t* values, int64_t* places) {
  if (global_thread() >= column.rows) return;
  const int row = static_cast<int>(global_thread());
  const uint64_t mine = load_bits(column, row, 0), last = (uint64_t{1} << work.bits) - 1;
  int leader;
  for (uint64_t slot = mine * 0x9E3779B97F4A7C15 >> (64 - work.bits);; slot = (slot + 1) & last) {
    leader = __ldcg(work.table + slot);
    if (leader < 0) leader = atomicCAS(work.table + slot, -1, row);
    if (leader < 0 || load_bits(column, leader, 0) == mine) break;
  }
  work.leaders[row] = leader;
  if (leader < 0) values[places[row] = atomicAdd(work.counter, 1)] = mine;
}

__global__ void follow_kernel(const int* leaders, int count, int64_t* places) {
  if (global_thread() < count && leaders[global_thread()] >= 0)
    places[global_thread()] = places[leaders[global_thread()]];
}

}  // namespace

void vote(Voters voters, const int* labels, Items classes, Output out, Stream stream) {
  launch<vote_kernel>(grid_for(int64_t{voters.count} * kWarp, kThreads), stream, voters, labels,
                      classes, out);
}

void share_votes(Voters voters, const int* labels, int n_classes, double* out, Stream stream) {
  fill_bytes(out, 0, sizeof(double) * voters.count * n_classes, stream);
  launch<shares_kernel>(grid_for(int64_t{voters.count} * kWarp, kThreads), stream, voters, labels,
                        n_classes, out);
}

void average(Voters voters, Matrix targets, void* out, Stream stream) {
  with_real(targets.type, [&](auto real) {
    using Real = decltype(real);
    launch<average_kernel<Real>>(grid_for(int64_t{voters.count} * targets.width, kThreads), stream,
                                 voters, static_cast<const Real*>(targets.data), targets.width,
                                 static_cast<Real*>(out));
  });
}

void check_weights(Matrix weights, Status* status, Stream stream) {
  launch<weights_kernel>(grid_for(weights.count, kThreads), stream, weights, status);
}

void measure_localities(Voters voters, Locality* out, Stream stream) {
  launch<localities_kernel>(grid_for(voters.count, kThreads), stream, voters, out);
}

void score_outliers(Voters voters, const Locality* localities, double* out, Stream stream) {
  launch<outliers_kernel>(grid_for(voters.count, kThreads), stream, voters, localities, out);
}

size_t list_distinct_bytes(int count) { return DistinctWork(nullptr, count).bytes; }

int list_distinct(Strided column, uint64_t* values, int64_t* places, void* workspace,
                  Stream stream) {
  const int count = static_cast<int>(column.rows);
  const DistinctWork work(workspace, count);
  fill_bytes(work.table, 0xff, sizeof(int) << work.bits, stream);
  fill_bytes(work.counter, 0, sizeof(int), stream);
  launch<lead_kernel>(grid_for(count, kThreads), stream, column, work, values, places);
  launch<follow_kernel>(grid_for(count, kThreads), stream, work.leaders, count, places);
  return read_count(work.counter, stream);
}

}  // namespace gpuknn
