// Shares out tasks of unequal length. A thread begins with the range that ATen's own loops would
// give it, since its caches may hold that part of the data. Then it helps the others.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>

#include "backends/common/backend.h"

namespace rlguard::cpu {

/// A pass that follows a rising one falls, so that it begins with what the caches still hold.
enum class Direction : uint8_t { kRising, kFalling };

/// All the tasks, in batches that one thread each can claim.
class Batches {
 public:
  explicit Batches(int64_t tasks) : tasks_(tasks), size_(tasks / kMost + 1) {}

  int64_t count() const { return (tasks_ + size_ - 1) / size_; }

  /// Calls `body(task)` for each task of a batch, unless another thread has claimed it.
  template <class Body>
  void claim(int64_t batch, Body& body) {
    // A load leaves the cache line shared.
    if (claimed_[batch].load() || claimed_[batch].exchange(true)) return;
    for (int64_t task = batch * size_; task < std::min((batch + 1) * size_, tasks_); ++task)
      body(task);
  }

 private:
  static constexpr int64_t kMost = 128;

  int64_t tasks_, size_;
  std::array<std::atomic<bool>, kMost> claimed_{};
};

/// One thread's way through the batches, of which `begin` to `end` are its own.
struct Tasks {
  Batches& batches;
  Direction direction;
  int64_t begin, end;

  /// Calls `body(task)` until none is left.
  template <class Body>
  void take(Body body) const {
    const int64_t count = batches.count();
    const int64_t step = direction == Direction::kRising ? 1 : -1;
    const int64_t first = direction == Direction::kRising ? begin : end - 1;
    for (int64_t i = 0; i < end - begin; ++i) batches.claim(first + i * step, body);
    // The other way round, which meets each owner at the end that it would reach last.
    for (int64_t i = 1; i <= count - (end - begin); ++i)
      batches.claim((first - i * step + count) % count, body);
  }
};

/// Calls `work(tasks)` on each thread, or on this one alone unless `parallel`.
template <class Work>
void share_out(kernels::Services& services, int64_t count, bool parallel, Direction direction,
               Work work) {
  Batches batches(count);
  const auto share = [&](int64_t begin, int64_t end) {
    work(Tasks{batches, direction, begin, end});
  };
  if (!parallel || count < 2) return share(0, batches.count());
  services.parallel_for(batches.count(), share);
}

}  // namespace rlguard::cpu
