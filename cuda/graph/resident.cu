// Answers queries with a kernel that is already running. Each block serves one slot: it polls the
// slot's mailbox in pinned memory, and takes a query through all the steps of graph_search.cu.
//
// Freeing memory, loading a kernel and synchronising the device all wait for every running kernel,
// and other kernels may need its multiprocessors. So a block leaves after kLife, busy or not, and
// the next caller to find its block gone launches the kernel again. With no caller, none runs.
#include <mutex>

#include "codes/project.cuh"
#include "core/normalisers.cuh"
#include "graph/beam.cuh"
#include "prepared/host.cuh"

namespace gpuknn {
namespace {

constexpr uint64_t kLife = 2'000'000;  // nanoseconds

enum Request : int { kNone, kAsked, kStop };

struct Mailbox {
  volatile int request;     // The host asks, and the block clears it once it has answered.
  volatile unsigned ended;  // the last launch whose block has left
  Status status;
  char padding[kMailboxBytes - 8 - sizeof(Status)];
};

static_assert(sizeof(Mailbox) == kMailboxBytes);

// Copies the block's query to the card, past the caches.
__device__ void fetch_query(const ResidentJob& job) {
  const Matrix& slots = job.search.queries;
  const int64_t size = row_bytes(slots);
  const auto copy = [&](auto word) {
    using Word = decltype(word);
    const int64_t count = size / sizeof(Word), first = blockIdx.x * count;
    for (int64_t i = first + threadIdx.x; i < first + count; i += blockDim.x) {
      static_cast<Word*>(const_cast<void*>(slots.data))[i] =
          static_cast<const volatile Word*>(job.asked)[i];
    }
  };
  size % 4 == 0 ? copy(uint32_t{}) : copy(uint8_t{});
  __syncthreads();
}

// The first warp makes the block's query a point.
template <class Real>
__device__ __noinline__ void project_query(const GraphSearch& job, const BeamWork& work,
                                           Status* status) {
  const Space& space = job.copy.quantiser.space;
  Matrix own = job.queries;
  own.first = blockIdx.x, own.count = 1;
  if (own.normalisers) {
    Matrix plain = own;
    plain.normalisers = nullptr;
    const int lanes = normalising_lanes(own.width);
    find_normaliser<Real>(plain, threadIdx.x / lanes, Normalising::unit, lanes,
                          const_cast<Normaliser*>(own.normalisers), status);
    __syncwarp();
  }
  const int lanes = projecting_lanes(space.columns);
  project_row<Real, Real>(space, own, threadIdx.x / lanes, lanes, kMaxCoordinate,
                          work.points + int64_t{blockIdx.x} * space.columns,
                          work.scales + blockIdx.x, status);
}

__device__ __noinline__ void measure_starts(const GraphSearch& job, const BeamWork& work) {
  const Space& space = job.copy.quantiser.space;
  const Matrix& entries = job.entry_points;
  float* const out = static_cast<float*>(work.coarse.data) + blockIdx.x * work.coarse.stride;
  const Metric metric = space.metric == Metric::inner_product ? space.metric : Metric::sqeuclidean;
  const Row<float> own(matrix_of(work.points, 0, space.columns), blockIdx.x);
  for_each_in_teams(entries.count, entries.width, [&](int i, int lanes, bool writes) {
    const float distance =
        job.copy.kind == Compression::bits
            ? team_bit_distance<float>(space.metric, Row<float>(job.queries, blockIdx.x).bytes(),
                                       Row<float>(entries, row_number(entries, i)).bytes(),
                                       entries.width, lanes)
            : team_distance(metric, own, {matrix_of(entries.data, 0, space.columns), i}, lanes);
    if (writes) out[i] = distance;
  });
  __syncthreads();
}

// As one function, these would take twice as long to compile.
template <class Real>
__device__ __noinline__ void finish_apart(const ResidentJob& job, const BeamWork& work,
                                          Status* status) {
  finish_query<Real>(job.search, job.plan, work, status);
}

template <class Measure>
__device__ __noinline__ void walk_apart(const ResidentJob& job, const BeamLayout& layout,
                                        const BeamWork& work) {
  walk<Measure>(job.search, job.plan, layout, work);
}

__device__ __forceinline__ void answer_query(const ResidentJob& job, const BeamLayout& layout,
                                             const BeamWork& work, Status* status) {
  const GraphSearch& search = job.search;
  const bool is_double = real_type(search.queries.type) == Element::float64;
  fetch_query(job);
  if (threadIdx.x < kWarp && search.copy.kind != Compression::bits) {
    is_double ? project_query<double>(search, work, status)
              : project_query<float>(search, work, status);
  }
  __syncthreads();
  measure_starts(search, work);
  with_measure(search, [&](auto* measure) {
    walk_apart<std::remove_pointer_t<decltype(measure)>>(job, layout, work);
  });
  __syncthreads();
  is_double ? finish_apart<double>(job, work, status) : finish_apart<float>(job, work, status);
  __syncthreads();
}

// Copies the block's answer to the host.
__device__ void deliver_answer(const ResidentJob& job) {
  const Answers& found = job.search.answers;
  const int size = stored_size(real_type(job.search.queries.type));
  const int64_t first = int64_t{blockIdx.x} * found.k;
  for (int64_t i = first + threadIdx.x; i < first + found.k; i += blockDim.x) {
    copy_item({found.distances, 0, size}, i, job.answered.distances, i);
    const int64_t row = found.indices[i];
    job.answered.indices[i] = job.ids && row >= 0 ? job.ids[row] : row;
  }
  __syncthreads();
}

__global__ __launch_bounds__(kMaxBeamThreads,
                             1) void resident_kernel(const __grid_constant__ ResidentJob job,
                                                     const __grid_constant__ BeamLayout layout,
                                                     const __grid_constant__ BeamWork work,
                                                     unsigned launch_number) {
  Mailbox& mailbox = static_cast<Mailbox*>(job.mailboxes)[blockIdx.x];
  const uint64_t start = threadIdx.x == 0 ? nanoseconds() : 0;
  // A block looks at least once, so every launch answers those who are waiting.
  for (bool is_first = true;; is_first = false) {
    int request = kNone;
    if (threadIdx.x == 0) {
      if (is_first) request = mailbox.request;
      while (request == kNone && nanoseconds() - start < kLife) request = mailbox.request;
      __threadfence_system();
    }
    if (!__syncthreads_or(request == kAsked)) break;
    answer_query(job, layout, work, &mailbox.status);
    deliver_answer(job);
    if (threadIdx.x == 0) __threadfence_system(), mailbox.request = kNone;
  }
  if (threadIdx.x == 0) mailbox.ended = launch_number;
}

}  // namespace

class Resident {
 public:
  explicit Resident(const ResidentJob& job)
      : job_(job), mailboxes_(static_cast<Mailbox*>(job.mailboxes)) {}

