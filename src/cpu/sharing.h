// Shares out tasks of unequal length: each thread takes a few at a time, as it becomes free.
#pragma once

#include <algorithm>
#include <atomic>

#include "kernels/backend.h"

namespace rlguard::cpu {

class Tasks {
 public:
  explicit Tasks(int64_t count) : count_(count), batch_(count / 128 + 1) {}

  /// Calls `body(task)` until none is left.
  template <class Body>
  void take(Body body) {
    for (int64_t first = taken_.fetch_add(batch_); first < count_;
         first = taken_.fetch_add(batch_)) {
      for (int64_t task = first; task < std::min(first + batch_, count_); ++task) body(task);
    }
  }

 private:
  int64_t count_, batch_;
  std::atomic<int64_t> taken_ = 0;
};

/// Calls `work(tasks)` on each thread, or on this one alone unless `parallel`.
template <class Work>
void share_out(kernels::Services& services, int64_t count, bool parallel, Work work) {
  Tasks tasks(count);
  if (!parallel || count < 2) return work(tasks);
  services.parallel_for(count, [&](int64_t /*begin*/, int64_t /*end*/) { work(tasks); });
}

}  // namespace rlguard::cpu
