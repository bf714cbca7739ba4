// The options that no row of the table sets give the right answer too.
#include "laws/harness.h"

namespace rlguard::test {
namespace {

using Variation = LawTest;
INSTANTIATE_TEST_SUITE_P(Laws, Variation,
                         testing::Combine(testing::ValuesIn(operations_where(always, variations())),
                                          testing::ValuesIn(subjects())),
                         law_name);

TEST_P(Variation, IsRightOnCleanInput) {
  EXPECT_TRUE(is_right(call_of({21, 37})));
  EXPECT_TRUE(is_right(call_of({3, 2500}, at::kBFloat16)));
  Call unmasked = call_of({19, 5}, at::kDouble);
  unmasked.mask.reset();
  EXPECT_TRUE(is_right(unmasked));
}

TEST_P(Variation, IsRightUnderEachPolicy) {
  for (const std::string& policy : returning_policies()) {
    Call call = call_of({7, 37});
    call.policy = policy;
    plant(operation(), call, 0, 2, 5, kNan);
    plant(operation(), call, call.data.size() - 1, 6, 30, -kInf);
    EXPECT_TRUE(is_right(call));
  }
}

}  // namespace
}  // namespace rlguard::test
