// Each warp runs as far as it can before the next one starts, which is the worst order for a kernel
// that lacks a barrier. This file is never instrumented: it tells ThreadSanitizer that a block's
// barrier orders memory, and that nothing else does.
#include "threads.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <vector>

#include "mma.h"

extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
}

namespace emulator {
namespace {

constexpr unsigned kWarp = 32, kStackBytes = 256 << 10, kSwitchWithoutOrder = 1;
constexpr char kNan = ~0;  // in every format

enum class Waits { kForNothing, kForWarp, kForBlock, kForLaunch };

struct Copy {
  void* to;
  std::array<unsigned, 4> data;
  int group;
};

struct Fiber {
  void* jump[5];
  void* tsan;
  Waits waits;
  unsigned barriers;
  int groups;
  std::deque<Copy> copies;
};

struct {
  const Kernel* kernel;
  void** arguments;
  unsigned block, thread;
  std::vector<char> static_shared, dynamic_shared;  // of exact sizes, for AddressSanitizer
  char start, end, barriers[2];  // addresses that stand for an order, to ThreadSanitizer
} now;

// What the lanes of the running warp have brought to an instruction that they share.
struct {
  void (*execute)();
  Format format;
  Fragments lanes[kWarp];
  std::array<unsigned, 4 * kWarp> given, shared;
} warp;

Fiber scheduler;
std::deque<Fiber> fibers;

void acquire(char& order) { __tsan_acquire ? __tsan_acquire(&order) : void(); }
void release(char& order) { __tsan_release ? __tsan_release(&order) : void(); }
Fiber& me() { return fibers[now.thread]; }

[[gnu::noinline]] void jump(Fiber& to) { __builtin_longjmp(to.jump, 1); }

// Unlike swapcontext, this makes no system call.
[[gnu::noinline]] void switch_to(Fiber& from, Fiber& to) {
  if (__builtin_setjmp(from.jump)) return;
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.tsan, kSwitchWithoutOrder);
  jump(to);
}

void wait(Waits what) {
  me().waits = what;
  switch_to(me(), scheduler);
}

void live() {
  for (;;) {
    wait(Waits::kForLaunch);
    acquire(now.start);
    now.kernel->run(now.arguments);
    release(now.end);
  }
}

[[gnu::noinline]] void add_fiber() {
  now.thread = fibers.size();
  fibers.emplace_back().tsan = __tsan_create_fiber ? __tsan_create_fiber(0) : nullptr;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, live, 0);
  if (!__builtin_setjmp(scheduler.jump)) setcontext(&context);
}

// Runs a warp to a barrier of the block or to its end, and says which. Lanes must not differ.
Waits run_warp(unsigned first) {
  for (;;) {
    for (now.thread = first; now.thread < first + kWarp; ++now.thread) switch_to(scheduler, me());
    const Waits waits = fibers[first].waits;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      if (fibers[first + lane].waits != waits) return Waits::kForNothing;
    }
    if (waits != Waits::kForWarp) return waits;
    warp.execute();
  }
}

bool run_block(unsigned threads) {
  for (unsigned i = 0; i < threads; ++i) fibers[i].barriers = 0, fibers[i].copies.clear();
  for (;;) {
    const Waits waits = run_warp(0);
    for (unsigned first = kWarp; first < threads; first += kWarp) {
      if (run_warp(first) != waits) return false;
    }
    if (waits != Waits::kForBlock) return waits == Waits::kForLaunch;
  }
}

}  // namespace

bool run_grid(const Kernel& kernel, void** arguments, unsigned blocks, unsigned threads,
              unsigned shared_bytes, bool last_block_first) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  scheduler.tsan = __tsan_get_current_fiber ? __tsan_get_current_fiber() : nullptr;
  while (fibers.size() < threads) add_fiber();
  now.kernel = &kernel, now.arguments = arguments;
  now.static_shared = std::vector<char>(), now.dynamic_shared = std::vector<char>(shared_bytes);
  for (unsigned i = 0; i < blocks; ++i) {
    now.block = last_block_first ? blocks - 1 - i : i;
    for (auto* shared : {&now.static_shared, &now.dynamic_shared}) {
      std::fill(shared->begin(), shared->end(), kNan);
    }
    release(now.start);
    const bool finished = run_block(threads);
    acquire(now.end);
    if (!finished) return fibers.clear(), false;
  }
  return true;
}

unsigned thread() { return now.thread; }
unsigned block() { return now.block; }
void* dynamic_shared_memory() { return now.dynamic_shared.data(); }

void* static_shared_memory(unsigned bytes) {
  if (now.static_shared.empty()) now.static_shared.assign(bytes, kNan);
  if (now.static_shared.size() != bytes) std::abort();
  return now.static_shared.data();
}

void block_barrier() {
  // Two in turn, or a warp that has run on to the next barrier would seem ordered with the others.
  char& order = now.barriers[me().barriers++ % 2];
  release(order);
  wait(Waits::kForBlock);
  acquire(order);
}

void mma(Format format, float* sums, const unsigned* a, const unsigned* b) {
  warp.format = format;
  warp.lanes[now.thread % kWarp] = {sums, a, b};
  warp.execute = [] { emulated_mma(warp.format, warp.lanes); };
  wait(Waits::kForWarp);
}

const unsigned* share(const unsigned* words, int count) {
  for (int i = 0; i < count; ++i) warp.given[now.thread % kWarp * count + i] = words[i];
  // A lane runs on to its next instruction before its neighbour has read this one's.
  warp.execute = [] { warp.shared = warp.given; };
  wait(Waits::kForWarp);
  return warp.shared.data();
}

void defer_copy(void* to, const unsigned* data) {
  me().copies.push_back({to, {data[0], data[1], data[2], data[3]}, me().groups});
}

void end_group_of_copies() { ++me().groups; }

void* take_copy(int newest_groups_to_leave, unsigned* data) {
  auto& copies = me().copies;
  if (copies.empty() || copies.front().group >= me().groups - newest_groups_to_leave)
    return nullptr;
  const Copy copy = copies.front();
  copies.pop_front();
  for (int i = 0; i < 4; ++i) data[i] = copy.data[i];
  return copy.to;
}

}  // namespace emulator
