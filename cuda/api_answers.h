// The native interface of filters, radius search and votes, under the rules of api.h.
// gpuknn/_backends/protocol defines the terms and the operations.
#pragma once

#include "api.h"

namespace gpuknn {

// ---- Filters (kernels/subsets.cu, kernels/tree_build.cu) ----------------------------------------

// Row i is chosen if mask[numbers[i]] and among[i] are true. Those two may be null.
struct Choice {
  Strided mask;  // one column of bools
  const int64_t* numbers;
  const bool* among;
  int count;
};

// Marks and lists the rows, waits, and returns how many. The list needs room for count + 1.
int choose_rows(Choice choice, bool* chosen, int* list, Stream stream);

// The rows of the tile loop's operand. Tile t has those at the positions from tile_starts[t] or,
// if that is null, from 256 t. A negative id is padding.
struct TiledRows {
  const int* ids;
  int n_positions;
  const int* tile_starts;
  int n_tiles;
};

// Writes 32 bytes for each tile: see TileMask in common/tile.cuh.
void mask_tiles(TiledRows rows, const bool* chosen, void* mask, Stream stream);
// Writes a copy of the tree in which a search finds only the chosen rows.
void mask_tree(Matrix rows, const void* tree, const bool* chosen, void* copy, Stream stream);

// ---- Radius search (kernels/radius.cu, kernels/tree_search.cu) ----------------------------------

// A search has two passes over one workspace. The first, with no `runs`, counts each query's
// rows. The second writes them at its run's address, in no order, as (distance, row) pairs that
// take twice a distance's bytes.
struct RadiusSearch {
  Matrix queries;
  double radius;
  int self;     // row q of the queries' array is row self + q, unless this is kNoSelf
  int offset;   // is added to the rows' numbers
  int* counts;  // for each query of the view; negative if it has to be searched another way
  void* const* runs;
};

// `splits` blocks take each query. The workspace is screened_search's.
void screened_within(RadiusSearch job, Screen screen, ScreenPlan plan, int splits, void* workspace,
                     Stream stream);
// The workspace has room for every distance.
void direct_within(RadiusSearch job, Matrix rows, Formula formula, int splits, void* workspace,
                   Stream stream);
void tree_within(RadiusSearch job, Matrix rows, void* tree, Metric metric, Stream stream);

// Each query's pairs, and their place in the result, which ends where the next one's starts.
struct Runs {
  void* const* entries;
  const int64_t* starts;
  const int* chosen;  // `count` queries; if null, all those whose pairs fit the plan's capacity
  int count;
};

// Sorts runs into the result. The plan's capacity is the longest that shared memory takes.
void sort_runs(Runs runs, bool is_double, bool by_row, Answers result, SelectPlan plan,
               Stream stream);

// ---- Votes (kernels/votes.cu) -------------------------------------------------------------------

enum class Weighting : int { uniform, distance, given };

struct Voters {
  const int64_t* indices;
  int count, k;
  Weighting weighting;
  const void* values;
  bool is_double;
};

// Writes each query's heaviest class. The stride of `out` counts items.
void vote(Voters voters, const int* labels, Items classes, Output out, Stream stream);
void share_votes(Voters voters, const int* labels, int n_classes, double* out, Stream stream);
void average(Voters voters, Matrix targets, void* out, Stream stream);
// Raises has_unanswered if a row is all zeros.
void check_weights(Matrix weights, Status* status, Stream stream);

// Lists the distinct bit patterns of a column in no order, waits, and returns how many. `values`
// and `places` have room for every row; a row's place is that of its pattern in the list.
size_t list_distinct_bytes(int count);
int list_distinct(Strided column, uint64_t* values, int64_t* places, void* workspace,
                  Stream stream);

}  // namespace gpuknn
