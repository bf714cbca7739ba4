// More than 2^31 elements, which no 32-bit count or offset survives.
#include <ATen/ops/arange.h>
#include <torch/csrc/autograd/autograd.h>

#include "rlguard/rlguard.h"
#include "support/fixture.h"

namespace rlguard::test {
namespace {

constexpr int64_t kRows = 14'200;
constexpr int64_t kVocabulary = 151'936;
constexpr int64_t kElements = kRows * kVocabulary;
static_assert(kElements > int64_t{1} << 31);

// The best CPU kernels, and devices. The portable back end's temporaries would not fit in memory.
std::vector<Subject> fast_subjects() {
  std::vector<Subject> all = subjects();
  all.erase(std::remove_if(all.begin() + 1, all.end(),
                           [](const Subject& subject) { return subject.device.is_cpu(); }),
            all.end());
  return all;
}

using Huge = SubjectTest;
INSTANTIATE_TEST_SUITE_P(, Huge, testing::ValuesIn(fast_subjects()), subject_name);

TEST_P(Huge, CountsOffsetsAndIndicesAreWideEnough) {
  const at::Tensor logits = scalar(1, at::kBFloat16).new_ones({kRows, kVocabulary});
  logits[-2][-1].fill_(3);
  logits[-1][-2].fill_(kNan);

  const Stats stats = masked_stats(logits);
  EXPECT_EQ(stats.count.item<int64_t>(), kElements - 1);
  EXPECT_TRUE(near(stats.sum, {kElements + 1}));
  EXPECT_TRUE(near(stats.var, {4.0 / kElements}));
  EXPECT_TRUE(equals(stats.max, {3}));
  EXPECT_EQ(stats.health.str(),
            "masked_stats: x[14199, 151934] is nan; 1 of 2157491200 kept positions skipped");

  const Guarded out = apply_temperature_(logits, 0.5);
  EXPECT_TRUE(equals(logits.slice(0, -2).slice(1, -2), {2, 6, -kInf, 2}));
  EXPECT_TRUE(equals(logits.select(1, 0), Values(kRows, 2)));
  EXPECT_TRUE(contains(out.health.str(), "logits[14199, 151934] is nan"));
}

TEST_P(Huge, EveryRowOfLogitsIsScoredAndSampled) {
  // Row r has one logit that holds half of the mass, at token r.
  const at::Tensor tokens = at::arange(kRows, scalar(0, at::kLong).options());
  const at::Tensor logits = scalar(0, at::kHalf).new_zeros({kRows, kVocabulary});
  logits.diagonal().fill_(12);
  logits[-1][-2].fill_(kNan);
  const double sum = std::exp(12) + kVocabulary - 1;
  const auto all_but_last = [](double usual, double last) {
    Values values(kRows, usual);
    values.back() = last;
    return values;
  };

  const Sampled drawn = sample(logits, {.min_p = 0.5, .fallback_token = kRows - 1});
  EXPECT_TRUE(same_bits(drawn.value, tokens));
  EXPECT_TRUE(equals(drawn.log_prob, all_but_last(0, kNan)));

  const TokenLogProbs out = token_log_probs(logits.requires_grad_(), tokens);
  EXPECT_TRUE(near(out.value, all_but_last(12 - std::log(sum), kNan), 2 * kFloatBound));
  EXPECT_TRUE(contains(out.health.str(), "logits[14199, 151934] is nan"));
  const at::Tensor gradient =
      torch::autograd::grad({out.value}, {logits}, {scalar(1024).expand({kRows})})[0];
  EXPECT_TRUE(near(gradient.diagonal(), all_but_last(1024 * (kVocabulary - 1) / sum, 0), 1e-3));
  EXPECT_TRUE(near(gradient.select(1, -1), all_but_last(-1024 / sum, 0), 1e-3));
}

}  // namespace
}  // namespace rlguard::test
