// The scan of many tensors, and gradient clipping.
#include "rlguard/gradients.h"

#include <ATen/Parallel.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "support/fixture.h"

namespace rlguard::test {
namespace {

struct Expected {
  double peak = 0, peak_index = 0, runner_up = 0, nonzero = 0, nan = 0, pos_inf = 0, neg_inf = 0;
  long double squares = 0;  // Its range holds the square of any float64.

  explicit Expected(const Values& values) {
    for (size_t i = 0; i < values.size(); ++i) {
      const double x = values[i], size = std::abs(x);
      if (!std::isfinite(x)) {
        ++(std::isnan(x) ? nan : x > 0 ? pos_inf : neg_inf);
        continue;
      }
      squares += static_cast<long double>(x) * x;
      nonzero += x != 0 ? 1 : 0;
      if (size > peak) {
        runner_up = std::exchange(peak, size);
        peak_index = static_cast<double>(i);
      } else if (size > runner_up) {
        runner_up = size;
      }
    }
  }
};

void expect_right_scan(const std::vector<at::Tensor>& tensors) {
  const TensorScan scan = scan_tensors(tensors);
  long double total = 0;
  for (int64_t k = 0; k < std::ssize(tensors); ++k) {
    SCOPED_TRACE(c10::str("tensor ", k, ": ", tensors[k].toString(), tensors[k].sizes()));
    const Expected e(values_of(tensors[k]));
    // The sizes of nothing but bad values would read as those of a quiet gradient.
    const double lost = e.nonzero == 0 && e.nan + e.pos_inf + e.neg_inf > 0 ? kNan : 0;
    EXPECT_TRUE(equals(scan.peak[k], {e.peak + lost}));
    EXPECT_TRUE(equals(scan.peak_index[k], {e.peak_index}));
    EXPECT_TRUE(equals(scan.runner_up[k], {e.runner_up + lost}));
    EXPECT_TRUE(equals(scan.nonzero[k], {e.nonzero}));
    EXPECT_TRUE(equals(scan.nan[k], {e.nan}));
    EXPECT_TRUE(equals(scan.pos_inf[k], {e.pos_inf}));
    EXPECT_TRUE(equals(scan.neg_inf[k], {e.neg_inf}));
    EXPECT_TRUE(near(scan.norm[k], {static_cast<double>(std::sqrt(e.squares)) + lost},
                     tensors[k].scalar_type() == at::kDouble ? kDoubleBound : kFloatBound));
    total += e.squares;
  }
  EXPECT_TRUE(near(scan.total_norm, {static_cast<double>(std::sqrt(total))}));
}

at::Tensor with_gradient(const at::Tensor& gradient) {
  at::Tensor parameter =
      at::zeros(gradient.sizes(), gradient.options().layout(at::kStrided)).requires_grad_();
  parameter.mutable_grad() = gradient;
  return parameter;
}

using Gradients = SubjectTest;

TEST_P(Gradients, AScanIsRightAtAnyLengthDtypeAndAlignment) {
  std::vector<at::Tensor> tensors;
  for (const int64_t length : {0, 1, 2, 63, 64, 65, 4097, 140001}) {
    for (const at::ScalarType dtype : kFloatingTypes) {
      const at::Tensor values = normal({length + 1}, tensors.size()).to(dtype);
      tensors.push_back(place(values.narrow(0, length % 2, length)));
    }
  }
  expect_right_scan(tensors);
}

TEST_P(Gradients, ANormNeitherOverflowsNorUnderflows) {
  for (const at::ScalarType dtype : kFloatingTypes) {
    const Limits limits = limits_of(dtype);
    const double least = dtype == at::kDouble ? 1e-300 : limits.smallest,
                 most = std::min(limits.largest, 1e305);
    const at::Tensor draws = normal({9000}, 1).clamp(-4, 4).div(4);
    const at::Tensor outlier = draws.mul(1e-3);
    outlier[8000].fill_(-most);
    expect_right_scan({place(draws.mul(most).to(dtype)), place(draws.mul(8 * least).to(dtype)),
                       place(outlier.to(dtype))});
  }
  const TensorScan beyond = scan_tensors({vec({kDoubleMax, kDoubleMax}, at::kDouble)});
  EXPECT_TRUE(equals(beyond.total_norm, {kDoubleMax}));
  EXPECT_EQ(counts_of(beyond.health), (Counts{.kept = 2, .used = 2, .saturated = 1}));
}

TEST_P(Gradients, TheFirstOfEqualPeaksIsNamedInRowMajorOrder) {
  const at::Tensor x = at::zeros({300, 500});
  for (const auto& [row, column] : {std::pair{7, 499}, {8, 0}, {299, 3}})
    x[row][column].fill_(row == 7 ? -5 : 5);
  expect_right_scan({place(x), place(x.t()), place(x.slice(1, 1, 500, 2)), place(at::zeros({70})),
                     place(at::ones({}).expand({4, 5}))});
}

TEST_P(Gradients, BadValuesAreCountedAndTheFirstIsNamed) {
  for (const at::ScalarType dtype : kFloatingTypes) {
    const at::Tensor x = normal({3, 50000}, 2).to(dtype);
    x[2][49999].fill_(kNan);
    x[1][17].fill_(-kInf);
    x[1][9000].fill_(kInf);
    const std::vector<at::Tensor> tensors{vec({1, 2}), place(x), vec({kNan, kNan})};
    expect_right_scan(tensors);
    const Health health =
        scan_tensors({{"a", tensors[0]}, {"head weight", tensors[1]}, {"c", tensors[2]}}).health;
    EXPECT_EQ(health.str(), "scan_tensors: head_weight[1, 17] is -inf; 5 of 150004 elements bad");
    EXPECT_EQ(counts_of(health),
              (Counts{.kept = 150004, .used = 149999, .nan = 3, .pos_inf = 1, .neg_inf = 1}));
  }
}

TEST_P(Gradients, NothingButBadValuesHasNoNormUnlessSkipped) {
  const std::vector<at::Tensor> tensors{vec({0, 0}), vec({kInf, 0})};
  EXPECT_TRUE(equals(scan_tensors(tensors).norm, {0, kNan}));
  EXPECT_TRUE(equals(scan_tensors(tensors).total_norm, {kNan}));
  const TensorScan skipped = scan_tensors(tensors, {.on_nonfinite = "skip"});
  EXPECT_TRUE(equals(skipped.norm, {0, 0}));
  EXPECT_TRUE(equals(skipped.total_norm, {0}));
}

TEST_P(Gradients, ALongListKeepsItsOrder) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(170);
  for (int k = 0; k < 170; ++k) tensors.push_back(vec({k + 1.0, k == 165 ? kNan : -0.5}));
  expect_right_scan(tensors);
  EXPECT_TRUE(contains(scan_tensors(tensors).health.str(), "tensors[165][1] is nan"));
}

TEST_P(Gradients, AScanRepeatsOnAnyNumberOfThreads) {
  const at::Tensor x = place(normal({400000}, 3).to(at::kFloat));
  const int threads = at::get_num_threads();
  at::set_num_threads(1);
  const at::Tensor alone = scan_tensors({x}).norm;
  at::set_num_threads(3);
  EXPECT_TRUE(same_bits(scan_tensors({x}).norm, alone));
  at::set_num_threads(threads);
}

TEST_P(Gradients, ClippingSurvivesSquaresThatOverflow) {
  const at::Tensor parameter = with_gradient(vec({3e19, 4e19}));
  const Reduced norm = clip_grad_norm_({parameter}, 1);
  EXPECT_TRUE(near(norm.value, {5e19}));
  EXPECT_EQ(norm.value.scalar_type(), at::kFloat);
  EXPECT_TRUE(near(parameter.grad(), {0.6, 0.8}));
}

TEST_P(Gradients, ClippingIsRightWhenTheNormItselfDoesNotFit) {
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble}) {
    const double largest = limits_of(dtype).largest;
    const at::Tensor parameter = with_gradient(vec({largest, -largest, largest, largest}, dtype));
    const Reduced norm = clip_grad_norm_({parameter}, 1e-3);
    EXPECT_TRUE(equals(norm.value, {largest}));
    EXPECT_EQ(counts_of(norm.health).saturated, 1);
    EXPECT_TRUE(near(parameter.grad(), {5e-4, -5e-4, 5e-4, 5e-4}));
  }
}

