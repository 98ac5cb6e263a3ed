// The native interface of k-means and the nearest centre, under the rules of core/api.h.
#pragma once

#include "core/api.h"

namespace gpuknn {

// ---- The nearest centre -------------------------------------------------------------------------

// Centres have the type that the points are computed in. The metric is euclidean, sqeuclidean or
// cosine.
struct Nearest {
  Matrix points, centres;
  Metric metric;
  int64_t* out;  // for each row of the points' array: its centre, or kUnanswered
  Status* status = nullptr;
};

// nearest_direct.cu, for Euclidean rows of up to 64 bytes. `distances` may be null.
void nearest_direct(Nearest job, void* distances, Stream stream);
// The distance to the centre in `out`. One that is not finite raises has_unanswered.
void nearest_distances(Nearest job, void* distances, Stream stream);

// nearest_grouped.cu. Points and centres are each `groups` equal runs, and a point sees
// only its own run's centres: up to 256, of up to 16 floats. It leaves none unanswered.
void nearest_grouped(Nearest job, int groups, Stream stream);
// Turns the centres' numbers within their runs into their numbers among all.
void number_through_groups(Nearest job, int groups, Stream stream);

// nearest_tensor.cu, for up to 65,536 centres. `trusting` takes the lowest score unproven.
size_t nearest_tensor_bytes(int points, int centres, int width);
void nearest_tensor(Nearest job, Frame frame, const void* packed_points, TilePlan plan,
                    bool trusting, void* workspace, Stream stream);

// Bounds on the distances from each of an array's points to the centres: see notes.cuh.
struct Notes {
  void* lanes;         // notes_bytes
  float* uppers;       // may be null
  const float* norms;  // from find_norms
  int count;
};

// The same search on tiles of 256, which also takes notes. With no `out`, that is all that it does.
void nearest_noting(Nearest job, Frame frame, const void* packed_points, TilePlan plan, Notes notes,
                    void* workspace, Stream stream);

// nearest_int8.cu, for as many. It gives the distances too, and needs a status.
size_t nearest_int8_bytes(int points, int centres, int width, TilePlan plan);
void nearest_int8(Nearest job, Frame frame, TilePlan plan, void* distances, void* workspace,
                  Stream stream);

// ---- k-means ------------------------------------------------------------------------------------

// columns.cu. Each feature times its shrink, a power of two, is within 1. `moments` gets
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
  int block_points;    // how many one block of update_sums takes
  int all_points = 0;  // that share the table, if `points` is only a part of them
};

// cluster_sums.cu
size_t cluster_table_bytes(Matrix points, int clusters);
void clear_sums(Clusters job, Stream stream);
void update_sums(Clusters job, Stream stream);
// Reports the points that changed cluster, the squared shift, the empty clusters, and whether
// update_sums had to leave unanswered points out.
void move_centres(Clusters job, bool unit, const void* from, void* to, Status* status,
                  Stream stream);
// A row for each cluster: its sums from `first_feature` on, then its weight.
// After them comes the number of changes of cluster since move_centres last reported.
// It raises has_unanswered if an update has left points out.
void read_sums(Clusters job, int first_feature, double* out, Status* status, Stream stream);

// How far the centres have moved since the points' notes were last brought up to date.
struct Drifts {
  float* of_centres;
  float* longest;  // of all, and of those that are not movers
  int* movers;     // the centres that moved most, in any order
  int n_movers;    // fewer than all
  void* notes;     // the lanes of new notes on the movers alone
  int* listed;     // the points that prune has left as they were
  int* n_listed;
};

// pruning.cu. Each row's Euclidean distance from the frame's centre, in its scale; NaN if unknown.
void find_norms(Matrix points, Frame frame, float* norms, Stream stream);
// The others take whole arrays of points and centres, under euclidean or cosine.
size_t notes_bytes(int points);
void measure_drifts(Nearest job, Matrix before, Frame frame, Drifts drifts, Stream stream);
// Updates `out` and the notes, or lists the point. It waits, and returns how many it has listed,
// which it learns through a number in pinned memory.
int prune(Nearest job, Frame frame, Notes notes, Drifts drifts, double* pinned, Stream stream);

