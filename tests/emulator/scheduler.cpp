// Runs a grid on one CPU thread: one block at a time, with a fibre for each of its threads.
//
// Each lane of a warp runs in turn until it waits. When all wait at the same warp collective, it is
// carried out and the warp goes round again; only at a block barrier does the next warp start. So
// threads get as far ahead of each other as the kernel allows, and a missing barrier shows in at
// least one of the two orders. GPUKNN_EMULATOR_ORDER=reverse starts from the last lane, warp and
// block. A thread that spins on memory for another thread is never descheduled.
//
// This file and tensor_core.cpp are the inner loops, and are built without the sanitizers.

#include "scheduler.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>

emulator::Index threadIdx, blockIdx, blockDim, gridDim;

extern "C" __attribute__((weak)) void __asan_unpoison_memory_region(const volatile void*, size_t);

// Pushes the callee-saved registers, stores the stack pointer in *from, and resumes the stack `to`,
// whose own call then returns `result`. On x86 it jumps there: lanes resume at the same place one
// after another, which a processor foresees for a jump and not for a return.
extern "C" __attribute__((visibility("hidden"))) uint64_t switch_stack(void** from, void* to,
                                                                       uint64_t result);

#if defined(__x86_64__)
constexpr int kFrameWords = 8, kReturnWord = 6;
asm(R"(
  .pushsection .text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  mov %rdx, %rax
  pop %rcx
  jmp *%rcx
  .popsection
)");
#elif defined(__aarch64__)
constexpr int kFrameWords = 20, kReturnWord = 11;
asm(R"(
  .pushsection .text
  .balign 4
switch_stack:
  sub sp, sp, 160
  stp x19, x20, [sp, 0];  stp x21, x22, [sp, 16];  stp x23, x24, [sp, 32]
  stp x25, x26, [sp, 48]; stp x27, x28, [sp, 64];  stp x29, x30, [sp, 80]
  stp d8, d9, [sp, 96];   stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
  mov x3, sp; str x3, [x0]
  mov x0, x2
  mov sp, x1
  ldp x19, x20, [sp, 0];  ldp x21, x22, [sp, 16];  ldp x23, x24, [sp, 32]
  ldp x25, x26, [sp, 48]; ldp x27, x28, [sp, 64];  ldp x29, x16, [sp, 80]
  ldp d8, d9, [sp, 96];   ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
  add sp, sp, 160
  mov x30, 0
  ret x16
  .popsection
)");
#endif