TEST_P(Gradients, ClippingScalesEveryDtypeAndLayoutAlike) {
  std::vector<at::Tensor> parameters, before;
  for (const at::ScalarType dtype : kFloatingTypes) {
    const at::Tensor x = normal({70, 90}, parameters.size()).abs().add(1).to(dtype);
    for (const at::Tensor& gradient : {x.clone(), x.clone().t(), x.clone().slice(1, 0, 90, 3)}) {
      before.push_back(gradient.to(at::kDouble, false, true));
      parameters.push_back(with_gradient(place(gradient)));
    }
  }
  double squares = 0;
  for (const at::Tensor& x : before) squares += x.square().sum().item<double>();
  EXPECT_TRUE(near(clip_grad_norm_(parameters, 30).value, {std::sqrt(squares)}));
  for (size_t k = 0; k < parameters.size(); ++k) {
    EXPECT_TRUE(near(parameters[k].grad(), values_of(before[k].mul(30 / std::sqrt(squares))),
                     kFloatBound + limits_of(parameters[k].scalar_type()).epsilon));
  }
}

TEST_P(Gradients, ClippingChangesNothingBelowTheLimitOrWhenItPropagates) {
  for (const double last : {0.1, kNan, -kInf}) {
    const double first = std::isfinite(last) ? 0.3 : 300;
    const at::Tensor a = with_gradient(vec({first, -0.0})),
                     b = with_gradient(mat({{0.2}, {last}}, at::kHalf));
    const at::Tensor a_before = a.grad().clone(), b_before = b.grad().clone();
    const Reduced norm =
        clip_grad_norm_({{"a", a}, {"b", b}}, 1, {std::isfinite(last) ? "guard" : "propagate"});
    EXPECT_TRUE(same_bits(a.grad(), a_before));
    EXPECT_TRUE(same_bits(b.grad(), b_before));
    EXPECT_EQ(std::isnan(norm.value.item<double>()), !std::isfinite(last));
    EXPECT_TRUE(contains(norm.health.str(),
                         std::isfinite(last) ? "ok" : "clip_grad_norm_: b.grad[1, 0] is"));
  }
}

