// The native interface. Callers own all memory: functions take device pointers, sizes and a stream,
// queue their work, and throw std::runtime_error or std::bad_alloc if CUDA refuses it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gpuknn {

using Stream = void*;

// ---- The card (device.cu) -----------------------------------------------------------------------

struct Card {
  char name[256];
  int major, minor;
  int multiprocessors;
  int shared_memory;  // the most bytes that one block can have
  bool wgmma;         // whether the code that this card loads has Hopper's tensor-core loop
};

const char* compiled_architectures();
int driver_version();  // 0 without a driver
int device_count();
Card current_card();  // throws if no compiled code runs on it

// ---- Arrays (kernels/arrays.cu) -----------------------------------------------------------------

// A row is read as (row - mean) * factor. The factor is 0 for a row that cannot be normalised.
struct Normaliser {
  double mean, factor;
};

// Some rows of a C-contiguous float or double array. Row i of the view is row first + i of the
// array or, with ids, row ids[first + i].
struct Matrix {
  const void* data;
  int width;
  bool is_double;
  int first, count;
  const int* ids;
  const Normaliser* normalisers;  // if any, one for each row of the array
};

// A two-dimensional array of any layout. kind and item_size are those of its NumPy dtype.
struct Strided {
  const void* data;
  int64_t rows, width, row_stride, column_stride;  // strides are in bytes
  char kind;
  int item_size;
};

// A contiguous array of items of 1, 2, 4 or 8 bytes.
struct Items {
  const void* data;
  int64_t count;
  int item_size;
};

// Flags that kernels raise, in pinned host memory. The caller clears them, and reads them after
// wait_for.
struct Status {
  bool has_nan, has_infinity, has_negative, has_unanswered;
  double report[4];  // what a function says that it reports
};

void wait_for(Stream stream);
int read_count(const int* count, Stream stream);  // waits
void* record_event(Stream stream);
void wait_for_event(void* event);  // once for each, since it frees the event
void check_finite(Matrix matrix, Status* status, Stream stream);
void convert(Strided from, void* to, bool to_double, Stream stream);

void gather(Matrix rows, void* out, Stream stream);
void look_up(Items table, const int64_t* places, int64_t count, void* out, Stream stream);
void narrow(const int64_t* from, int* to, int count, Stream stream);
void copy_bytes(const void* from, void* to, size_t bytes, Stream stream);  // also to pinned memory
void fill_bytes(void* memory, int value, size_t bytes, Stream stream);
// order[i] is the number of row i * stride mod count of the view. Stride and count are coprime.
void scatter_order(Matrix rows, int stride, int* order, Stream stream);

// ---- Metrics ------------------------------------------------------------------------------------

// Correlation is cosine, with rows normalised about their means.
enum class Metric : int {
  euclidean,
  sqeuclidean,
  cosine,
  inner_product,  // the last with a product form
  manhattan,
  chebyshev,
  minkowski,
  canberra,
  braycurtis,
  hamming,
  jaccard,
  hellinger,
  jensenshannon,
  haversine,
};

struct Formula {
  Metric metric;
  double p;  // for minkowski
};

enum class Normalising : int { unit, centred_unit, unit_sum };

// kernels/normalisers.cu. Under unit_sum, reports negative values.
void find_normalisers(Matrix matrix, Normalising kind, Normaliser* out, Status* status,
                      Stream stream);

// ---- The 16-bit copy (kernels/frame.cu, kernels/pack.cu) ----------------------------------------

// Rows are rounded to fp16 as scale * (row - centre).
struct Frame {
  void* centre;   // one row, of the rows' type
  double* scale;  // a power of two
};

void choose_centre(Matrix rows, void* centre, Stream stream);
void choose_frame(Matrix rows, Frame frame, Stream stream);
size_t packed_rows_bytes(int count, int width);
void pack_rows(Matrix rows, Metric metric, Frame frame, void* packed, Stream stream,
               int row_tile = 256);
// The other side of the product, for the nearest centre. It takes packed_rows_bytes too.
void pack_points(Matrix points, Metric metric, Frame frame, void* packed, Stream stream);

// ---- Distance matrices --------------------------------------------------------------------------

