// The native interface of the inverted-file indexes, under the rules of core/api.h.
#pragma once

#include "codes/api.h"
#include "index/api.h"

namespace gpuknn {

// ---- The lists (arrange.cu) ---------------------------------------------------------------------

// A list has a run of positions, padded to a multiple of four and cut into tiles of up to 256.
struct InvertedLists {
  const int* first_tiles;  // of each list, and the end
  const int* tile_starts;  // the first position of each tile, and the end
  int n_tiles;
  int* ids;             // the row at each position; -1 for padding
  uint32_t* words;      // laid out as codes/layout.cuh says
  Matrix vectors = {};  // if they are read in place
};

int words_per_row(Quantiser quantiser);
void count_labels(const int* labels, int count, int* sizes, Stream stream);
// `cursors` start as zeros, and `ids` as -1. These rows are numbered from `first`.
void place_rows(InvertedLists lists, const int* labels, int count, int first, const int* sizes,
                int* cursors, Stream stream);
// Writes the words of the placed rows from `first` up to `end`. `batches` is on the device, and the
// count of each is the number of its first row.
void fill_lists(Quantiser quantiser, InvertedLists lists, const Codes* batches, int n_batches,
                int first, int end, Stream stream);
// Row i goes to places[i] or, if that is null, to i - first, if `out` has such a place. Its codes
// may be null.
void read_lists(Quantiser quantiser, InvertedLists lists, const int* places, int first, Codes out,
                Stream stream);

// The square of each list's mean residual, among the points. It is kEmptyList for a list with no
// rows, and infinite for one with under `min_rows`, which says little of where neighbours are.
constexpr float kEmptyList = -1;
void measure_spreads(Quantiser quantiser, InvertedLists lists, int min_rows, float* spreads,
                     Stream stream);
// A copy of them, marked likewise where a mask allows none of a list's rows, or under a `share`.
void mask_spreads(InvertedLists lists, int n_lists, const void* mask, double share,
                  const float* spreads, float* out, Stream stream);

// ---- Search (list_search.cu) --------------------------------------------------------------------

// A selection that begins with BlockTopK::bound_by_folds.
struct FoldedSelect {
  SelectPlan select;
  int folds;
};

struct ListPlan {
  int batch;                   // a call takes at most this many queries
  int min_probes, max_probes;  // of a query; they differ only with a margin
  int n_probes;                // that there are blocks or room for, on average
  int n_candidates;
  int capacity;  // of a query's list of the rows within its threshold
  FoldedSelect probe, threshold, finish;
  CoarsePlan coarse = {};
  bool by_tiles;

  // By tables:
  int block_tiles = 0, pieces = 0;  // the tiles that a block takes, and a list's maximum of blocks
  int max_tiles = 0;                // that one query probes

  // By tiles:
  int sample_tiles = 0;       // of each list
  bool keeps_sample = false;  // its scores, in place of computing them again
  int max_items = 0;
  int code_stages = 0;
  bool books_resident = false;
  TilePlan tiles = {};
};

struct ListSearch {
  Quantiser quantiser;
  InvertedLists lists;
  Matrix vectors = {};  // with no data, the estimates are the answer
  Matrix queries = {};
  Answers answers = {};
  const void* mask = nullptr;  // if any, the rows that may be found: see mask_tiles
  int min_allowed = 0;
  Margin margin = {};
  const float* spreads = nullptr;  // with a margin
  float blur = 0;                  // see Lists.attempt; with 0, no answer is doubtful
  float deviations = 0;  // likewise, for scalar codes; with 0, all candidates are measured
};

// A query gets kUnanswered if too many rows pass its threshold, and this if its lists hold too few.
constexpr int64_t kTooFewRows = -3;
size_t search_lists_bytes(Quantiser quantiser, Matrix queries, ListPlan plan);
void search_lists(ListSearch job, ListPlan plan, void* workspace, Status* status, Stream stream);

}  // namespace gpuknn
