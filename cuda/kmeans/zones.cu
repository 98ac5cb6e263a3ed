// Relabels points among many centres, and multiplies each by only the few zones that it may enter.
//
// A zone is a run of tiles of centres that lie near each other. Each point keeps a lower bound on
// its reach (notes.cuh) from every zone, as in Yinyang k-means. A zone's travel is the sum of the
// longest move in each step, and is added to a bound when that is stored, so a move rewrites none.
//
// For a batch of points:
//   start   measures each one's own centre;
//   list    lists it for the zones whose bounds are within that distance;
//   the tile loop renews those bounds, and keeps the centres that may be nearer;
//   choose  measures those, or lists the point for the caller if they are too many.
//
// Memory: the bounds are fp16, [zone][point].
#include "kmeans/api.h"
#include "kmeans/notes.cuh"
#include "kmeans/zone_source.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxRivals = 32;
constexpr int kPointsEach = 8, kZonesEach = 8;
constexpr float kBoundUnit = 0x1p4f;  // brings every reach in the frame within fp16's range

using StoredBounds = Vector<__half, kPointsEach>;

int stride_of(int points) { return round_up(points, kPointsEach); }

__device__ Visitor nobody() { return {0, -1, INT_MIN, 0}; }

// What is kept for one batch.
struct Batch {
  int capacity;
  char* centres;
  int* sizes;  // as in ZoneSource
  Visitor* visitors;
  ZoneLists lists;
  float* limits;  // no centre with a greater reach can win
  void* distances;
  int *n_rivals, *rivals;  // places in the zones' order, [rival][point]
  uint4* points;
  size_t bytes;

  Batch(void* base, int batch, int n_centres, int width, int zones)
      : capacity(round_up(batch, kQueryTile)) {
    Arena arena(base);
    centres = arena.take<char>(packed_rows_bytes(n_centres, width));
    sizes = arena.take<int>(zones + 1);
    visitors = arena.take<Visitor>(capacity);
    lists = {arena.take<Visitor>(size_t{1} * capacity * zones), capacity};
    limits = arena.take<float>(capacity);
    distances = arena.take<double>(capacity);
    n_rivals = arena.take<int>(capacity);
    rivals = arena.take<int>(size_t{kMaxRivals} * capacity);
    points = arena.take<uint4>(size_t{2} * capacity * screen_steps(width));
    bytes = arena.bytes();
  }
};

// A warp for each zone.
__global__ void travel_kernel(Zones zones, int centres, const float* drifts) {
  follow_earlier_kernel();
  const int size = zones.tiles * kRowTile, stop = min(centres, (int(blockIdx.x) + 1) * size);
  float longest = 0;
  for (int i = blockIdx.x * size + threadIdx.x; i < stop; i += kWarp)
    longest = fmaxf(longest, drifts[zones.order[i]]);
  longest = team_max(longest);
  if (threadIdx.x == 0)
    zones.travels[blockIdx.x] = Reaches::raised(zones.travels[blockIdx.x], longest);
}

// A thread for each point. The block measures together.
template <class Real, bool IsFloat32>
__global__ __launch_bounds__(kThreads) void start_kernel(Nearest job, Frame frame,
                                                         const void* packed, Zones zones,
                                                         Batch batch) {
  __shared__ Entry<Real> own[kThreads];
  fix_type<IsFloat32>(job.points), fix_type<IsFloat32>(job.centres);
  follow_earlier_kernel();
  const int first = blockIdx.x * kThreads, point = first + threadIdx.x;
  const int count = min(kThreads, job.points.count - first);
  const int number = row_number(job.points, min(point, job.points.count - 1));
  for (int i = point; i <= zones.count; i += gridDim.x * kThreads)
    batch.sizes[i] = i == zones.count || zones.has_bounds ? 0 : job.points.count;
  // Any centre will do for a point that has none.
  own[threadIdx.x].row = max(0, static_cast<int>(job.out[number]));
  __syncthreads();
  for_each_in_teams(count, job.points.width, [&](int i, int lanes, bool writes) {
    const Real distance = team_distance<Real>(
        job.metric, {job.points, job.points.first + first + i}, {job.centres, own[i].row}, lanes);
    if (writes) own[i].value = distance;
  });
  __syncthreads();
  if (threadIdx.x >= count) return;

  const auto [distance, centre] = own[threadIdx.x];
  const Reaches reaches = Reaches::of<Real>(job.metric, job.points.width, *frame.scale);
  const BoundColumns columns(packed, number, kQueryTile, screen_steps(job.points.width));
  const float limit = reaches.widened(reaches.above(distance));
  const float offset = reaches.offset(columns, zones.norms[number]);
  const float beyond = reaches.widened(reaches.widened(limit));
  const float threshold = (beyond * beyond - offset + fabsf(offset) * 0x1p-21f) / 2;
  const bool is_bounded =
      columns.gain() == 1 && threshold > 0 && reaches.below(threshold, offset) > limit;
  batch.visitors[point] =
      is_bounded ? Visitor{point, zones.places[centre], __float_as_int(threshold), offset}
                 : nobody();
  batch.limits[point] = is_bounded ? limit : -1;
  batch.n_rivals[point] = is_bounded ? 0 : kMaxRivals + 1;
  static_cast<Real*>(batch.distances)[point] = distance;
  job.out[number] = centre;
}

