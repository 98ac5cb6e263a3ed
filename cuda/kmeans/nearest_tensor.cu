// Each point's nearest centre, from the tile loop's lower bounds (core/bound.cuh). The loop answers
// for nearly all the points, and a second kernel settles its close calls.
#include "core/tile_loop.cuh"
#include "kmeans/api.h"
#include "kmeans/rank_centres.cuh"

namespace gpuknn {
namespace {

constexpr size_t kCachedBytes = 32 << 20;

// For each lane's group, the largest of each error column. An outlying centre then loosens the
// bounds of seven others, and not of all.
__global__ void group_errors_kernel(const void* packed, int tile, int groups, int steps,
                                    float4* errors) {
  follow_earlier_kernel();
  const int64_t i = global_thread();
  if (i >= 4 * groups) return;
  float4 max_errors = make_float4(0, 0, 0, 0);
#pragma unroll
  for (int column = 0; column < kGroup; ++column) {
    const BoundColumns row(packed, centre_at(i / 4, i % 4, column), tile, steps);
    max_errors = make_float4(fmaxf(max_errors.x, row.error(0)), fmaxf(max_errors.y, row.error(1)),
                             fmaxf(max_errors.z, row.error(2)), 0);
  }
  errors[i] = max_errors;
}

struct Workspace {
  int groups;
  char* packed;
  float4* errors;
  CloseCalls close_calls;
  size_t bytes;

  Workspace(void* base, int points, int centres, int width, int blocks = 0) {
    Arena arena(base);
    groups = groups_of(centres);
    packed = arena.take<char>(packed_rows_bytes(centres, width));
    errors = arena.take<float4>(4 * groups);
    // The sizes come last: a short batch has fewer places, but as many lists as a full one.
    const int places = round_up(points, 2 * kQueryTile);
    close_calls = {arena.take<Candidates>(places), arena.take<int>(places),
                   arena.take<int>(places / 16), blocks * kConsumerWarps};
    bytes = arena.bytes();
  }
};

void rank_centres(Nearest job, Frame frame, const void* packed_points, TilePlan plan, bool trusting,
                  Notes notes, void* workspace, Stream stream) {
  const int width = job.points.width, steps = screen_steps(width);
  const Workspace work(workspace, job.points.count, job.centres.count, width, plan.blocks);
  pack_rows(job.centres, job.metric, frame, work.packed, stream, plan.row_tile);
  launch<group_errors_kernel>(early(grid_for(4 * work.groups, 128)), stream, work.packed,
                              plan.row_tile, work.groups, steps, work.errors);

  int mask = 1;
  while (mask < work.groups - 1) mask = 2 * mask + 1;
  FindArguments arguments{job,         work.close_calls, packed_points, work.errors,
                          frame.scale, work.groups,      steps,         mask};
  Product product =
      packed_product(packed_points, job.points.count, work.packed, job.centres.count, steps, plan);
  product.is_streamed = packed_rows_bytes(job.points.count, width) > kCachedBytes;
  product.has_zero_half_step = width <= (steps - 1) * kStep;
  arguments.notes = notes;
  arguments.error_share = trusting ? 0x1p-10f : 2.001f;
  with_plain_apart(job, [&](auto real, auto is_plain) {
    using Real = decltype(real);
    const bool squared = job.metric == Metric::sqeuclidean;
    arguments.relative = trusting ? 0 : static_cast<float>(3 * direct_error<Real>(width) + 0x1p-21);
    arguments.min_square = squared ? 2.0 * std::numeric_limits<Real>::denorm_min() : 0;
    arguments.max_square = squared ? kMaxFinite<Real> : kInfinity<double>;
    notes.lanes ? run_tile_loop<NoteCandidates>(product, plan, arguments, stream)
                : run_either_tile_loop<FindCandidates>(product, plan, arguments, stream);
    if (!job.out) return;
    const Grid grid{work.close_calls.lists * kThreadsPerList / kResolveThreads<Real>,
                    kResolveThreads<Real>};
    launch<resolve_kernel<Real, is_plain.value>>(early(grid), stream, job, work.close_calls);
  });
}

}  // namespace

size_t nearest_tensor_bytes(int points, int centres, int width) {
  return Workspace(nullptr, points, centres, width).bytes;
}

void nearest_tensor(Nearest job, Frame frame, const void* packed_points, TilePlan plan,
                    bool trusting, void* workspace, Stream stream) {
  rank_centres(job, frame, packed_points, plan, trusting, {}, workspace, stream);
}

void nearest_noting(Nearest job, Frame frame, const void* packed_points, TilePlan plan, Notes notes,
                    void* workspace, Stream stream) {
  rank_centres(job, frame, packed_points, plan, false, notes, workspace, stream);
}

}  // namespace gpuknn
