// The native interface of exact search within groups of rows, under the rules of core/api.h.
#pragma once

#include "exact/api.h"

namespace gpuknn {

// Group g has the rows of `members` from starts[g] up to starts[g + 1]. If it has tiles, from
// first_tiles[g] up to first_tiles[g + 1], they are in the screen too.
struct Groups {
  Matrix members;
  const int *starts, *first_tiles;
  int count;
  Screen screen;
};

// Writes the ids of the screen's rows: each group's in an order in which every prefix is an even
// sample, and then again from its first, to fill its last tile.
void lay_out_groups(Groups groups, const int* tile_groups, int* ids, Stream stream);

struct GroupPlan {
  ScreenPlan screen;  // its sample_tiles are the most that a group takes
  int max_items;      // of a pass; 0 if no query's group has tiles
  int max_segments;   // pairs of a group and a tile of queries
  int max_measured;   // the largest group that a block measures whole
};

struct GroupedJob {
  Groups groups;
  Matrix queries;
  const int* wanted;   // the group of each row of the queries' array
  const bool* chosen;  // if any, the rows that may be found
  Answers answers;
  int64_t padding;  // the index of an entry for which there is no row
};

// A query that it cannot settle gets kUnanswered as its first index.
size_t search_groups_bytes(Groups groups, Matrix queries, GroupPlan plan);
void search_groups(GroupedJob job, GroupPlan plan, void* workspace, Status* status, Stream stream);

}  // namespace gpuknn
