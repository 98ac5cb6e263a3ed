// The native interface of predictions, under the rules of core/api.h.
#pragma once

#include "core/api.h"

namespace gpuknn {

enum class Weighting : int { uniform, distance, given };

struct Voters {
  const int64_t* indices;
  int count, k;
  Weighting weighting;
  const void* values;
  Element type;                     // of the values
  const int64_t* starts = nullptr;  // if any, where each query's voters begin, and then the end
};

// Writes each query's heaviest class. The stride of `out` counts items.
void vote(Voters voters, const int* labels, Items classes, Output out, Stream stream);
void share_votes(Voters voters, const int* labels, int n_classes, double* out, Stream stream);
void average(Voters voters, Matrix targets, void* out, Stream stream);
// Raises has_unanswered if a row is all zeros.
void check_weights(Matrix weights, Status* status, Stream stream);

// A fitted row, as the local outlier factor sees it.
struct Locality {
  double reach, density;
};

// The voters' values are distances, and are as many for each query. To measure localities, the
// queries are the rows.
void measure_localities(Voters voters, Locality* out, Stream stream);
void score_outliers(Voters voters, const Locality* localities, double* out, Stream stream);

// Lists the distinct bit patterns of a column in no order, waits, and returns how many. `values`
// and `places` have room for every row; a row's place is that of its pattern in the list.
size_t list_distinct_bytes(int count);
int list_distinct(Strided column, uint64_t* values, int64_t* places, void* workspace,
                  Stream stream);

}  // namespace gpuknn