// Line i, of the queries' type, gets query i's distances.
struct Output {
  void* data;
  int64_t stride;
};

// kernels/distances.cu
void direct_distances(Matrix queries, Matrix rows, Formula formula, Output out, Stream stream);

// See gpuknn/_backends/plan for this and the other plans.
struct TilePlan {
  bool wgmma;
  int row_tile;  // 256 or 64
  int blocks, cluster;
  int span, band;
  int stages, stage_steps;
  int query_slots, lead;
};

struct ProductPlan {
  int batch, chunk;  // the most queries and rows in a part
  bool split, repair, reports;
  TilePlan tiles;
};

constexpr int kNoSelf = INT32_MIN;

// A part of a float matrix, under a metric with a product form.
struct Pairwise {
  Matrix queries, rows;
  Matrix all_rows;  // they choose the centre, so that the parts agree
  Metric metric;
  Output out;
  int self;  // query i is row self + i, unless this is kNoSelf
};

// kernels/pairwise.cu. The first may leave entries NaN, for the second to compute from the same
// workspace. It returns once it has read the rows, with has_unanswered raised if it refused any.
// If the plan `reports`, the work that is still queued raises that flag for any other such entry.
// Without a status, it returns at once.
size_t product_distances_bytes(int width, ProductPlan plan);
void product_distances(Pairwise job, ProductPlan plan, void* workspace, Status* status,
                       Stream stream);
void repair_distances(Pairwise job, ProductPlan plan, void* workspace, Stream stream);

// ---- Exact search -------------------------------------------------------------------------------

// A line of k for each row of the query array. Distances have the queries' type.
struct Answers {
  void* distances;
  int64_t* indices;
  int k;
};

// How a block keeps its best k.
struct SelectPlan {
  int threads;
  int capacity;
  bool in_shared;  // else the buffers are in the workspace
};

struct ScreenPlan {
  int sample_tiles;
  int sample_group;  // the sample pass keeps the best score of every 8 or 64 rows
  int rank;          // which of the folds becomes the threshold
  int folds;         // the threshold is chosen among this many minima of those
  int list_capacity;
  float caution;  // the share of the error bound that the threshold allows for: a power of two
  bool trusting;  // take the k lowest scores, with no proof
  TilePlan sample, scan;
  SelectPlan threshold, finish;
};

struct Screen {
  Matrix rows;  // in the order in which they were packed
  Metric metric;
  Frame frame;
  void* packed;
  const void* mask;  // if any, the rows that may be found: see mask_tiles
};

// kernels/screen.cu. A query that it cannot settle gets kUnanswered as its first index.
constexpr int64_t kUnanswered = -2;
size_t screened_search_bytes(Matrix queries, ScreenPlan plan);
void screened_search(Screen screen, Matrix queries, Answers answers, ScreenPlan plan,
                     void* workspace, Status* status, Stream stream);

// The points whose distance from `middle` is at most `ratio` times that of `reference`.
struct Ball {
  Matrix middle, reference;  // one row each
  Metric metric;
  double ratio;
};

// kernels/subsets.cu. These list row numbers, wait, and return how many. The list needs room for
// one more than the view has.
int list_marked(Matrix queries, Answers answers, int64_t mark, int* list, Stream stream);
int list_within(Matrix rows, Ball ball, int* list, Stream stream);

// kernels/direct.cu. Computes every distance, `chunk` rows at a time.
size_t direct_search_bytes(Matrix queries, int chunk, SelectPlan plan);
void direct_search(Matrix rows, Formula formula, Matrix queries, Answers answers, int chunk,
                   SelectPlan plan, void* workspace, Stream stream);

// kernels/tree_build.cu and kernels/tree_search.cu, for Euclidean rows up to four wide.
size_t tree_bytes(Matrix rows);
size_t build_tree_bytes(Matrix rows);
void build_tree(Matrix rows, void* tree, void* workspace, Stream stream);
void tree_search(Matrix rows, void* tree, Metric metric, Matrix queries, Answers answers,
                 SelectPlan plan, Stream stream);

// The row that line i loses: hidden[i], or else own[i], or else first + i. A line without it loses
// its last entry, or its first if all are equally far and the row is neither hidden nor negative.
struct Dropped {
  const int* hidden;
  const int64_t* own;
  int64_t first;
};

