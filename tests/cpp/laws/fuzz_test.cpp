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

// Long contiguous rows take a kernel's widest loads, whatever their alignment and dtypes.
TEST_P(Fuzz, AnyCallOnLongRowsIsRight) {
  fuzz(operation().label(), 2, [&](Dice& dice, uint64_t seed) {
    const auto any_dtype = [&] {
      return dice.pick({at::kFloat, at::kFloat, at::kHalf, at::kBFloat16});
    };
    const auto displaced = [&](const at::Tensor& tensor) {
      return dice.one_in(2) ? tensor : with_gaps(tensor, dice.below(20), 1, dice.below(3));
    };
    const Shape shape{1 + dice.below(4), 512 + dice.below(dice.pick({600, 3000}))};
    Call call = call_of(shape, any_dtype());
    for (size_t a = 0; a < call.data.size(); ++a) {
      if (a > 0 && dice.one_in(4)) call.data[a] = call_of(shape, any_dtype()).data[a];
      if (dice.one_in(3)) dice.scramble(call.data[a], dice.pick({1, 10, 300}));
      call.data[a] = displaced(call.data[a]);
    }
    if (call.mask && dice.one_in(4)) call.mask.reset();
    if (call.mask) {
      if (dice.one_in(3)) call.mask->fill_(true);
      call.mask = displaced(call.mask->to(
          dice.pick({at::kBool, at::kBool, at::kLong, at::kFloat, at::kHalf, at::kByte})));
    }
    const std::vector<std::string> policies = returning_policies();
    call.policy = policies[dice.below(std::ssize(policies))];
    EXPECT_TRUE(is_right(call)) << "\nfrom seed " << seed;
  });
}

}  // namespace
}  // namespace rlguard::test
