// However threads divide the batches and interleave, each task is done once.
#include "backends/cpu/sharing.h"

#include <gtest/gtest.h>

#include <thread>

#include "kernels/host.h"

namespace rlguard::test {
namespace {

using cpu::Batches;
using cpu::Direction;
using cpu::Tasks;

std::vector<int64_t> order_of(const Tasks& tasks) {
  std::vector<int64_t> order;
  tasks.take([&](int64_t task) { order.push_back(task); });
  return order;
}

TEST(Sharing, AThreadDoesItsOwnRangeAndThenMeetsTheOthers) {
  Batches rising(6), falling(6);
  EXPECT_EQ(order_of({rising, Direction::kRising, 2, 4}), (std::vector<int64_t>{2, 3, 1, 0, 5, 4}));
  EXPECT_EQ(order_of({falling, Direction::kFalling, 2, 4}),
            (std::vector<int64_t>{3, 2, 4, 5, 0, 1}));
}

TEST(Sharing, EachTaskIsDoneOnce) {
  for (const int64_t count : {0, 1, 2, 127, 128, 129, 255, 256, 1000}) {
    for (const Direction direction : {Direction::kRising, Direction::kFalling}) {
      std::vector<std::atomic<int>> done(count);
      const auto work = [&](const Tasks& tasks) {
        tasks.take([&](int64_t task) { ++done[task]; });
      };
      HostServices services;
      cpu::share_out(services, count, false, direction, work);
      cpu::share_out(services, count, true, direction, work);

      constexpr int kThreads = 3;
      Batches batches(count);
      std::vector<std::thread> threads;
      threads.reserve(kThreads);
      for (int k = 0; k < kThreads; ++k) {
        threads.emplace_back(work, Tasks{batches, direction, batches.count() * k / kThreads,
                                         batches.count() * (k + 1) / kThreads});
      }
      for (std::thread& thread : threads) thread.join();
      EXPECT_EQ(std::count(done.begin(), done.end(), 3), count);
    }
  }
}

}  // namespace
}  // namespace rlguard::test
