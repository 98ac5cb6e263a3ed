// The native interface of density clustering and silhouettes, under the rules of core/api.h.
#pragma once

#include "core/api.h"

namespace gpuknn {

// ---- A spanning forest (forest.cu) --------------------------------------------------------------

// A row that takes no part, and one whose neighbours so far do not settle a question about it.
constexpr int kNoTree = -1;
constexpr int kUndecided = -2;

// The edge between two rows weighs as much as their distance or the greater of their cores.
struct Forest {
  int count;       // of rows
  int degree;      // the nearest rows that each one keeps
  double limit;    // no heavier edge is taken
  bool takes_any;  // whether all the lighter ones will do, and the forest need not be minimal
  void* memory;    // forest_bytes
  int* trees;      // each row's tree, by the lowest row in it, as of the last count_trees
};

// Some rows' distances to others. Row i of them has the entries from starts[i] or, if that is null,
// `size` of them in ascending order.
struct Neighbourhoods {
  const int* rows = nullptr;  // if null, they count up from `first`
  int first = 0;
  int count;
  const int64_t* starts = nullptr;
  int size = 0;
  const double* distances;
  const int64_t* indices = nullptr;  // if null, the entries are those of all the rows, in order
};

size_t forest_bytes(Forest forest);
// Makes each row a tree. Its core is `factor` times its distance at `rank`.
void plant_rows(Forest forest, Neighbourhoods nearest, int rank, double factor, Stream stream);
// Brings `trees` up to date, and begins a round. Waits, and returns the number of trees.
int count_trees(Forest forest, Stream stream);
// Lists the rows that may have a lighter edge out of their tree than any that is known. Waits, and
// returns how many. Before the first call of a round, there has been no search.
int list_doubtful(Forest forest, bool is_first, int* list, Stream stream);
// Takes note of what a search has found.
void learn_edges(Forest forest, Neighbourhoods found, Stream stream);

struct alignas(16) Edge {
  int from, to;
  double weight;
};

// Ends a round: joins the trees by their known edges. Unless it `takes_any`, these are appended to
// `edges`, in no order.
void join_trees(Forest forest, Edge* edges, Stream stream);

// ---- Searches outside a row's own tree (outside_tree.cu, outside_screen.cu) ---------------------

// Exact, on the spatial tree of exact/api.h. `tags` are from tag_tree, in this round.
size_t tree_tags_bytes(Matrix rows);
void tag_tree(Forest forest, Matrix rows, void* tree, void* tags, Stream stream);
void search_tree_outside(Forest forest, Matrix queries, Matrix rows, void* tree, void* tags,
                         Metric metric, Stream stream);

// Lists the rows that take part, tree by tree. Waits, and returns how many.
int order_by_tree(Forest forest, int* order, Stream stream);
// Finds a light edge for each query, and bounds its others, on a packed fp16 screen in that order.
size_t search_screen_outside_bytes(Matrix queries, TilePlan plan);
void search_screen_outside(Forest forest, Matrix queries, Screen screen, TilePlan plan,
                           void* workspace, Stream stream);

// ---- DBSCAN's core and border rows (dbscan.cu) --------------------------------------------------

// Before count_trees, takes out of the forest the rows whose neighbours within the limit weigh
// under `minimum`. `verdicts` gets kUndecided where neighbours that are not given could change
// that.
struct Density {
  const double* weights = nullptr;  // if null, 1 for each row
  double minimum;
  bool has_negative;
};

void weigh_neighbours(Forest forest, Neighbourhoods near, Density density, int* verdicts,
                      Stream stream);
// A row's owner is its tree, or else the lowest of its neighbours' within the limit, or kNoTree.
// The first reads the neighbours that the forest keeps. It waits, and returns how many rows that
// leaves kUndecided.
int find_owners(Forest forest, int* owners, Stream stream);
void settle_owners(Forest forest, Neighbourhoods near, int* owners, Stream stream);
// Numbers the trees in the order of their lowest rows, and gives each row its owner's, or -1.
void label_rows(Forest forest, const int* owners, int64_t* labels, Stream stream);

// ---- Sums of distances (silhouette.cu) ----------------------------------------------------------

// The rows of a view, in clusters from the largest to the smallest.
struct ClusteredRows {
  Matrix rows;
  const int* ends;  // the position after each
  int count;
  int n_large;  // that a whole block adds up
};

constexpr int kMarkedQueries = 256;

size_t pack_clusters_bytes(Matrix rows, bool split);
// Raises has_unanswered if the tensor cores cannot take a row.
void pack_clusters(Matrix rows, Metric metric, bool split, void* packed, Status* status,
                   Stream stream);
// Writes the silhouettes of `count` rows from position `first`, each at its position. One that may
// be off by `tolerance` gets NaN. With no `out` it writes the marks, and `packed` is not split.
struct SilhouetteJob {
  ClusteredRows clusters;
  Metric metric;
  void* packed;
  int first, count;
  float tolerance;
  bool* marks;  // for each kMarkedQueries queries, the tiles of rows that they need; null for all
  double* out;
};

size_t product_silhouettes_bytes(Matrix queries, TilePlan plan);
void product_silhouettes(SilhouetteJob job, TilePlan plan, void* workspace, Stream stream);
// The same for the rows at `positions`, from their rows of the distance matrix.
void matrix_silhouettes(ClusteredRows clusters, const int* positions, Matrix distances, double* out,
                        Stream stream);
// out[i] is the product of row i of a float64 matrix with the weights.
void weigh_distances(Matrix distances, const double* weights, double* out, Stream stream);

}  // namespace gpuknn