// kernels/arrays.cu. These write the lines of the queries in the view.
void drop_self(Answers from, Answers to, Matrix queries, Dropped dropped, Stream stream);
void merge_answers(Answers first, Answers second, int64_t offset, Answers to, Matrix queries,
                   Stream stream);

// ---- The nearest centre -------------------------------------------------------------------------

// Points and centres have one type. The metric is euclidean, sqeuclidean or cosine.
struct Nearest {
  Matrix points, centres;
  Metric metric;
  int64_t* out;    // for each row of the points' array: its centre, or kUnanswered
  Status* status;  // may be null
};

// kernels/nearest_direct.cu, for Euclidean rows of up to 64 bytes. `distances` may be null.
void nearest_direct(Nearest job, void* distances, Stream stream);
// The distance to the centre in `out`. One that is not finite raises has_unanswered.
void nearest_distances(Nearest job, void* distances, Stream stream);

// kernels/nearest_grouped.cu. Points and centres are each `groups` equal runs, and a point sees
// only its own run's centres: up to 256, of up to 16 floats. It leaves none unanswered.
void nearest_grouped(Nearest job, int groups, Stream stream);
// Turns the centres' numbers within their runs into their numbers among all.
void number_through_groups(Nearest job, int groups, Stream stream);

// kernels/nearest_tensor.cu, for up to 65,536 centres. `trusting` takes the lowest score unproven.
size_t nearest_tensor_bytes(int points, int centres, int width);
void nearest_tensor(Nearest job, Frame frame, const void* packed_points, TilePlan plan,
                    bool trusting, void* workspace, Stream stream);

// ---- k-means ------------------------------------------------------------------------------------

// kernels/columns.cu. Each feature times its shrink, a power of two, is within 1. `moments` gets
// the variances, and then the means.
size_t describe_columns_bytes(Matrix rows);
void describe_columns(Matrix rows, double* moments, double* shrinks, void* workspace,
                      Stream stream);

struct Clusters {
  Matrix points;
  int count;
  const double* weights;  // may be null
  double weight_shrink;
  const double* shrinks;
  const int64_t* nearest;
  int* labels;  // the cluster that each point is counted in
  void* table;
  int block_points;  // how many one block of update_sums takes
  int all_points;    // that share the table, if `points` is only a part of them
};

// kernels/cluster_sums.cu
size_t cluster_table_bytes(Matrix points, int clusters);
void clear_sums(Clusters job, Stream stream);
void update_sums(Clusters job, Stream stream);
// Reports the points that changed cluster, the squared shift, the empty clusters, and whether
// update_sums had to leave unanswered points out.
void move_centres(Clusters job, bool unit, const void* from, void* to, Status* status,
                  Stream stream);
// A line for each cluster: its sums from `first_feature` on, then its weight.
// It raises has_unanswered if an update has left points out.
void read_sums(Clusters job, int first_feature, double* out, Status* status, Stream stream);

// A point costs its weight times its distance, or its squared distance.
struct Costs {
  void* distances;
  bool is_double, squared;
  int count;
  const double* weights;  // may be null
};

struct Seeding {
  Matrix points;
  Metric metric;
  Costs costs;
  int* candidates;
};

// kernels/seeding.cu. `fractions` and `slots` are on the host.
int cost_sums_count(int points);
void sum_costs(Costs costs, double* sums, Stream stream);
// Line t of `out` gets the lower of `closest` and line t of `trials`, and line t of `sums` what
// sum_costs gives for that.
void try_costs(Costs closest, const void* trials, int count, Output out, double* sums,
               Stream stream);
void draw_candidates(Seeding job, const double* fractions, int count, double* sums, double* drawn,
                     Stream stream);
// For up to 256 candidates.
size_t mark_candidates_bytes(Matrix points);
void mark_candidates(Seeding job, int count, Frame frame, const void* packed_points, TilePlan plan,
                     void* marks, Stream stream);
// Reports the slot that it chose, and returns once it has. `marks` may be null.
size_t choose_candidate_bytes(int points, int trials);
void choose_candidate(Seeding job, const int* slots, int count, void* marks, void* workspace,
                      Status* status, Stream stream);

}  // namespace gpuknn