// A thread for each 16 bytes. A warp reads and writes whole sectors.
__global__ __launch_bounds__(kThreads) void untile_kernel(const uint4* packed, Matrix points,
                                                          int steps, uint4* out) {
  follow_earlier_kernel();
  const int point = global_thread() / 2;
  if (point >= points.count) return;
#pragma unroll 8
  for (int i = threadIdx.x % 2; i < 2 * steps; i += 2) {
    out[int64_t{point} * 2 * steps + i] =
        packed[packed_index(points.first + point, 8 * i, kQueryTile, steps)];
  }
}

// A thread for eight points in eight zones.
__global__ __launch_bounds__(kThreads) void list_kernel(Matrix points, Zones zones, int stride,
                                                        Batch batch) {
  __shared__ int ends[kZonesEach];
  if (threadIdx.x < kZonesEach) ends[threadIdx.x] = 0;
  follow_earlier_kernel();
  __syncthreads();
  const int slices = gridDim.x / ceil_div(zones.count, kZonesEach);
  const int first = (blockIdx.x % slices * kThreads + threadIdx.x) * kPointsEach;
  const int first_zone = blockIdx.x / slices * kZonesEach;
  const auto* const column =
      static_cast<const __half*>(zones.bounds) + points.first + (first < points.count ? first : 0);
  StoredBounds bounds[kZonesEach];
#pragma unroll
  for (int z = 0; z < kZonesEach; ++z) {
    const int64_t zone = min(first_zone + z, zones.count - 1);
    bounds[z] = *reinterpret_cast<const StoredBounds*>(column + zone * stride);
  }
  float limits[kPointsEach];
  unsigned bounded = 0;
#pragma unroll
  for (int i = 0; i < kPointsEach; ++i) {
    limits[i] = first + i < points.count ? batch.limits[first + i] : -1;
    bounded |= (limits[i] >= 0) << i;
    limits[i] = Reaches::raised(limits[i], 0) / kBoundUnit;
  }

  unsigned entering[kZonesEach];
  int places[kZonesEach];
#pragma unroll
  for (int z = 0; z < kZonesEach; ++z) {
    const bool is_zone = first_zone + z < zones.count;
    const float travel = is_zone ? zones.travels[first_zone + z] : 0;
    const float shift = Reaches::raised(travel, 0) / kBoundUnit;
    unsigned near = 0;
#pragma unroll
    for (int i = 0; i < kPointsEach; ++i)
      near |= !(__half2float(bounds[z].at[i]) > limits[i] + shift) << i;
    entering[z] = is_zone ? near & bounded : 0;
    const int end = warp_inclusive_sum(__popc(entering[z]));
    const int base = threadIdx.x % kWarp == kWarp - 1 ? atomicAdd(&ends[z], end) : 0;
    places[z] = __shfl_sync(kAllLanes, base, kWarp - 1) + end - __popc(entering[z]);
  }
  __syncthreads();
  if (threadIdx.x < kZonesEach && ends[threadIdx.x])
    ends[threadIdx.x] = atomicAdd(&batch.sizes[first_zone + threadIdx.x], ends[threadIdx.x]);
  __syncthreads();
#pragma unroll
  for (int z = 0; z < kZonesEach; ++z) {
    Visitor* to = batch.lists.at((first_zone + z) << kListBits) + ends[z] + places[z];
    for (unsigned left = entering[z]; left; left &= left - 1)
      *to++ = batch.visitors[first + __ffs(left) - 1];
  }
}

// A block for each zone.
__global__ __launch_bounds__(kQueryTile) void pad_kernel(Zones zones, Batch batch) {
  follow_earlier_kernel();
  const int size = batch.sizes[blockIdx.x], place = size + threadIdx.x;
  if (place < round_up(size, kQueryTile) && (zones.has_bounds || blockIdx.x == 0))
    batch.lists.at(blockIdx.x << kListBits)[place] = nobody();
  if (threadIdx.x != 0) return;
  atomicAdd(&batch.sizes[zones.count], ceil_div(size, kQueryTile));
  atomicAdd(zones.n_visits, size);
}

