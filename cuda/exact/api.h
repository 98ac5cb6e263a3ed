// The native interface of exact search, under the rules of core/api.h.
#pragma once

#include "core/api.h"

namespace gpuknn {

// ---- The k nearest ------------------------------------------------------------------------------

struct ScreenPlan {
  int batch;  // a call takes at most this many queries
  int sample_tiles;
  int sample_group;  // the sample pass keeps the best score of every 8 or 64 rows
  int rank;          // which of the folds becomes the threshold
  int folds;         // the threshold is chosen among this many minima of those
  int list_capacity;
  int part_tiles;  // that are packed at a time; 0 to read the screen as it is
  float caution;   // the share of the error bound that the threshold allows for: a power of two
  bool trusting;   // take the k lowest scores, with no proof
  TilePlan sample, scan;
  SelectPlan threshold, finish;
};

// screen.cu. A query that it cannot settle gets kUnanswered as its first index. With `listed`,
// it answers none, and only counts the rows that pass each query's threshold.
size_t screened_search_bytes(Screen screen, Matrix queries, ScreenPlan plan);
void screened_search(Screen screen, Matrix queries, Answers answers, ScreenPlan plan,
                     void* workspace, Status* status, Stream stream, int* listed = nullptr);

// self_join.cu. The first writes each query's reach at its row number, from a screen in an order
// whose prefixes are samples. Both take screened_search's workspace.
void guess_reaches(Screen screen, Matrix queries, ScreenPlan plan, double* reaches, void* workspace,
                   Stream stream);

struct SelfJoin {
  Screen screen;          // packed in fp16, by descending reach, with its ids there twice over
  const double* reaches;  // in that order, like the next three
  void* inboxes;          // 8 bytes for each entry
  int capacity;
  int* sizes;  // zeros at first
  int* owed;   // a count, 0 at first, and room for every row
};

// Answers the rows from position `first`, a multiple of 256, as screened_search does. The batches
// must come in order, and each changes the screen. `n_owed` is the count that they have left.
void join_batch(SelfJoin job, int first, int n_owed, Answers answers, ScreenPlan plan,
                void* workspace, Status* status, Stream stream);

// direct.cu. Computes every distance, `chunk` rows at a time.
size_t direct_search_bytes(Matrix queries, int chunk, SelectPlan plan);
void direct_search(Matrix rows, Formula formula, Matrix queries, Answers answers, int chunk,
                   SelectPlan plan, void* workspace, Stream stream);

// tree_build.cu and tree_search.cu, for Euclidean rows up to four wide.
size_t tree_bytes(Matrix rows);
size_t build_tree_bytes(Matrix rows);
void build_tree(Matrix rows, void* tree, void* workspace, Stream stream);
// A query that is not finite gets kUnanswered.
void tree_search(Matrix rows, void* tree, Metric metric, Matrix queries, Answers answers,
                 SelectPlan plan, Status* status, Stream stream);
// Writes a copy of the tree in which a search finds only the chosen rows.
void mask_tree(Matrix rows, const void* tree, const bool* chosen, void* copy, Stream stream);

// The row that answer i loses: hidden[i], or else own[i], or else first + i. An answer without it
// loses its last entry, or its first if all are equally far and the row is neither hidden nor
// negative.
struct Dropped {
  const int* hidden = nullptr;
  const int64_t* own = nullptr;
  int64_t first = 0;
};

// answers.cu. These write the answers of the queries in the view.
void drop_self(Answers from, Answers to, Matrix queries, Dropped dropped, Stream stream);
void merge_answers(Answers first, Answers second, int64_t offset, Answers to, Matrix queries,
                   Stream stream);

// ---- Radius search (radius.cu, tree_search.cu) --------------------------------------------------

// A search has two passes over one workspace. The first, with no `runs`, counts each query's
// rows. The second writes them at its run's address, in no order, as (distance, row) pairs that
// take twice a distance's bytes.
struct RadiusSearch {
  Matrix queries;
  double radius;
  int self = kNoSelf;  // row q of the queries' array is row self + q, unless this is kNoSelf
  int offset = 0;      // is added to the rows' numbers
  int* counts;         // for each query of the view; negative if it has to be searched another way
  void* const* runs = nullptr;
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
  const int* chosen =
      nullptr;  // `count` queries; if null, all those whose pairs fit the plan's capacity
  int count;
};

// Sorts runs into the result. The plan's capacity is the longest that shared memory takes.
void sort_runs(Runs runs, Element type, bool by_row, Answers result, SelectPlan plan,
               Stream stream);

}  // namespace gpuknn
