// A point in a stream that the host can wait for, while later work stays queued.
#pragma once

#include "core/basics.cuh"

namespace gpuknn {

class Event {
 public:
  Event() { check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming)); }
  explicit Event(Stream stream) : Event() { record(stream); }
  Event(const Event&) = delete;
  ~Event() { cudaEventDestroy(event_); }

  void record(Stream stream) { check(cudaEventRecord(event_, static_cast<cudaStream_t>(stream))); }
  void wait() const { check(cudaEventSynchronize(event_)); }

 private:
  cudaEvent_t event_;
};

}  // namespace gpuknn