// Runs of centres that lie near each other, and a bound for each on its distance from each point.
struct Zones {
  int count;
  int tiles;           // of centres in each
  const int* order;    // the centres, zone by zone
  const int* places;   // of each centre in that order
  float* travels;      // for each zone; zeros at first
  void* bounds;        // zone_bounds_bytes; zeros at first
  const float* norms;  // from find_norms
  int n_points;
  bool has_bounds;  // if not, every point visits every zone, and gets them
  bool are_kept;    // whether a block keeps a zone, of one tile, beside its stages
  int* n_visits;    // counts the pairs of a point and a zone that are multiplied
};

// zones.cu, under the same metrics. A labelling is measure_drifts, move_zones, and then visit_zones
// for each batch: a run of up to 2^20 points from a multiple of 8. That updates `out`, or lists
// the point.
size_t zone_bounds_bytes(int points, int zones);
size_t visit_zones_bytes(int batch, int centres, int width, int zones);
void move_zones(Nearest job, Frame frame, Zones zones, Drifts drifts, void* workspace,
                Stream stream);
void visit_zones(Nearest job, Frame frame, const void* packed_points, TilePlan plan, Zones zones,
                 Drifts drifts, void* workspace, Stream stream);

// A point costs its weight times its distance, or its squared distance.
struct Costs {
  void* distances;
  Element type;
  bool squared;
  int count;
  const double* weights;  // may be null
};

struct Seeding {
  Matrix points;
  Metric metric;
  Costs costs;
};

// seeding.cu
int cost_sums_count(int points);
void sum_costs(Costs costs, double* sums, Stream stream);
// Row t of `out` gets the lower of `closest` and row t of `trials`, and row t of `sums` what
// sum_costs gives for that.
void try_costs(Costs closest, const void* trials, int count, Output out, double* sums,
               Stream stream);
// Each row is the first at which the running sum of costs reaches that fraction of the total.
void draw_candidates(Costs costs, const double* fractions, int count, double* sums, int* rows,
                     Stream stream);
// Chooses `count` rows in turn, each the best of the next `trials` draws, and lowers the costs.
size_t choose_in_turn_bytes(Seeding job, int trials);
void choose_in_turn(Seeding job, const double* fractions, int count, int trials, int* chosen,
                    void* workspace, Stream stream);

// Draws by cost: first the candidates, and then the sample.
struct Round {
  int n_candidates, n_sample;
  const double* fractions;  // below 1: one for each candidate, and one for the whole sample
  int* rows;
  void* distances;
};

struct Trial {
  Matrix sample, candidates;
  Metric metric;
  Costs costs;     // of the sample
  int64_t* gains;  // for each candidate, the sum of the shares of those costs that it would save
};

// seeding_rounds.cu. The plan is for one tile of candidates.
void draw_round(Costs costs, Round round, double* sums, Stream stream);
size_t add_gains_bytes(int n_sample, int n_candidates, int width);
void add_gains(Trial job, TilePlan plan, void* workspace, Stream stream);

// A run of mini-batches. Each step writes a set of means, weights and shifts after the one before.
struct Averaging {
  Matrix rows;
  int size;  // of a batch
  Metric metric;
  Answers nearest;  // for each of the rows
  Matrix centres;   // the latest means, rounded, which each step overwrites with their normalisers
  const double *first_means, *first_weights;  // from before the run
  double *means, *weights;
  void* distances;           // room for a batch's to every centre; if null, `nearest` is given
  double* shifts = nullptr;  // a set is shifts_count parts of the squared move
  const double* row_weights = nullptr;
};

// running_means.cu. The first labels a few rows by all their distances, which it stores in
// `matrix`. Its `labels` may be null.
void nearest_of_all(Nearest job, void* matrix, void* distances, int* labels, Stream stream);
int shifts_count(int centres, int width);
void average_batches(Averaging job, int first_step, int steps, Stream stream);
// A row for each step: the cost, the squared move, the least weight and the greatest.
void summarise_batches(Averaging job, double* out, Stream stream);

}  // namespace gpuknn
