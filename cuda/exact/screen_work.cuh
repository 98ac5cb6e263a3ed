// The workspace of a screened search, which screen.cu describes.
#pragma once

#include "core/bound.cuh"
#include "core/epilogues.cuh"
#include "core/select.cuh"
#include "exact/api.h"

namespace gpuknn {

struct ScreenWork {
  int padded, minima_per_query;
  char* packed;
  QueryBound* bounds;
  float* minima;
  CandidateLists lists;
  void* spilled;
  size_t bytes;

  ScreenWork(void* base, Matrix queries, const ScreenPlan& plan) {
    Arena arena(base);
    const size_t count = queries.count;
    padded = round_up(queries.count, kQueryTile * plan.scan.cluster);
    minima_per_query = plan.sample_tiles * (kRowTile / plan.sample_group);
    packed = arena.take<char>(size_t{2} * padded * screen_steps(queries.width) * kStep);
    bounds = arena.take<QueryBound>(count);
    lists.thresholds = arena.take<float>(count);
    lists.sizes = arena.take<int>(count);
    // The minima are done with before the lists fill.
    lists.entries =
        arena.take<Entry<float>>(count * std::max(plan.list_capacity, minima_per_query / 2));
    minima = reinterpret_cast<float*>(lists.entries);
    lists.queries = queries.count;
    lists.capacity = plan.list_capacity;
    spilled = arena.take<char>(std::max(spilled_bytes(count, plan.threshold),
                                        spilled_bytes(count, plan.finish, queries.type)));
    bytes = arena.bytes();
  }
};

// Lists the allowed rows that score within their query's threshold. (screen.cu)
void scan_screen(const Screen& screen, const ScreenWork& work, const TilePlan& plan, Stream stream);

}  // namespace gpuknn
