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

size_t descend_bytes(Edges from);
void descend(Matrix vectors, Metric metric, Edges from, Edges to, void* workspace, Stream stream);
size_t prune_graph_bytes(Edges to, int n_old);
void prune_graph(Edges from, Edges to, void* workspace, Stream stream);
// `to` gets the rows of `old`, and then those of `from`. The workspace is as for prune_graph.
void extend_graph(Matrix vectors, Metric metric, Edges old, Edges from, Edges to, void* workspace,
                  Stream stream);

// ---- The copy that a search traverses (compress.cu) --------------------------------------------

// The first three are no copy: rows of any numbers, of int8 or uint8, and of packed bits.
enum class Compression : int { rows, bytes, bits, fp16, int8, pq };

struct CompressedRows {
  Compression kind;
  Quantiser quantiser;  // all of it for pq; otherwise its space and gain
  char* data;
};

int compressed_row_bytes(CompressedRows copy);
// Fills in the copy of some rows of the array: from their codes for pq, and else from their points.
void compress_rows(CompressedRows copy, Matrix rows, const float* points, Codes codes,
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
  CoarsePlan coarse;
};

struct GraphSearch {
  CompressedRows copy;
  Edges edges;
  const int* entries;
  Matrix entry_points;  // of bits, the rows themselves
  Matrix vectors, queries = {};
  const int* hidden = nullptr;    // if any, one for each row of the queries' array
  const bool* allowed = nullptr;  // if any, one for each vector
  Answers answers = {};
  Margin margin = {};
  float min_contrast = 1, max_contrast = 1;  // CONTRASTS of gpuknn/_engines/graph/ops.py
};

// A query that reaches too few allowed rows gets kUnanswered.
size_t search_graph_bytes(GraphSearch job, BeamPlan plan);
void search_graph(GraphSearch job, BeamPlan plan, void* workspace, Status* status, Stream stream);

}  // namespace gpuknn
