// What a host thread needs to serve a call with no help from Python, and to wait for it.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "core/basics.cuh"

namespace gpuknn {

inline int current_ordinal() {
  int ordinal;
  check(cudaGetDevice(&ordinal));
  return ordinal;
}

// Calls body() with a card current.
template <class Body>
void on_card(int ordinal, Body body) {
  const struct Switch {
    int from, to;
    ~Switch() {
      if (from != to) cudaSetDevice(from);
    }
  } change{current_ordinal(), ordinal};
  if (change.from != ordinal) check(cudaSetDevice(ordinal));
  body();
}

// A stream of the current card that waits for no other.
class OwnStream {
 public:
  OwnStream() { check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking)); }
  OwnStream(const OwnStream&) = delete;
  ~OwnStream() { cudaStreamDestroy(stream_); }

  cudaStream_t get() const { return stream_; }

 private:
  cudaStream_t stream_;
};

// Polls pinned memory for a millisecond at most, and returns whether the condition came to hold.
// That is sooner than asking the driver, whose lock other threads need for their launches.
template <class Condition>
bool holds_soon(Condition holds) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
  while (!holds()) {
    if (std::chrono::steady_clock::now() > end) return false;
    std::this_thread::yield();
  }
  std::atomic_thread_fence(std::memory_order_acquire);
  return true;
}

}  // namespace gpuknn
