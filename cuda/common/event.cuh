// A point in a stream that the host can wait for, while later work stays queued.
#pragma once

#include "common/basics.cuh"

namespace gpuknn {

class Event {
 public:
  explicit Event(Stream stream) {
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming));
    const cudaError_t recorded = cudaEventRecord(event_, static_cast<cudaStream_t>(stream));
    if (recorded != cudaSuccess) cudaEventDestroy(event_);
    check(recorded);
  }
  Event(const Event&) = delete;
  ~Event() { cudaEventDestroy(event_); }

  void wait() const { check(cudaEventSynchronize(event_)); }

 private:
  cudaEvent_t event_;
};

}  // namespace gpuknn