  ~Resident() {
    for (int slot = 0; slot < job_.search.queries.count; ++slot) mailboxes_[slot].request = kStop;
    cudaStreamSynchronize(stream_.get());
  }

  bool ask(int first, int count) {
    const Turnstile turnstile;
    int* const notes = job_.search.margin.notes;
    for (int slot = first; slot < first + count; ++slot) {
      mailboxes_[slot].status = {};
      if (notes) notes[slot] = 0;
    }
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (int slot = first; slot < first + count; ++slot) mailboxes_[slot].request = kAsked;

    bool stands = true;
    for (int slot = first + count - 1; slot >= first; --slot) {
      wait_for_answer(slot);
      const Status& status = mailboxes_[slot].status;
      stands &= !(status.has_nan || status.has_infinity || status.has_unanswered);
      stands &= !notes || notes[slot] == 0;
    }
    return stands;
  }

 private:
  struct alignas(8) Launch {
    unsigned number;
    int blocks;  // for the first slots, as many as have ever been used
  };

  void wait_for_answer(int slot) {
    const auto is_answered = [&] {
      if (mailboxes_[slot].request == kNone) return true;
      if (is_unserved(slot)) launch_for(slot);
      return false;
    };
    for (bool is_over = holds_soon(is_answered); !is_over; is_over = is_answered()) {
      // The query is long, or the card is busy with other work, or it has failed.
      on_card(card_, [&] {
        const cudaError_t state = cudaStreamQuery(stream_.get());
        if (state != cudaErrorNotReady) check(state);
      });
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
    std::atomic_thread_fence(std::memory_order_acquire);
  }

  bool is_unserved(int slot) const {
    const Launch latest = latest_;
    return slot >= latest.blocks || mailboxes_[slot].ended == latest.number;
  }

  // The stream keeps a launch waiting until the one before it has ended.
  void launch_for(int slot) {
    const std::lock_guard lock(launching_);
    if (!is_unserved(slot)) return;
    const Launch before = latest_;
    const Launch next{before.number + 1, std::max(before.blocks, round_up(slot + 1, 4))};
    const BeamLayout layout(job_.search, job_.plan);
    const size_t finishing = 2 * real_size(job_.search.queries.type) * max_written(job_.plan);
    const Grid grid{std::min(next.blocks, job_.search.queries.count), job_.plan.threads,
                    std::max<size_t>(layout.bytes, finishing)};
    on_card(card_, [&] {
      launch<resident_kernel>(grid, stream_.get(), job_, layout,
                              BeamWork(job_.workspace, job_.search, job_.plan), next.number);
    });
    latest_ = next;
  }

  const ResidentJob job_;
  Mailbox* const mailboxes_;
  const int card_ = current_ordinal();
  OwnStream stream_;
  std::mutex launching_;
  std::atomic<Launch> latest_{Launch{0, 0}};
};

Resident* make_resident(ResidentJob job) { return new Resident(job); }

bool ask_resident(Resident* resident, int first, int count) { return resident->ask(first, count); }

void free_resident(Resident* resident) noexcept { delete resident; }

}  // namespace gpuknn
