// The C++ API on c10d's Gloo back end. Torch's wheels lack the headers to make such a group, so the
// processes of tests/python/test_ranks.py make one, and load this.
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "rlguard/rlguard.h"
#include "support/tensors.h"

namespace rlguard::test {
namespace {

constexpr int64_t kFaultyRank = 1;
const char* group_name = nullptr;

void play_rank(const Group& group) {
  const at::Tensor x = normal({group.size(), 50}, 1), mask = x.gt(-1);
  mask[0].fill_(false);
  const at::Tensor own = x[group.rank()];
  EXPECT_TRUE(whiten(own, mask[group.rank()], {.group = group})
                  .value.allclose(whiten(x, mask).value[group.rank()]));
  Stats stats = masked_stats(own, mask[group.rank()]);
  merge_across({&stats}, group);
  EXPECT_TRUE(stats.var.allclose(masked_stats(x, mask).var));

  const at::Tensor weight = leaf(own);
  Sentinel sentinel({{"weight", weight}}, {.mode = "raise", .group = group});
  for (uint64_t step = 0; step < 40; ++step) {
    weight.mutable_grad() = normal({50}, step * 10 + group.rank());
    EXPECT_TRUE(sentinel.check().ok.item<bool>());
  }
  if (group.rank() == kFaultyRank) weight.grad()[7].fill_(1e4);
  EXPECT_TRUE(contains(message_of<FaultError>([&] { sentinel.check(); }),
                       "fault at step 40 on rank 1: weight.grad[7] is 10000"));

  Monitor monitor({.group = group});
  if (group.rank() == kFaultyRank) monitor.record("rewards", screen({from_values({kNan})}).health);
  EXPECT_TRUE(contains(message_of<FaultError>([&] { monitor.step(); }), "is nan on rank 1"));
}

TEST(Gloo, AProcessGroupServes) { play_rank(c10d::resolve_process_group(group_name)); }

TEST(Gloo, SoDoesABareBackEnd) {
  play_rank(c10d::resolve_process_group(group_name)->getBackend(at::kCPU));
}

}  // namespace
}  // namespace rlguard::test

/// Gives the number of tests that passed.
extern "C" int run_on_group(const char* name) {
  rlguard::test::group_name = name;
  testing::InitGoogleTest();
  return RUN_ALL_TESTS() == 0 ? testing::UnitTest::GetInstance()->successful_test_count() : 0;
}
