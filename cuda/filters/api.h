// The native interface of filters and other subsets of rows, under the rules of core/api.h.
#pragma once

#include "core/api.h"

namespace gpuknn {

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

// Writes 32 bytes for each tile: see TileMask in core/tile.cuh.
void mask_tiles(TiledRows rows, const bool* chosen, void* mask, Stream stream);

// The rows of a structure and then those of its tail, which are numbered on from there, and what an
// answer calls them. Without a table, a part's names count up from its `first`.
struct Names {
  const int64_t *main, *tail;
  int64_t main_first, tail_first;
  int64_t n_main, n_tail;
};

// answers.cu. Any other number becomes -1.
void name_rows(Names names, const int64_t* rows, int64_t count, int64_t* out, Stream stream);

// Query i may not return ids[ranges[2 * i]] up to ids[ranges[2 * i + 1]].
struct Exclusions {
  const int64_t* ids;
  const int64_t* ranges;
  int count;  // of queries
};

// Keeps the first of the other entries, padded. `skipped` gets how many came before the last of
// those.
void drop_excluded(Answers from, Answers to, Element type, Exclusions exclusions, int* skipped,
                   Stream stream);

// The points whose distance from `middle` is at most `ratio` times that of `reference`.
struct Ball {
  Matrix middle, reference;  // one row each
  Metric metric;
  double ratio;
};

// These list row numbers, wait, and return how many. The list needs room for
// one more than the view has.
int list_marked(Matrix queries, Answers answers, int64_t mark, int* list, Stream stream);
int list_within(Matrix rows, Ball ball, int* list, Stream stream);

}  // namespace gpuknn
