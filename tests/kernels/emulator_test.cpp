// The emulator is only proof if it catches faults. These plant some in the real kernels.
#include "emulator/emulator.h"

#include <gtest/gtest.h>

#include <numeric>

#include "kernels/host.h"
#include "rlguard/math/formulas/statistics/statistics.h"

namespace rlguard::test {
namespace {

using kernels::DType;

/// The mean of 0, 1, 2, ... from the CUDA kernels, which are told that there are `length` values.
float mean_of_ramp(int64_t count, int64_t length) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), 0.0F);
  std::vector<float> mean(1);
  const math::Mean::Params params;
  auto launch = one_row<math::Mean>(length, params);
  launch.pooled = true;
  launch.inputs[0] = operand(values, DType::kFloat32);
  launch.row_outputs[0] = operand(mean, DType::kFloat32);
  run(*kernels::cuda_backend(), launch);
  return mean[0];
}

class Emulator : public testing::Test {
 protected:
  void TearDown() override { emulator::settings = {}; }
};

constexpr int64_t kCount = 40001;
constexpr float kMean = 20000;

TEST_F(Emulator, GivesOneAnswerInEveryOrderOfBlocksAndWarps) {
  for (unsigned seed = 0; seed < 8; ++seed) {
    emulator::settings.seed = seed;
    const emulator::Counters before = emulator::counters;
    EXPECT_EQ(mean_of_ramp(kCount, kCount), kMean);
    EXPECT_GT(emulator::counters.blocks - before.blocks, 3);
  }
}

TEST_F(Emulator, CatchesARemovedBarrier) {
  emulator::settings.removed_barrier = 2;  // After which a team merges its warps' records.
  EXPECT_NE(mean_of_ramp(kCount, kCount), kMean);
}

TEST_F(Emulator, CatchesAReadPastTheEnd) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(mean_of_ramp(kCount, kCount + 1), "heap-buffer-overflow");
}

TEST_F(Emulator, CatchesADivergentShuffleOrBarrier) {
  const auto shuffle_in_half_a_warp = [] {
    if (emulator::thread_index.x < 16) emulator::exchange(0, 0, __LINE__);
  };
  const auto barrier_in_one_warp = [] {
    if (emulator::thread_index.x < 32) emulator::barrier(__LINE__);
  };
  EXPECT_THROW(emulator::launch(1, 64, nullptr, shuffle_in_half_a_warp), std::logic_error);
  EXPECT_THROW(emulator::launch(1, 64, nullptr, barrier_in_one_warp), std::logic_error);
  EXPECT_EQ(mean_of_ramp(kCount, kCount), kMean);
}

TEST_F(Emulator, SeesKernelsLaunchedOnTheCallersStream) {
  emulator::counters = {};
  mean_of_ramp(1, 1);
  EXPECT_NE(emulator::counters.last_stream, nullptr);
}

}  // namespace
}  // namespace rlguard::test
