// More than 2^31 elements, which no 32-bit count or offset survives.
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

}  // namespace
}  // namespace rlguard::test
