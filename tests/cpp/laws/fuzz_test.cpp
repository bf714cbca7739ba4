// Random shapes, dtypes, strides, masks, policies and bit patterns give the right answer.
#include "laws/harness.h"
#include "laws/layouts.h"
#include "support/dice.h"

namespace rlguard::test {
namespace {

using Fuzz = LawTest;

std::vector<const Operation*> with_every_option() {
  std::vector<const Operation*> all = operations_where(always);
  std::ranges::copy(operations_where(always, variations()), std::back_inserter(all));
  return all;
}
INSTANTIATE_TEST_SUITE_P(Laws, Fuzz,
                         testing::Combine(testing::ValuesIn(with_every_option()),
                                          testing::ValuesIn(subjects())),
                         law_name);

Shape any_shape(Dice& dice) {
  Shape shape(2 + dice.below(2));
  for (int64_t& size : shape) size = 1 + dice.below(5);
  shape[dice.below(std::ssize(shape))] = 1 + dice.below(dice.pick({8, 70, 70, 300, 1200}));
  return shape;
}

TEST_P(Fuzz, AnyCallIsRight) {
  fuzz(operation().label(), 3, [&](Dice& dice, uint64_t seed) {
    Call call = call_of(any_shape(dice), dice.pick({at::kFloat, at::kFloat, at::kFloat, at::kHalf,
                                                    at::kBFloat16, at::kDouble}));
    for (const at::Tensor& data : call.data) {
      if (dice.one_in(2)) dice.scramble(data, dice.pick({1, 10, 300}));
    }
    if (call.mask && dice.one_in(3)) call.mask.reset();
    if (call.mask) {
      dice.scramble(*call.mask, dice.pick({1, 1000}));
      call.mask = call.mask->to(dice.pick({at::kBool, at::kBool, at::kLong, at::kHalf}));
    }
    const std::vector<std::string> policies = returning_policies();
    call.policy = policies[dice.below(std::ssize(policies))];
    const int64_t layout = dice.below(100), step = dice.below(7);
    EXPECT_TRUE(is_right(dice.one_in(2) ? call : laid_out(call, layout, step)))
        << "\nfrom seed " << seed;
  });
}

}  // namespace
}  // namespace rlguard::test
