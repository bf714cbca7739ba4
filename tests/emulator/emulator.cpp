// Built without sanitizers, whose bookkeeping would not follow the jumps between stacks.
#include "emulator/emulator.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <vector>

namespace emulator {

Index thread_index, block_index, block_size, grid_size;
Settings settings;
Counters counters;

namespace {

constexpr unsigned kWarp = 32;
constexpr unsigned kMaxThreads = 1024;
constexpr size_t kStackBytes = size_t{256} * 1024;

enum class Stop : uint8_t { kShuffle, kBarrier, kDone };

using JumpBuffer = void* [5];

struct Fiber {
  std::unique_ptr<char[]> stack;
  JumpBuffer resume;
  Stop stop;
  int line;
  int barriers;
  int shuffles;
  /// Two, because a lane offers its next value before its neighbours have read the last.
  uint64_t offered[2];
};

std::array<Fiber, kMaxThreads> fibers;
JumpBuffer scheduler;
const std::function<void()>* running_kernel = nullptr;

// The builtins save three words, where swapcontext makes a system call: ten times the speed.
[[gnu::noinline]] void jump(JumpBuffer& to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void switch_to(JumpBuffer& from, JumpBuffer& to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void park(Stop stop, int line) {
  Fiber& fiber = fibers[thread_index.x];
  fiber.stop = stop;
  fiber.line = line;
  switch_to(fiber.resume, scheduler);
}

[[noreturn]] void fiber_main() {
  for (;;) {
    park(Stop::kDone, 0);
    (*running_kernel)();
  }
}

/// Gives a thread a fresh stack, parked before the kernel.
[[gnu::noinline]] void start(unsigned thread) {
  Fiber& fiber = fibers[thread];
  fiber.stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_flags = 0, .ss_size = kStackBytes};
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  thread_index.x = thread;
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

bool together(std::span<const Fiber> threads) {
  return std::ranges::all_of(threads, [&](const Fiber& fiber) {
    return fiber.stop == threads[0].stop && fiber.line == threads[0].line;
  });
}

/// Until the warp reaches a barrier or its end.
void run_warp(unsigned warp) {
  const auto lanes = std::span(fibers).subspan(size_t{warp} * kWarp, kWarp);
  do {
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      thread_index.x = warp * kWarp + lane;
      switch_to(scheduler, lanes[lane].resume);
    }
    if (!together(lanes)) throw std::logic_error("emulator: the lanes of a warp diverged");
  } while (lanes[0].stop == Stop::kShuffle);
}

std::vector<unsigned> shuffled(unsigned count, std::mt19937& random) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0U);
  std::ranges::shuffle(order, random);
  return order;
}

void run_block(unsigned threads, std::mt19937& random) {
  for (unsigned thread = 0; thread < threads; ++thread) {
    // One that is not done was abandoned by a launch that failed.
    if (!fibers[thread].stack || fibers[thread].stop != Stop::kDone) start(thread);
    fibers[thread].barriers = fibers[thread].shuffles = 0;
  }
  do {
    for (const unsigned warp : shuffled(threads / kWarp, random)) run_warp(warp);
    if (!together(std::span(fibers).first(threads))) {
      throw std::logic_error("emulator: the warps of a block diverged at a barrier");
    }
  } while (fibers[0].stop == Stop::kBarrier);
}

}  // namespace

void launch(unsigned blocks, unsigned threads, void* stream, const std::function<void()>& kernel) {
  if (blocks == 0 || threads == 0 || threads > kMaxThreads || threads % kWarp != 0) {
    throw std::logic_error("emulator: a launch needs at least one block of whole warps");
  }
  static std::mutex device;
  const std::scoped_lock lock(device);
  counters = {counters.launches + 1, counters.blocks + blocks, stream};
  running_kernel = &kernel;
  grid_size.x = blocks;
  block_size.x = threads;
  std::mt19937 random(settings.seed++);
  for (const unsigned block : shuffled(blocks, random)) {
    block_index.x = block;
    run_block(threads, random);
  }
}

void barrier(int line) {
  if (++fibers[thread_index.x].barriers != settings.removed_barrier) park(Stop::kBarrier, line);
}

uint64_t exchange(uint64_t bits, int lane, int line) {
  const unsigned thread = thread_index.x;
  const int turn = fibers[thread].shuffles++ % 2;
  fibers[thread].offered[turn] = bits;
  park(Stop::kShuffle, line);
  return fibers[thread / kWarp * kWarp + lane].offered[turn];
}

unsigned ballot(bool vote, int line) {
  exchange(vote ? 1 : 0, 0, line);
  const unsigned thread = thread_index.x;
  const int turn = (fibers[thread].shuffles - 1) % 2;
  unsigned votes = 0;
  for (unsigned lane = 0; lane < kWarp; ++lane) {
    votes |= fibers[thread / kWarp * kWarp + lane].offered[turn] << lane;
  }
  return votes;
}

}  // namespace emulator
