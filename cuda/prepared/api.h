// The native interface of prepared searches, under the rules of core/api.h.
//
// A small search runs once while its thread records the launches. A replay repeats them all, on the
// same memory, for other queries.
#pragma once

#include "core/api.h"

namespace gpuknn {

// ---- Recording and replaying (replay.cu) --------------------------------------------------------

// Where one call's queries are, and where its answers go: on the card, or in pinned memory.
struct CallArrays {
  const void* queries;
  void* distances;
  void* indices;
};

struct ReplayJob {
  Items queries, distances, indices;  // the card's arrays that the recorded kernels use
  // Every Status and note that those kernels write, in pinned memory. A byte that is not zero
  // leaves the host something to decide, which no replay does.
  char* flags;
  size_t flag_bytes;
  void* control;           // kControlBytes of pinned memory
  CallArrays pinned = {};  // for replay_pinned; otherwise, each replay names its own
};

constexpr int kControlBytes = 64;

class Replay;
void start_recording();
// Returns null if the thread has queued or read anything that cannot be repeated.
Replay* finish_recording(ReplayJob job, Stream stream);
void stop_recording();  // whether or not it was finished
void free_replay(Replay* replay) noexcept;

// These wait, and return whether the answers stand. One thread at a time may use a replay. The
// first has a stream of its own.
bool replay_pinned(Replay* replay);
bool replay_on_card(Replay* replay, const void* queries, void* distances, void* indices,
                    Stream stream);

}  // namespace gpuknn
