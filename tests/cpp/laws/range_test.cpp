// Finite in, finite out: from subnormals to the largest value, an answer is right, or saturated
// and counted.
#include <algorithm>
#include <random>

#include "laws/harness.h"

namespace rlguard::test {
namespace {

// Seeded values of one dtype. It uses no standard distribution, as their results are not portable.
class Draws {
 public:
  Draws(at::ScalarType dtype, int trial, uint64_t seed)
      : limits_(limits_of(dtype)), trial_(trial), random_(seed) {}

  const Limits& limits() const { return limits_; }
  int below(int limit) { return static_cast<int>(random_() % limit); }

  /// Of either sign, with a magnitude in [2^exponent, 2^(exponent + 1)).
  double at_exponent(int exponent) {
    const double fraction = 1 + std::ldexp(static_cast<double>(random_() >> 12), -52);
    return std::ldexp(below(2) == 0 ? fraction : -fraction, exponent);
  }

  int any_exponent() { return lowest() + below(highest() - lowest() + 1); }

  /// The first trials visit the ends of the range and the places where a square leaves it.
  int chosen_exponent() {
    const int least_normal = lowest() - std::ilogb(limits_.epsilon);
    const int edges[] = {highest(), lowest() + 4, highest() / 2, least_normal / 2 - 2,
                         least_normal};
    return trial_ < std::ssize(edges) ? edges[trial_] : any_exponent();
  }

 private:
  int lowest() const { return std::ilogb(limits_.smallest); }
  int highest() const { return std::ilogb(limits_.largest); }

  Limits limits_;
  int trial_;
  std::mt19937_64 random_;
};

using Regime = void (*)(Draws&, Values&);

void any_magnitudes(Draws& draws, Values& values) {
  for (double& value : values) value = draws.at_exponent(draws.any_exponent());
}

void one_magnitude(Draws& draws, Values& values) {
  const int exponent = draws.chosen_exponent();
  for (double& value : values) value = draws.at_exponent(exponent - draws.below(3));
}

void large_offset(Draws& draws, Values& values) {
  const int exponent = draws.chosen_exponent();
  const double offset = draws.at_exponent(exponent);
  const double ulp =
      std::max(std::ldexp(draws.limits().epsilon, exponent), draws.limits().smallest);
  const int steps = 2 << (3 * draws.below(3));
  for (double& value : values) value = offset - std::copysign(ulp * draws.below(steps), offset);
}

// Some outliers come first, where a kernel might take one as its origin.
void one_outlier(Draws& draws, Values& values) {
  const int exponent = draws.chosen_exponent();
  const double crowd = draws.at_exponent(exponent - 4 - draws.below(30));
  for (double& value : values) value = crowd + crowd * draws.at_exponent(-7);
  const int where = draws.below(2) == 0 ? 0 : draws.below(static_cast<int>(values.size()));
  values[where] = draws.at_exponent(exponent);
}

void equal_values(Draws& draws, Values& values) {
  std::ranges::fill(values, draws.at_exponent(draws.chosen_exponent()));
}

void extremes(Draws& draws, Values& values) {
  const Limits& limits = draws.limits();
  const double choices[] = {limits.largest, limits.largest, limits.smallest, 0, 1};
  for (double& value : values) value = choices[draws.below(5)] * (draws.below(2) == 0 ? 1 : -1);
}

class Range : public LawTest {
 protected:
  void expect_right_in(Regime regime) {
    const Shape shapes[] = {{3, 5}, {2, 19}, {1, 2}, {5, 3}, {3, 70}, {1, 4500}, {2, 2}};
    uint64_t seed = 0;
    for (const at::ScalarType dtype : kFloatingTypes) {
      const bool reduced = c10::isReducedFloatingType(dtype);
      const int trials = subject().slow ? (reduced ? 1 : 2) : (reduced ? 3 : 10);
      for (int trial = 0; trial < trials; ++trial) {
        Draws draws(dtype, trial, ++seed);
        Call call = call_of(shapes[seed % std::size(shapes)], dtype);
        if (seed % 3 == 0) call.mask.reset();
        for (size_t a = 0; a < call.data.size(); ++a) {
          // Leaving some arguments ordinary reaches a formula's inside, and not just its clamps.
          if (call.data.size() > 1 && draws.below(3) == 0) continue;
          Values values(call.data[a].numel());
          regime(draws, values);
          const double largest = draws.limits().largest;
          call.data[a].copy_(from_values(values, at::kDouble)
                                 .clamp_(-largest, largest)
                                 .view(call.data[a].sizes()));
        }
        EXPECT_TRUE(is_right(call)) << "\nfrom seed " << seed;
      }
    }
  }
};
RLGUARD_FOR_OPERATIONS(Range, always);

TEST_P(Range, AnyMagnitudes) { expect_right_in(any_magnitudes); }
TEST_P(Range, OneMagnitude) { expect_right_in(one_magnitude); }
TEST_P(Range, LargeOffsetAndTinySpread) { expect_right_in(large_offset); }
TEST_P(Range, OneOutlier) { expect_right_in(one_outlier); }
TEST_P(Range, EqualValues) { expect_right_in(equal_values); }
TEST_P(Range, Extremes) { expect_right_in(extremes); }

}  // namespace
}  // namespace rlguard::test
