// The native interface of the graph index, under the rules of core/api.h.
#pragma once

#include "codes/api.h"
#include "index/api.h"

namespace gpuknn {

// The `degree` neighbours of each of `count` rows.
struct Edges {
  int* data;
  int count, degree;
};

// ---- Building (graph_edges.cu, graph_prune.cu) --------------------------------------------------

// `found` has degree + 1 neighbours for each of the rows.
void keep_neighbors(Edges to, const int* rows, const int64_t* found, int count, Stream stream);
void splice_edges(Edges to, const int* members, Edges subgraph, int n_kept, Stream stream);
// `queue` has room for one more than the rows, and begins with the entries. This leaves `reached`
// at 1 for the rows that they lead to, waits, and returns how many those are.
int mark_reachable(Edges edges, int n_entries, int* queue, int* reached, Stream stream);

// `to` has the same rows and a lower degree, and gets the first edges of each.
void copy_heads(Edges from, Edges to, Stream stream);

// The steps below take a range of the rows, so that no call is long. Each goes through all the
// rows, in order, before the next begins.
struct RowRange {
  int first, count;
};

// Of the workspace that holds the reverse of the edges of the rows after the old ones.
size_t reversed_bytes(Edges edges, int n_old);
void count_reversed(Edges edges, RowRange rows, void* workspace, Stream stream);
void fill_reversed(Edges edges, RowRange rows, void* workspace, Stream stream);

// `heads` is a copy of the first kDescentPlaces of `neighbors`, and `workspace` their reverse.
constexpr int kDescentPlaces = 16;
void descend(Matrix vectors, Metric metric, Edges heads, Edges neighbors, RowRange rows,
             void* workspace, Stream stream);
void keep_direct_edges(Edges from, Edges to, RowRange rows, Stream stream);
// `workspace` is the reverse of the edges as they were before any range.
void add_reverse_edges(Edges edges, RowRange rows, void* workspace, Stream stream);
// `to` gets the rows of `old`, and then those of `from`. The workspace has reversed_bytes.
void extend_graph(Matrix vectors, Metric metric, Edges old, Edges from, Edges to, void* workspace,
                  Stream stream);

// ---- The copy that a search traverses (compress.cu) --------------------------------------------

// The first three are no copy: rows of any numbers, of int8 or uint8, and of packed bits.
enum class Compression : int { rows, bytes, bits, fp16, int8, pq };

struct CompressedRows {
  Compression kind;
  Quantiser quantiser;  // its space and gain; for pq, also its centres and parts
  char* data;
  const int* codewords = nullptr;  // for pq: 256, of four int8 each
  float coded_length = 0;          // that a residual is scaled to, to find its codewords
};

int compressed_row_bytes(CompressedRows copy);
// Fills in the copy of some rows of the array, from their points and, for pq, their centres'
// numbers.
void compress_rows(CompressedRows copy, Matrix rows, const float* points, const int64_t* labels,
                   Stream stream);

// ---- Search (graph_search.cu) -------------------------------------------------------------------

struct BeamPlan {
  int batch;  // a call takes at most this many queries
  int itopk_size, n_candidates, search_width;
  int capacity;             // of a beam; above itopk_size only with a margin
  int max_width, widening;  // a step follows one more row for every `widening` in a grown beam
  int min_allowed;
  int blocks, threads;  // for each query
  int visited_bits;
  int finish_threads;
  int n_followed;  // of a full beam, the most rows at its head that have their edges followed
  CoarsePlan coarse;
};

struct GraphSearch {
  CompressedRows copy;
  Edges edges;
  const int* entries;
  int n_entries;
  Matrix entry_points;  // of bits, the rows themselves; under pq, the centres follow them
  Matrix vectors, queries = {};
  const int* hidden = nullptr;    // if any, one for each row of the queries' array
  const int* starts = nullptr;    // likewise: the row to start at, in place of the nearest entries
  const bool* allowed = nullptr;  // if any, one for each vector
  Answers answers = {};
  Margin margin = {};
  float min_contrast = 1, max_contrast = 1;  // CONTRASTS of gpuknn/_engines/graph/ops.py
};

// A query that reaches too few allowed rows gets kUnanswered.
size_t search_graph_bytes(GraphSearch job, BeamPlan plan);
void search_graph(GraphSearch job, BeamPlan plan, void* workspace, Status* status, Stream stream);

// ---- A resident search (resident.cu) ------------------------------------------------------------

// The queries of `search` are slots on the card, and its plan gives each one block. Its answers are
// on the card too, and hold no row number out of range. Its notes have a place for each slot.
struct ResidentJob {
  GraphSearch search;
  BeamPlan plan;
  void* workspace;     // search_graph_bytes
  const int64_t* ids;  // if any, answers hold these in place of row numbers
  const void* asked;   // pinned: a query for each slot
  Answers answered;    // pinned: an answer for each slot
  void* mailboxes;     // pinned: kMailboxBytes of zeros for each slot
};

constexpr int kMailboxBytes = 128;

// The space must have no rotation and no signs.
class Resident;
Resident* make_resident(ResidentJob job);
// Has the queries in some slots answered, waits, and returns whether all were, beyond doubt.
// Threads may call this at once, for different slots.
bool ask_resident(Resident* resident, int first, int count);
// Ends the kernel, and waits for that.
void free_resident(Resident* resident) noexcept;

}  // namespace gpuknn
