// Runs CUDA kernel source on the host, with its real launch geometry.
//
// Each CUDA thread is a fiber. Blocks run one after another, in a seeded order. Within a block, the
// warps take turns in a seeded order, each going as far as it can before the next barrier, which is
// the schedule that a missing barrier survives least. It says nothing of speed, of device math, or
// of races between blocks.
#pragma once

#include <cstdint>
#include <functional>

namespace emulator {

struct Index {
  unsigned x = 1;

  Index() = default;
  explicit Index(unsigned size) : x(size) {}
};

/// Of the running fiber.
extern Index thread_index, block_index, block_size, grid_size;

/// Throws std::logic_error if threads diverge at a shuffle or a barrier.
void launch(unsigned blocks, unsigned threads, void* stream, const std::function<void()>& kernel);

/// `line` tells barriers apart.
void barrier(int line);
/// The `bits` that `lane` of this warp passes to the same call.
uint64_t exchange(uint64_t bits, int lane, int line);
/// A bit for each lane of this warp that passes true.
unsigned ballot(bool vote, int line);

struct Settings {
  unsigned seed = 1;        ///< Advances with each launch.
  int removed_barrier = 0;  ///< The n-th barrier that each thread meets, from 1, does nothing.
};
extern Settings settings;

struct Counters {
  int64_t launches = 0;
  int64_t blocks = 0;
  void* last_stream = nullptr;
};
extern Counters counters;

}  // namespace emulator
