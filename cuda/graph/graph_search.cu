// Searches a graph, with the steps of beam.cuh.
//
//   1. Project the queries, and measure them against the entries.
//   2. One or several blocks for each query run a beam search.
//   3. A block for each query measures the first rows that they found directly.
#include "graph/beam.cuh"

namespace gpuknn {
namespace {

template <class Measure>
__global__ __launch_bounds__(
    kMaxBeamThreads, std::is_same_v<Measure, MeasureRows<double>>
                         ? 1
                         : 2) void beam_search_kernel(const __grid_constant__ GraphSearch job,
                                                      const __grid_constant__ BeamPlan plan,
                                                      BeamLayout layout, BeamWork work) {
  follow_earlier_kernel();
  walk<Measure>(job, plan, layout, work);
}

template <class Real, bool IsFloat32>
__global__ __launch_bounds__(kMaxBeamThreads, sizeof(Real) == 4 ? 2 : 1) void finish_kernel(
    GraphSearch job, BeamPlan plan, BeamWork work, Status* status) {
  fix_type<IsFloat32>(job.queries), fix_type<IsFloat32>(job.vectors);
  follow_earlier_kernel();
  finish_query<Real>(job, plan, work, status);
}

}  // namespace

size_t search_graph_bytes(GraphSearch job, BeamPlan plan) {
  return BeamWork(nullptr, job, plan).bytes;
}

void search_graph(GraphSearch job, BeamPlan plan, void* workspace, Status* status, Stream stream) {
  const BeamWork work(workspace, job, plan);
  const Space& space = job.copy.quantiser.space;
  const int count = job.queries.count;
  if (job.copy.kind == Compression::bits) {
    if (!job.starts)
      direct_distances(job.queries, job.entry_points, {space.metric}, work.coarse, stream);
  } else {
    project(space, job.queries, work.points, work.unrotated, work.scales, status, stream);
    if (!job.starts || job.copy.kind == Compression::pq) {  // Codes build on their centres.
      measure_centres(matrix_of(work.points, count, space.columns), job.entry_points, space.metric,
                      work.coarse, plan.coarse, work.product, stream);
    }
  }

  const BeamLayout layout(job, plan);
  // This does not start early: a lone query's search would then take a fifth longer.
  with_measure(job, [&](auto* measure) {
    const Grid grid{int64_t{count} * plan.blocks, plan.threads, static_cast<size_t>(layout.bytes)};
    launch<beam_search_kernel<std::remove_pointer_t<decltype(measure)>>>(grid, stream, job, plan,
                                                                         layout, work);
  });
  with_float32_apart(job.queries, job.vectors, [&](auto real, auto is_float32) {
    using Real = decltype(real);
    const Grid grid{count, plan.finish_threads,
                    sizeof(Entry<Real>) * plan.blocks * max_written(plan)};
    launch<finish_kernel<Real, is_float32.value>>(early(grid), stream, job, plan, work, status);
  });
}

}  // namespace gpuknn
