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

using Clock = std::chrono::steady_clock;

// Polls for a millisecond at most, and returns whether the condition came to hold. For pinned
// memory that is sooner than asking the driver, whose lock other threads need for their launches.
template <class Condition>
bool holds_soon(Condition holds) {
  const Clock::time_point end = Clock::now() + std::chrono::milliseconds(1);
  for (int turn = 1; !holds(); ++turn) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
    if (turn % 128) continue;
    if (Clock::now() > end) return false;
    std::this_thread::yield();
  }
  std::atomic_thread_fence(std::memory_order_acquire);
  return true;
}

// Lasts for a call that is made without the GIL, and lets one thread at a time go back for that.
//
// A thread that finds the GIL taken sleeps, and waking it takes longer than a whole call's Python.
// So the others poll here instead, until that thread is in its next call or has had its turn. Where
// threads do other things between calls that would only delay them, so it is then seldom tried.
class Turnstile {
 public:
  Turnstile() {
    Ticks mine = own_until_;
    if (now() < mine) calls_since_prompt_.store(0, std::memory_order_relaxed);
    until_.compare_exchange_strong(mine, 0);
  }

  ~Turnstile() {
    const bool takes_turn = calls_since_prompt_++ % 512 < 64;
    holds_soon([&] {
      const Ticks time = now();
      Ticks until = until_.load(std::memory_order_relaxed);
      own_until_ = time + kTurn.count();
      return !takes_turn || (until <= time && until_.compare_exchange_strong(until, own_until_));
    });
  }

 private:
  using Ticks = Clock::rep;
  static constexpr Clock::duration kTurn = std::chrono::microseconds(100);

  static Ticks now() { return Clock::now().time_since_epoch().count(); }

  static inline std::atomic<Ticks> until_{0};
  static inline std::atomic<unsigned> calls_since_prompt_{0};  // one that began within a turn
  static inline thread_local Ticks own_until_ = 0;
};

}  // namespace gpuknn
