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

  // Readies a query's list for the rows within a radius. One that cannot be screened has
  // overflowed.
  __device__ void open_list(int query, Metric metric, double radius, bool in_float64) const {
    const QueryBound bound = queries.bounds[query];
    const double cost = bound.highest_cost(metric, radius, in_float64);
    // The padding rows score infinity, and must not pass.
    lists.thresholds[query] = fminf(__double2float_ru(cost), kMaxFinite<float>);
    lists.sizes[query] = bound.root_gain > 0 ? 0 : lists.capacity + 1;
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

  // Steps 1 to 3, 4, and 5 of screen.cu.
  void guess_thresholds(const Screen& screen, Matrix queries, const ScreenPlan& plan,
                        Stream stream);
  void scan(const Screen& screen, const TilePlan& plan, Stream stream);
  void finish(const Screen& screen, Matrix queries, Answers answers, const ScreenPlan& plan,
              Status* status, Stream stream) const;
};

}  // namespace gpuknn