// Scores compare as integers, as in nearest_tensor.cu. A warp that branches on its own holds up
// three others and their next product, so all lanes take the same few steps, and the rest is
// queued.
class VisitZone {
 public:
  static constexpr int kRows = kRowTile;
  struct Arguments {
    Nearest job;
    const double* scale;
    Zones zones;
    int stride;
    Batch batch;
  };
  // The centres where some of a lane's groups in a tile cross some of its columns.
  struct Rivals {
    int point;
    int spot;       // 4 * tile + lane
    unsigned bits;  // for the columns, and above them for the groups
  };
  struct Scratch {
    Rivals queue[3 * kWarp];
  };

  __device__ VisitZone(const Arguments& arguments, Scratch& scratch)
      : in_(arguments),
        queue_(scratch.queue),
        reaches_(Reaches::of(arguments.job, *arguments.scale)) {}

  __device__ ~VisitZone() { store_bound(), flush(); }

  __device__ void begin(int query) {
    zone_ = query >> kListBits;
    travel_ = in_.zones.travels[zone_];
#pragma unroll
    for (int half = 0; half < 2; ++half)
      visitors_[half] = in_.batch.lists.at(query)[8 * half], lowest_[half] = INT_MAX;
  }

  __device__ __forceinline__ void process_tile(Scores& scores, int row_tile) {
    store_bound();
    unsigned bits[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int half = i % 2, low = lowest_of(scores, half, i / 2 * kGroup, 1);
      lowest_[half] = min(lowest_[half], low);
      bits[half] |= (low < visitors_[half].threshold) << (kGroup + i / 2);
    }
    if (!__any_sync(kAllLanes, bits[0] | bits[1])) return;
#pragma unroll
    for (int i = 0; i < 2 * kGroup; ++i)
      bits[i % 2] |= (lowest_of(scores, i % 2, i / 2, kGroup) < visitors_[i % 2].threshold)
                     << i / 2;

    const int spot = 4 * row_tile + threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned own = visitors_[half].own;
      const bool is_own = spot == own / kRowTile * 4 + own % 8 / 2 &&
                          bits[half] == (1u << (kGroup + own % kRowTile / kCentresPerGroup) |
                                         1u << (own % kCentresPerGroup / 8 * 2 + own % 2));
      const bool has_rivals = bits[half] && !is_own;
      const unsigned having = __ballot_sync(kAllLanes, has_rivals);
      const int place = queued_ + __popc(having & ((1u << threadIdx.x % kWarp) - 1));
      if (has_rivals) queue_[place] = {visitors_[half].point, spot, bits[half]};
      queued_ += __popc(having);
    }
    if (queued_ >= kWarp) flush();
  }

  // The first two of each four lanes take a point each.
  __device__ __forceinline__ void end() {
    const bool half = threadIdx.x % 2;
    const int lowest = min(half ? lowest_[1] : lowest_[0],
                           __shfl_xor_sync(kAllLanes, half ? lowest_[0] : lowest_[1], 1));
    const Visitor visitor = half ? visitors_[1] : visitors_[0];
    const int64_t place = int64_t{zone_} * in_.stride + in_.job.points.first + visitor.point;
    const bool stores = threadIdx.x % 4 < 2 && visitor.own >= 0;
    pending_ = {stores ? static_cast<__half*>(in_.zones.bounds) + place : nullptr,
                min(lowest, __shfl_xor_sync(kAllLanes, lowest, 2)), visitor.offset, travel_};
  }

 private:
  // Of eight scores, `step` apart.
  __device__ __forceinline__ static int lowest_of(Scores& scores, int half, int first, int step) {
    const auto at = [&](int i) { return __float_as_int(scores.at(half, first + i * step)); };
    return min3(min3(at(0), at(1), at(2)), min3(at(3), at(4), at(5)), min(at(6), at(7)));
  }

  // After the next product, since the fence before that would wait for the store.
  __device__ __forceinline__ void store_bound() {
    const auto [to, lowest, offset, travel] = pending_;
    const float reach = lowest < 0 ? 0 : reaches_.below(__int_as_float(lowest), offset);
    if (to) *to = __float2half_rd(fminf(Reaches::lowered(reach, -travel) / kBoundUnit, 65504.f));
    pending_.to = nullptr;
  }

  __device__ __forceinline__ void flush() {
    const Batch& batch = in_.batch;
    __syncwarp();
#pragma unroll 1
    for (int i = threadIdx.x % kWarp; i < queued_; i += kWarp) {
      const auto [point, spot, bits] = queue_[i];
      const int size = __popc(bits >> kGroup) * __popc(bits & 0xff);
      int slot = atomicAdd(&batch.n_rivals[point], size);
      if (slot + size > kMaxRivals) continue;
      for (unsigned groups = bits >> kGroup; groups; groups &= groups - 1) {
        for (unsigned columns = bits & 0xff; columns; columns &= columns - 1) {
          const int group = spot / 4 * kGroups + __ffs(groups) - 1;
          batch.rivals[slot++ * batch.capacity + point] =
              min(centre_at(group, spot % 4, __ffs(columns) - 1), in_.job.centres.count - 1);
        }
      }
    }
    queued_ = 0;
    __syncwarp();
  }

  const Arguments& in_;
  Rivals* const queue_;
  const Reaches reaches_;
  Visitor visitors_[2];
  int lowest_[2], zone_, queued_ = 0;
  float travel_;
  struct {
    __half* to;
    int lowest;
    float offset, travel;
  } pending_{};
};