TEST_P(Gradients, ClippingLeavesNoGradientAfterABadValue) {
  for (const double bad : {kNan, -kInf}) {
    for (const at::ScalarType dtype : kFloatingTypes) {
      const at::Tensor a = with_gradient(vec({300, 4})),
                       b = with_gradient(place(normal({40'003}, 1).to(dtype)));
      b.grad()[40'002].fill_(bad);
      EXPECT_TRUE(equals(clip_grad_norm_({{"a", a}, {"b", b}}, 1).value, {kNan}));
      EXPECT_TRUE(equals(a.grad(), {0, 0}));
      EXPECT_TRUE(equals(b.grad(), Values(40'003, 0)));
    }
  }
  const std::vector<std::string> warnings = take_warnings();
  ASSERT_EQ(warnings.size(), 1);
  EXPECT_TRUE(contains(warnings[0], "clip_grad_norm_: b.grad[40002] is nan"));
}

TEST_P(Gradients, OneBadGradientAtEveryStepStopsTheRun) {
  set_max_bad_calls(4);
  const auto step = [&] {
    clip_grad_norm_({{"w", with_gradient(vec({1, 2, kInf, 3}))}}, 1);
    take_warnings();
  };
  for (int i = 0; i < 3; ++i) step();
  EXPECT_TRUE(contains(message_of<FaultError>(step), "clip_grad_norm_: w.grad[2] is inf"));
}

TEST_P(Gradients, ClippingCountsATiedParameterOnceAndAMissingGradientNever) {
  const at::Tensor tied = with_gradient(vec({3, 4})), unused = leaf(vec({1}));
  EXPECT_TRUE(near(clip_grad_norm_({tied, unused, tied}, 1).value, {5}));
  EXPECT_TRUE(near(tied.grad(), {0.6, 0.8}));
  EXPECT_TRUE(equals(clip_grad_norm_({unused}, 1).value, {0}));
  EXPECT_TRUE(equals(clip_grad_norm_({}, 1).value, {0}));
  EXPECT_TRUE(near(clip_grad_norm_({tied}, 0).value, {1}));
  EXPECT_TRUE(equals(tied.grad(), {0, 0}));
}

TEST_P(Gradients, AWrongCallChangesNothing) {
  const at::Tensor good = with_gradient(vec({3, 4}));
  EXPECT_EQ(message_of<c10::ValueError>([&] { clip_grad_norm_({good}, -1); }),
            "clip_grad_norm_: max_norm must be at least 0, but got -1");
  EXPECT_TRUE(contains(message_of<c10::ValueError>([&] {
                         clip_grad_norm_({good, with_gradient(scalar(1).expand({3}))}, 1);
                       }),
                       "parameters[1].grad must have memory of its own"));
  EXPECT_TRUE(contains(message_of<NonFiniteError>([&] {
                         clip_grad_norm_({good, with_gradient(vec({kNan}))}, 1,
                                         {.on_nonfinite = "raise"});
                       }),
                       "parameters[1].grad[0] is nan"));
  EXPECT_TRUE(contains(message_of<c10::TypeError>([&] { scan_tensors({vec({1}, at::kLong)}); }),
                       "tensors[0] must be a float16"));
  EXPECT_TRUE(equals(good.grad(), {3, 4}));
}

RLGUARD_ON_EVERY_SUBJECT(Gradients);

}  // namespace
}  // namespace rlguard::test
