// The workspace of a screened search, which screen.cu describes.
#pragma once

#include "core/epilogues.cuh"
#include "core/screen.cuh"
#include "core/select.cuh"
#include "exact/api.h"

namespace gpuknn {

// What the kernels get of it.
struct ScreenWork {
  PackedQueries queries;
  int minima_per_query;
  float* minima;
  CandidateLists lists;
  void* spilled;

  ScreenWork(Arena& arena, const Screen& screen, Matrix matrix, const ScreenPlan& plan)
      : queries(arena, matrix, screen.operand, plan.scan) {
    const size_t count = matrix.count;
    minima_per_query = plan.sample_tiles * (kRowTile / plan.sample_group);
    lists.thresholds = arena.take<float>(count);
    lists.sizes = arena.take<int>(count);
    // The minima are done with before the lists fill.
    lists.entries =
        arena.take<Entry<float>>(count * std::max(plan.list_capacity, minima_per_query / 2));
    minima = reinterpret_cast<float*>(lists.entries);
    lists.queries = matrix.count;
    lists.capacity = plan.list_capacity;
    lists.mask = screen.mask;
    spilled = arena.take<char>(std::max(spilled_bytes(count, plan.threshold),
                                        spilled_bytes(count, plan.finish, matrix.type)));
  }
};

struct ScreenedSearch {
  Arena arena;
  ScreenWork work;
  ScreenPasses passes;
  int row_tiles;

  ScreenedSearch(void* base, const Screen& screen, Matrix queries, const ScreenPlan& plan)
      : arena(base),
        work(arena, screen, queries, plan),
        passes(arena, screen, plan.part_tiles),
        row_tiles(ceil_div(screen.rows.count, kRowTile)) {}

  // Lists the allowed rows whose lower bound is within their query's threshold. (screen.cu)
  void scan(const Screen& screen, const TilePlan& plan, Stream stream);
};

}  // namespace gpuknn
