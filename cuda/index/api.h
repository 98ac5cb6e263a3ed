// The native interface of what the indexes share, under the rules of core/api.h.
#pragma once

#include "distances/api.h"

namespace gpuknn {

// ---- Searches that suit their effort to the query -----------------------------------------------

// The first three are those of gpuknn/_engines/index/margins.py. A deferred query has no answer
// because its batch had no room left for it.
enum class Verdict : int { sure, doubtful, declined, deferred };

struct Margin {
  float share = 0;  // with 0, the effort is the same for all queries, and nothing is noted
  bool notes_all = false;
  // Zeros in pinned host memory, one for each row of the queries' array. A query that is not sure,
  // or any with notes_all, gets 4 * effort + verdict.
  int* notes = nullptr;
};

// ---- Centres (coarse.cu) ------------------------------------------------------------------------

struct CoarsePlan {
  bool by_product = false;  // then it takes at most product.batch points at a time
  ProductPlan product = {};
};

// Squared distances, unless the metric is the inner product. An entry may be NaN.
size_t measure_centres_bytes(int columns, CoarsePlan plan);
void measure_centres(Matrix points, Matrix centres, Metric metric, Output out, CoarsePlan plan,
                     void* workspace, Stream stream);

}  // namespace gpuknn
