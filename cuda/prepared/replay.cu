// Repeats a recorded search. One kernel brings the queries to where the recorded ones read them,
// and another takes the answers away and tells the host, which is polling pinned memory.
#include <cstring>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "core/matrix.cuh"
#include "prepared/api.h"
#include "prepared/chain.cuh"
#include "prepared/host.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;

struct Control {
  CallArrays arrays;
  volatile int is_done;
};

static_assert(sizeof(Control) <= kControlBytes);

// Reading the control takes a trip across the bus, which pinned arrays spare.
__device__ CallArrays arrays_of(const ReplayJob& job) {
  return job.pinned.queries ? job.pinned : static_cast<const Control*>(job.control)->arrays;
}

__global__ __launch_bounds__(kThreads) void fetch_kernel(ReplayJob job) {
  follow_earlier_kernel();
  const Items from{arrays_of(job).queries, job.queries.count, job.queries.item_size};
  if (const int64_t i = global_thread(); i < from.count)
    copy_item(from, i, const_cast<void*>(job.queries.data), i);
}

// One block.
__global__ __launch_bounds__(kThreads) void deliver_kernel(ReplayJob job) {
  const CallArrays to = arrays_of(job);  // The host wrote them before the first kernel began.
  follow_earlier_kernel();
  for (int i = threadIdx.x; i < job.indices.count; i += kThreads)
    copy_item(job.distances, i, to.distances, i), copy_item(job.indices, i, to.indices, i);
  __syncthreads();
  if (threadIdx.x > 0) return;
  __threadfence_system();
  static_cast<Control*>(job.control)->is_done = true;
}

// Launches, with copies of their arguments.
class Recording final : public Recorder {
 public:
  void add(const KernelCall& call) override {
    std::vector<void*>& addresses = addresses_.emplace_back();
    for (int i = 0; i < call.n_arguments; ++i) {
      void* const copy = arguments_.emplace_back(call.sizes[i] / sizeof(Line) + 1).data();
      addresses.push_back(std::memcpy(copy, call.arguments[i], call.sizes[i]));
    }
    calls.emplace_back(call).arguments = addresses.data();
  }

  void spoil() override { is_spoiled = true; }

  std::vector<KernelCall> calls;
  bool is_spoiled = false;

 private:
  struct alignas(128) Line {
    char bytes[128];
  };

  std::deque<std::vector<Line>> arguments_;
  std::deque<std::vector<void*>> addresses_;
};

thread_local std::unique_ptr<Recording> recording;

}  // namespace

class Replay {
 public:
  Replay(const ReplayJob& job, std::unique_ptr<Recording> recorded)
      : job_(job), recorded_(std::move(recorded)), chain_(recorded_->calls) {
    if (job.pinned.queries) own_.emplace();
  }

  bool run_pinned() { return run(own_->get()); }

  bool run_on_card(const CallArrays& arrays, Stream stream) {
    control().arrays = arrays;
    return run(stream);
  }

 private:
  Control& control() { return *static_cast<Control*>(job_.control); }

  bool run(Stream stream) {
    const Turnstile turnstile;
    std::memset(job_.flags, 0, job_.flag_bytes);
    control().is_done = false;
    on_card(card_, [&] {
      chain_.launch(stream);
      if (!holds_soon([&] { return control().is_done; })) wait_for(stream);
    });
    return std::all_of(job_.flags, job_.flags + job_.flag_bytes, [](char flag) { return !flag; });
  }

  const ReplayJob job_;
  const std::unique_ptr<Recording> recorded_;
  const KernelChain chain_;
  std::optional<OwnStream> own_;
  const int card_ = current_ordinal();
};

void start_recording() {
  recording = std::make_unique<Recording>();
  recorder = recording.get();
}

void stop_recording() { recorder = nullptr, recording.reset(); }

Replay* finish_recording(ReplayJob job, Stream stream) {
  if (!recording || recording->is_spoiled) return nullptr;
  Control& control = *static_cast<Control*>(job.control);
  control.arrays = {job.queries.data, const_cast<void*>(job.distances.data),
                    const_cast<void*>(job.indices.data)};  // These two launches change nothing.
  std::vector<KernelCall>& calls = recording->calls;
  launch<fetch_kernel>(grid_for(job.queries.count, kThreads), stream, job);
  std::rotate(calls.begin(), calls.end() - 1, calls.end());
  launch<deliver_kernel>(early({1, kThreads}), stream, job);
  wait_for(stream);
  recorder = nullptr;
  return new Replay(job, std::move(recording));
}

void free_replay(Replay* replay) noexcept { delete replay; }

bool replay_pinned(Replay* replay) { return replay->run_pinned(); }

bool replay_on_card(Replay* replay, const void* queries, void* distances, void* indices,
                    Stream stream) {
  return replay->run_on_card({queries, distances, indices}, stream);
}

}  // namespace gpuknn
