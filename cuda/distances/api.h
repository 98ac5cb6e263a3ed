// The native interface of distance matrices, under the rules of core/api.h.
#pragma once

#include "core/api.h"

namespace gpuknn {

// distances.cu
void direct_distances(Matrix queries, Matrix rows, Formula formula, Output out, Stream stream);

struct ProductPlan {
  int batch, chunk;  // a part has at most this many queries and rows
  bool split, repair, reports;
  TilePlan tiles;
};

// A part of a matrix, under a metric with a product form.
struct Pairwise {
  Matrix queries, rows;
  Matrix all_rows;  // they choose the centre, so that the parts agree
  Metric metric;
  Output out;
  int self;  // query i is row self + i, unless this is kNoSelf
};

// pairwise.cu. The first may leave entries NaN, for the second to compute from the same
// workspace. It returns once it has read the rows, with has_unanswered raised if it refused any.
// If the plan `reports`, the work that is still queued raises that flag for any other such entry.
// Without a status, it returns at once.
size_t product_distances_bytes(int width, ProductPlan plan);
void product_distances(Pairwise job, ProductPlan plan, void* workspace, Status* status,
                       Stream stream);
void repair_distances(Pairwise job, ProductPlan plan, void* workspace, Stream stream);

// bits.cu. The same for rows of bits, whose entries are all final. Only the plan's sizes count.
size_t bit_distances_bytes(int width, ProductPlan plan);
void bit_distances(Pairwise job, ProductPlan plan, void* workspace, Stream stream);

}  // namespace gpuknn