namespace emulator {
namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 320 * 1024, kGuardBytes = 64 * 1024;

struct Thread {
  void* stack_pointer;
  const Collective* waits_at;
  Site site;
};

struct Copy {
  Bytes16* to;
  Bytes16 value;
  int group;
};

struct Copies {
  std::deque<Copy> in_flight;
  int open_group;
};

Thread threads[kMaxThreads];
Operands operands[kMaxThreads];
Copies copies[kMaxThreads];
uint32_t live[kMaxThreads / 32];  // the lanes of each warp that have not exited
uint32_t yet_to_run;              // the lanes of the current warp left in this round
void* host_stack_pointer;
const std::function<void()>* current_kernel;
char* shared_memory;
bool reverse;

// Floats made of these bytes are hugely negative in one order, and NaN in the other.
int garbage_byte() { return reverse ? 0xff : 0xf5; }

char* stack_bottom(int thread) {
  static char* const stacks = [] {
    void* memory = mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    char* bytes = static_cast<char*>(memory);
    for (int i = 0; i < kMaxThreads; ++i) mprotect(bytes + i * kStackBytes, kGuardBytes, PROT_NONE);
    return bytes;
  }();
  return stacks + thread * kStackBytes;
}

// Switches to the next lane of the round, or after the last one back to the host.
inline uint64_t run_next_lane(void** from, int warp) {
  if (!yet_to_run) return switch_stack(from, host_stack_pointer, 0);
  const int lane = reverse ? 31 - __builtin_clz(yet_to_run) : __builtin_ctz(yet_to_run);
  yet_to_run ^= 1u << lane;
  threadIdx.x = warp * 32 + lane;
  return switch_stack(from, threads[threadIdx.x].stack_pointer, operands[threadIdx.x].out);
}

void thread_main() {
  (*current_kernel)();
  live[threadIdx.x / 32] ^= 1u << threadIdx.x % 32;
  run_next_lane(&threads[threadIdx.x].stack_pointer, threadIdx.x / 32);
}

void start_thread(int thread) {
  // The tops are staggered, or every stack would compete for the same cache sets.
  char* top = stack_bottom(thread) + kStackBytes - thread % 64 * 320;
  void** frame = reinterpret_cast<void**>(top) - kFrameWords;
  std::fill_n(frame, kFrameWords, nullptr);
  frame[kReturnWord] = reinterpret_cast<void*>(thread_main);
  threads[thread].stack_pointer = frame;
  copies[thread].in_flight.clear();
  live[thread / 32] |= 1u << thread % 32;
}

bool is_live(int thread) { return live[thread / 32] >> thread % 32 & 1; }

std::string describe(int thread) {
  const Thread& t = threads[thread];
  const std::string name = "thread " + std::to_string(thread);
  if (!is_live(thread)) return name + " has exited";
  return name + " waits at " + t.waits_at->name + " (" + t.site.file + ":" +
         std::to_string(t.site.line) + ")";
}

// Abandons the block's threads and throws. Runs on the host's stack.
[[noreturn]] void fail(const std::string& problem) {
  std::fill(std::begin(live), std::end(live), 0);
  for (unsigned i = 0; __asan_unpoison_memory_region && i < blockDim.x; ++i) {
    __asan_unpoison_memory_region(stack_bottom(i), kStackBytes);
  }
  throw std::runtime_error("emulator: in block " + std::to_string(blockIdx.x) + ", " + problem);
}

[[noreturn]] void fail_divergent(int a, int b) {
  fail("threads diverge: " + describe(a) + " but " + describe(b));
}

void combine_or(Operands* lanes, uint32_t live) {
  uint64_t bits = 0;
  for (int i = 0; i < 32; ++i) bits |= live >> i & 1 ? lanes[i].in[0] : 0;
  for (int i = 0; i < 32; ++i) lanes[i].out = bits;
}

void combine_shuffle(Operands* lanes, uint32_t live) {
  const int first = lanes - operands;
  for (int i = 0; i < 32; ++i) {
    if (!(live >> i & 1)) continue;
    const int source = lanes[i].in[1];
    if (!(live >> source & 1)) fail_divergent(first + i, first + source);
    lanes[i].out = lanes[source].in[0];
  }
}

constexpr Collective kSyncBlock{"__syncthreads", nullptr};
constexpr Collective kSyncWarp{"__syncwarp", [](Operands*, uint32_t) {}};
constexpr Collective kVote{"a vote", combine_or};
constexpr Collective kShuffle{"a shuffle", combine_shuffle};
constexpr Collective kPartialMask{
    "a collective with a partial mask", [](Operands* lanes, uint32_t live) {
      fail("only full masks are supported: " + describe(lanes - operands + __builtin_ctz(live)));
    }};

// Only __syncwarp may be met from different lines.
inline void require_same_place(int a, int b) {
  const Thread &s = threads[a], &t = threads[b];
  const bool same_line = s.site.line == t.site.line &&
                         (s.site.file == t.site.file || !strcmp(s.site.file, t.site.file));
  if (s.waits_at != t.waits_at || !(same_line || s.waits_at == &kSyncWarp)) fail_divergent(a, b);
}

// Runs a warp until it has exited or waits at a block barrier.
void run_warp(int warp) {
  const int first = warp * 32;
  while ((yet_to_run = live[warp])) {
    run_next_lane(&host_stack_pointer, warp);
    if (!live[warp]) return;
    const int leader = first + __builtin_ctz(live[warp]);
    const Collective& collective = *threads[leader].waits_at;
    for (uint32_t rest = live[warp]; rest; rest &= rest - 1) {
      require_same_place(leader, first + __builtin_ctz(rest));
    }
    if (&collective == &kSyncBlock) return;
    if (collective.needs_every_lane && ~live[warp]) {
      fail_divergent(leader, first + __builtin_ctz(~live[warp]));
    }
    collective.combine(operands + first, live[warp]);
  }
}

void run_block(int size) {
  const int warps = (size + 31) / 32;
  for (int i = 0; i < size; ++i) start_thread(i);
  for (;;) {
    for (int i = 0; i < warps; ++i) run_warp(reverse ? warps - 1 - i : i);
    int leader = -1, votes = 0;
    for (int i = 0; i < size; ++i) {
      if (!is_live(i)) continue;
      if (leader < 0) leader = i;
      require_same_place(leader, i);
      votes += operands[i].in[0];
    }
    if (leader < 0) return;
    for (int i = 0; i < size; ++i) operands[i].out = votes;
  }
}

}  // namespace