// A thread for each point, and then a team of lanes for each that has rivals.
template <class Real, bool IsFloat32>
__global__ __launch_bounds__(kThreads) void choose_kernel(Nearest job, Zones zones, Drifts drifts,
                                                          Batch batch) {
  __shared__ int open[kThreads], n_open;
  fix_type<IsFloat32>(job.points), fix_type<IsFloat32>(job.centres);
  if (threadIdx.x == 0) n_open = 0;
  follow_earlier_kernel();
  __syncthreads();
  const int mine = global_thread(), size = mine < job.points.count ? batch.n_rivals[mine] : 0;
  const bool is_listed = size > kMaxRivals, is_open = size > 0 && !is_listed;
  const int rank = claim_slot(drifts.n_listed, is_listed), place = claim_slot(&n_open, is_open);
  if (is_listed) drifts.listed[rank] = job.points.first + mine;
  if (is_open) open[place] = mine;
  __syncthreads();
  for_each_in_teams(n_open, job.points.width, [&](int i, int lanes, bool writes) {
    const int point = open[i], number = job.points.first + point, count = batch.n_rivals[point];
    Entry<Real> best{static_cast<const Real*>(batch.distances)[point],
                     zones.order[batch.visitors[point].own]};
    for (int j = 0, rounds = team_max(count); j < rounds; ++j) {
      const int centre = zones.order[batch.rivals[min(j, count - 1) * batch.capacity + point]];
      const Entry<Real> rival{
          team_distance<Real>(job.metric, {job.points, number}, {job.centres, centre}, lanes),
          centre};
      if (rival < best) best = rival;
    }
    if (writes) job.out[number] = best.row;
  });
}

}  // namespace

size_t zone_bounds_bytes(int points, int zones) {
  return sizeof(__half) * stride_of(points) * zones;
}

size_t visit_zones_bytes(int batch, int centres, int width, int zones) {
  return Batch(nullptr, batch, centres, width, zones).bytes;
}

void move_zones(Nearest job, Frame frame, Zones zones, Drifts drifts, void* workspace,
                Stream stream) {
  launch<travel_kernel>(early({zones.count, kWarp}), stream, zones, job.centres.count,
                        drifts.of_centres);
  job.centres.ids = zones.order;
  pack_rows(job.centres, job.metric, frame, workspace, stream);
  fill_bytes(zones.n_visits, 0, sizeof(int), stream);
}

void visit_zones(Nearest job, Frame frame, const void* packed_points, TilePlan plan, Zones zones,
                 Drifts drifts, void* workspace, Stream stream) {
  const int count = job.points.count, steps = screen_steps(job.points.width);
  const int stride = stride_of(zones.n_points);
  Batch batch(workspace, count, job.centres.count, job.points.width, zones.count);
  if (!zones.has_bounds) batch.lists = {batch.visitors, 0};
  const Grid each = early(grid_for(count, kThreads));
  const Grid listing{
      int64_t{ceil_div(count, kThreads * kPointsEach)} * ceil_div(zones.count, kZonesEach),
      kThreads};
  const ZoneSource source{
      packed_product(batch.points, 0, batch.centres, job.centres.count, steps, plan), batch.lists,
      batch.sizes, zones.count, zones.are_kept};
  with_float32_apart(job.points.type, [&](auto real, auto is_float32) {
    using Real = decltype(real);
    launch<start_kernel<Real, is_float32.value>>(each, stream, job, frame, packed_points, zones,
                                                 batch);
    if (zones.has_bounds)
      launch<list_kernel>(early(listing), stream, job.points, zones, stride, batch);
    launch<pad_kernel>(early({zones.count, kQueryTile}), stream, zones, batch);
    launch<untile_kernel>(early(grid_for(2 * count, kThreads)), stream,
                          static_cast<const uint4*>(packed_points), job.points, steps,
                          batch.points);
    run_tile_loop<VisitZone>(source, plan, {job, frame.scale, zones, stride, batch}, stream);
    launch<choose_kernel<Real, is_float32.value>>(each, stream, job, zones, drifts, batch);
  });
}

}  // namespace gpuknn
