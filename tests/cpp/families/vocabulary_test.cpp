// Log-probs, entropy and divergences, where the law suite has nothing to say.
#include "rlguard/vocabulary.h"

#include <ATen/ops/from_blob.h>
#include <sys/mman.h>
#include <torch/csrc/autograd/autograd.h>

#include "rlguard/losses.h"
#include "support/fixture.h"

namespace rlguard::test {
namespace {

using torch::autograd::grad;

// The expected values have seven decimals.
constexpr double kSevenDecimals = 3e-6;

double distance(const at::Tensor& actual, const at::Tensor& expected) {
  return actual.cpu().to(at::kDouble).sub(expected).abs().max().item<double>();
}

class Vocabulary : public SubjectTest {
 protected:
  at::Tensor ids(const Values& tokens) const { return vec(tokens, at::kLong); }
};
RLGUARD_ON_EVERY_SUBJECT(Vocabulary);

TEST_P(Vocabulary, ABannedTokenLeavesTheEntropyFinite) {
  for (const double ban : {-kInf, -kFloatMax}) {
    const at::Tensor logits = leaf(mat({{1, ban, -0.5}}));
    const TokenLogProbs out = token_log_probs(logits, ids({0}));
    EXPECT_TRUE(near(out.entropy, {0.4750516}));
    EXPECT_TRUE(near(grad({out.entropy}, {logits})[0], {-0.2237197, 0, 0.2237197}));
    EXPECT_EQ(counts_of(out.health), (Counts{.kept = 1, .used = 1}));
  }
}

TEST_P(Vocabulary, TheLowestValueIsABanAtAnyTemperature) {
  const at::Tensor logits = leaf(mat({{0, -kHalfMax, 0}, {0, -kHalfMax, 0}}, at::kHalf));
  const TokenLogProbs out = token_log_probs(logits, ids({0, 1}), {}, {.temperature = 1e6});
  EXPECT_TRUE(near(out.value, {-std::log(2), kNan}));
  EXPECT_TRUE(contains(out.health.str(), "tokens[1] is out of domain"));
}

TEST_P(Vocabulary, TiesSurviveAnyTemperature) {
  for (const double temperature : {1e-6, 1e-42, 1e-300, 1e300}) {
    const TokenLogProbs out =
        token_log_probs(mat({{10, 10}}), ids({0}), {}, {.temperature = temperature});
    EXPECT_TRUE(near(out.value, {-0.6931472})) << temperature;
    EXPECT_EQ(out.value.scalar_type(), at::kFloat);
  }
}

TEST_P(Vocabulary, HalfPrecisionKeepsASmallEntropy) {
  EXPECT_TRUE(near(token_log_probs(mat({{20, 15}}, at::kBFloat16), ids({0})).entropy, {0.0401796},
                   kSevenDecimals));
}

TEST_P(Vocabulary, AnIgnoredTokenIsPaddingAndAWildOneIsBad) {
  const at::Tensor logits = leaf(mat({{-3, -2, -4}}).repeat({6, 1}));
  const TokenLogProbs out = token_log_probs(logits, ids({1, -100, 3, -1, 0x1p32 + 1, -0x1p63}));
  EXPECT_TRUE(near(out.value, {-0.4076060, 0, kNan, kNan, kNan, kNan}));
  EXPECT_TRUE(equals(out.valid, {1, 0, 0, 0, 0, 0}));
  EXPECT_EQ(out.health.str(), "token_log_probs: tokens[2] is out of domain; 4 of 5 rows skipped");

  // The next call skips them too, without being handed `valid`.
  const Loss loss = aggregate(out.value, {}, {.reduction = "sum"});
  EXPECT_TRUE(near(loss.value, {-0.4076060}));
  EXPECT_TRUE(equals(grad({loss.value}, {logits})[0].slice(0, 1), Values(15, 0)));
}

TEST_P(Vocabulary, NarrowTokensAreNotTakenForTheIgnoredOne) {
  const at::Tensor logits = scalar(0).expand({1, 200});
  EXPECT_TRUE(near(token_log_probs(logits, vec({156}, at::kByte)).value, {-std::log(200)}));
  EXPECT_TRUE(equals(token_log_probs(logits, ids({7}), {}, {.ignore_index = 7}).value, {0}));
}

TEST_P(Vocabulary, MatchesFloat64AtTheSizeOfRealModels) {
  for (const int64_t size : {4, 151'936, 262'144}) {
    if (subject().slow && size > 200'000) continue;
    for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
      const at::Tensor whole = normal({2, subject().slow ? 2 : 3, size}, size).mul(3).to(dtype);
      const at::Tensor exact = leaf(whole.to(at::kDouble)), ours = leaf(place(whole));
      const at::Tensor tokens = whole.slice(1, 1).argmax(-1);
      const at::Tensor log_probs = exact.slice(1, 0, -1).div(0.75).log_softmax(-1);
      const at::Tensor value = log_probs.gather(-1, tokens.unsqueeze(-1)).squeeze(-1);
      const at::Tensor entropy = log_probs.exp().mul(log_probs).sum(-1).neg();

      const TokenLogProbs out =
          token_log_probs(ours.slice(1, 0, -1), place(tokens), {}, {.temperature = 0.75});
      EXPECT_LT(distance(out.value, value), kFloatBound * (1 + distance(value, value.mul(0))));
      EXPECT_LT(distance(out.entropy, entropy), kFloatBound * (1 + entropy.max().item<double>()));
      EXPECT_LT(distance(grad({out.value.add(out.entropy).sum()}, {ours})[0],
                         grad({value.add(entropy).sum()}, {exact})[0]),
                2 * kFloatBound + limits_of(dtype).epsilon);
    }
  }
}

TEST_P(Vocabulary, MaskedRowsAreNotRead) {
  if (!subject().backend || *subject().backend == nullptr)
    GTEST_SKIP() << "needs raw kernels on the host";
  constexpr int64_t kRowBytes = 1 << 16;
  void* memory = mmap(nullptr, 2 * kRowBytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_EQ(mprotect(memory, kRowBytes, PROT_NONE), 0);
  const at::Tensor logits = leaf(at::from_blob(memory, {2, kRowBytes / 4}, at::kFloat));
  const TokenLogProbs out = token_log_probs(logits, ids({0, 0}), vec({0, 1}));
  EXPECT_TRUE(near(out.entropy, {0, std::log(kRowBytes / 4)}));
  EXPECT_TRUE(equals(grad({out.value.sum()}, {logits})[0][0], Values(kRowBytes / 4, 0)));
  munmap(memory, 2 * kRowBytes);
}

at::Tensor total_in_place(const at::Tensor& logits) {
  const at::Tensor tokens = logits.new_zeros({logits.size(0)}, at::kLong);
  return token_log_probs(logits, tokens, {}, {.inplace_backward = true}).value.nansum();
}

TEST_P(Vocabulary, TheGradientCanTakeThePlaceOfTheLogits) {
  const at::Tensor logits = leaf(mat({{0, 0, 7}, {1, kNan, 7}})).clone();
  const at::Tensor other_reader = logits.square().sum();
  const at::Tensor sliced = logits.slice(1, 0, 2);
  EXPECT_TRUE(grad({total_in_place(sliced)}, {sliced})[0].is_alias_of(logits));
  EXPECT_TRUE(equals(logits, {0.5, -0.5, 7, 0, 0, 7}));
  EXPECT_TRUE(
      contains(message_of<c10::Error>([&] { other_reader.backward(); }), "modified by an inplace"));
}

TEST_P(Vocabulary, LogitsThatAreStillNeededAreNotOverwritten) {
  const at::Tensor parameter = leaf(vec({0, 0, 0, 0}));
  const auto expect_kept = [&](const at::Tensor& logits, bool retain_graph) {
    EXPECT_TRUE(equals(grad({total_in_place(logits)}, {logits}, {}, retain_graph)[0],
                       {0.5, -0.5, 0.5, -0.5}));
    EXPECT_TRUE(equals(logits, {0, 0, 0, 0}));
  };
  expect_kept(parameter.view({2, 2}), false);
  expect_kept(parameter.clone().view({2, 2}), true);
  expect_kept(parameter.clone().as_strided({2, 2}, {1, 1}), false);
}

TEST_P(Vocabulary, JensenShannonSurvivesUnderflowAndBans) {
  EXPECT_TRUE(near(categorical_js(vec({0, 2, -120}), vec({1, 0, -130})).value, {0.2081256}));
  EXPECT_TRUE(near(categorical_js(vec({0, -kInf}), vec({-kInf, 0})).value, {std::log(2)}));
}

TEST_P(Vocabulary, EqualRowsDoNotDivergeAndCloseOnesBarely) {
  const at::Tensor p = place(normal({3, 500}, 1).to(at::kFloat));
  EXPECT_TRUE(equals(categorical_kl(p, p).value, {0, 0, 0}));
  EXPECT_TRUE(equals(categorical_js(p, p).value, {0, 0, 0}));
  // Two equal logits moved apart by 2d.
  constexpr double kD = 0x1p-10;
  EXPECT_TRUE(near(categorical_kl(vec({0, 0}), vec({kD, -kD})).value, {kD * kD / 2}, 1e-3));
}

TEST_P(Vocabulary, TheRoundingOfANormalizerAddsNothingToKl) {
  // The sums of the two rows' weights lie on either side of a point halfway between two floats.
  constexpr double kRare = -14.689623832702637, kStep = 9 * 0x1p-20;
  const double kl = categorical_kl(vec({0, kRare}), vec({0, kRare + kStep})).value.item<double>();
  EXPECT_NEAR(kl, std::exp(kRare) * kStep * kStep / 2, 1e-18);
}

TEST_P(Vocabulary, AnInfiniteKlSaturates) {
  const at::Tensor p = leaf(mat({{0, -200}, {0, -kInf}})), q = leaf(mat({{0, -kInf}, {0, 0}}));
  const Guarded out = categorical_kl(p, q);
  EXPECT_TRUE(near(out.value, {kFloatMax, std::log(2)}));
  EXPECT_EQ(counts_of(out.health), (Counts{.kept = 2, .used = 2, .saturated = 1}));
  EXPECT_TRUE(near(grad({out.value}, {q}, {vec({1, 1})})[0], {0, 0, -0.5, 0.5}));
}

// At q = p, the Hessian of KL is the Fisher matrix diag(p) - p p', and that of JS a quarter of it.
TEST_P(Vocabulary, SecondDerivativesGiveFisherProducts) {
  const at::Tensor old = mat({{std::log(3), -kInf, 0}, {kNan, kInf, 0}, {0, kNan, 0}});
  for (const double share : {1.0, 0.25}) {
    for (const bool reversed : {false, true}) {
      const at::Tensor now = leaf(old);
      const at::Tensor p = reversed ? now : old, q = reversed ? old : now, mask = vec({1, 0, 1});
      const at::Tensor value =
          (share == 1 ? categorical_kl(p, q, mask) : categorical_js(p, q, mask)).value;
      const at::Tensor first = grad({value}, {now}, {vec({1, kNan, kNan})}, true, true)[0];
      const at::Tensor product = grad({first}, {now}, {mat({{4, 9, -4}}).expand({3, 3})})[0];
      EXPECT_TRUE(near(product, {1.5 * share, 0, -1.5 * share, 0, 0, 0, 0, 0, 0}));
    }
  }
}

}  // namespace
}  // namespace rlguard::test