void run_grid(int64_t blocks, int threads, size_t shared_bytes,
              const std::function<void()>& kernel) {
  if (blocks < 1 || blocks > INT32_MAX || threads < 1 || threads > kMaxThreads ||
      shared_bytes > kSharedBytes) {
    throw std::runtime_error("emulator: invalid launch of " + std::to_string(blocks) +
                             " blocks of " + std::to_string(threads) + " threads with " +
                             std::to_string(shared_bytes) + " bytes of shared memory");
  }
  static std::mutex one_grid_at_a_time;
  const std::lock_guard lock(one_grid_at_a_time);

  void* memory;
  if (posix_memalign(&memory, 128, shared_bytes)) throw std::bad_alloc();
  const std::unique_ptr<void, void (*)(void*)> owner(memory, free);
  const char* order = getenv("GPUKNN_EMULATOR_ORDER");
  reverse = order && !strcmp(order, "reverse");
  shared_memory = static_cast<char*>(memory);
  current_kernel = &kernel;
  gridDim.x = blocks;
  blockDim.x = threads;
  for (int64_t i = 0; i < blocks; ++i) {
    blockIdx.x = reverse ? blocks - 1 - i : i;
    memset(shared_memory, garbage_byte(), shared_bytes);
    run_block(threads);
  }
}

char* dynamic_shared() { return shared_memory; }

static auto& counters() {
  static std::deque<std::pair<const char*, int64_t>> all;
  return all;
}

int64_t& count_launches(const char* kernel) { return counters().emplace_back(kernel, 0).second; }

// The name of a kernel, or null after the last.
extern "C" __attribute__((visibility("default"))) const char* emulator_kernel(size_t number,
                                                                              int64_t* launches) {
  if (number >= counters().size()) return nullptr;
  *launches = counters()[number].second;
  return counters()[number].first;
}

uint64_t meet(const Collective& collective, Site site, uint64_t in0, uint64_t in1,
              const void* source, void* target) {
  const unsigned self = threadIdx.x;
  threads[self].waits_at = &collective;
  threads[self].site = site;
  operands[self] = {{in0, in1}, source, target, 0};
  return run_next_lane(&threads[self].stack_pointer, self / 32);
}

int sync_block(bool vote, Site site) { return meet(kSyncBlock, site, vote); }

void sync_warp(unsigned mask, Site site) { meet(~mask ? kPartialMask : kSyncWarp, site, 0); }

uint32_t warp_or(unsigned mask, uint32_t bits, Site site) {
  return meet(~mask ? kPartialMask : kVote, site, bits);
}

uint64_t shuffle(unsigned mask, uint64_t value, int source_lane, Site site) {
  return meet(~mask ? kPartialMask : kShuffle, site, value, source_lane);
}

Bytes16 copy_async(Bytes16* to, Bytes16 value) {
  Copies& mine = copies[threadIdx.x];
  mine.in_flight.push_back({to, value, mine.open_group});
  const uint64_t garbage = 0x0101010101010101u * garbage_byte();
  return {garbage, garbage};
}

void commit_copies() { ++copies[threadIdx.x].open_group; }

void wait_copies(int pending) {
  auto& [in_flight, open_group] = copies[threadIdx.x];
  while (!in_flight.empty() && in_flight.front().group < open_group - pending) {
    *in_flight.front().to = in_flight.front().value;
    in_flight.pop_front();
  }
}

}  // namespace emulator
