// Log-probs over a support, the sampler's kept set, and the KL over a teacher's listed tokens.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/autograd.h>

#include "rlguard/vocabulary.h"
#include "support/fixture.h"

namespace rlguard::test {
namespace {

class Supports : public SubjectTest {
 protected:
  using Results = std::vector<at::Tensor>;

  static testing::AssertionResult are_close(const Results& actual, const Results& expected) {
    for (size_t k = 0; k < expected.size(); ++k) {
      const at::Tensor wanted = expected[k].cpu().to(at::kDouble);
      const auto error = actual[k].cpu().sub(wanted).abs().max().item<double>();
      if (!(error <= 4 * kFloatBound * (1 + wanted.abs().max().item<double>())))
        return testing::AssertionFailure() << "result " << k << " is off by " << error;
    }
    return testing::AssertionSuccess();
  }

  static Results with_gradients(const at::Tensor& value, const at::Tensor& entropy,
                                const Results& leaves) {
    Results results = torch::autograd::grad({(value * 2 + entropy).sum()}, leaves);
    results.insert(results.end(), {value, entropy});
    return results;
  }

  /// Unsorted, with padding and with repeats; the first of each row is its token.
  at::Tensor ids(int64_t vocabulary) const {
    const auto last = static_cast<double>(vocabulary - 1);
    return mat({{3, last, 0, -1, 3}, {last, -1, -1, -1, -1}, {1, 6, 5, 2, 4}}, at::kLong);
  }
  at::Tensor flags(int64_t vocabulary) const {
    return place(at::arange(vocabulary, at::kLong)).eq(ids(vocabulary).unsqueeze(2)).any(1);
  }

  Results naive(const at::Tensor& logits, const Results& leaves) const {
    const at::Tensor keeps = flags(logits.size(1));
    const at::Tensor capped = logits.to(at::kDouble).mul(1.5).div(4).tanh().mul(4).div(0.7);
    const at::Tensor all = capped.masked_fill(~keeps, -kInf).log_softmax(1);
    return with_gradients(all.gather(1, ids(logits.size(1)).slice(1, 0, 1)).squeeze(1),
                          (all.exp() * all.masked_fill(~keeps, 0)).sum(1).neg(), leaves);
  }

  template <class Options>
  std::vector<Options> each_form(Options options, int64_t vocabulary) const {
    options.temperature = 0.7;
    options.softcap = 4;
    options.logit_scale = 1.5;
    std::vector<Options> forms(3, options);
    const at::Tensor listed = ids(vocabulary);
    forms[0].support = flags(vocabulary);
    forms[1].support = listed.to(at::kInt);
    forms[2].support = listed.masked_select(listed.ge(0));
    forms[2].support_offsets = from_values({0, 4, 5, 10}, at::kLong);
    return forms;
  }
};
RLGUARD_ON_EVERY_SUBJECT(Supports);

TEST_P(Supports, GiveAnUnchangedPolicyTheRatioOne) {
  const at::Tensor logits = vec({0.5, 0.3, 0.2}).log();
  const TokenLogProbs out =
      token_log_probs(logits, scalar(0, at::kLong), {}, {.support = vec({0, 1}, at::kLong)});
  EXPECT_TRUE(near(out.value.exp(), {0.625}));
}

TEST_P(Supports, InEachFormEqualTheMaskedFormulaAndReadNothingElse) {
  for (const int64_t vocabulary : {7, 3001}) {
    const at::Tensor clean = leaf(place(normal({3, vocabulary}, 1).mul(3).to(at::kFloat)));
    const at::Tensor logits = leaf(clean.masked_fill(~flags(vocabulary), kNan));
    for (const TokenLogProbsOptions& options : each_form(TokenLogProbsOptions{}, vocabulary)) {
      const TokenLogProbs out = token_log_probs(logits, ids(vocabulary).select(1, 0), {}, options);
      EXPECT_TRUE(
          are_close(with_gradients(out.value, out.entropy, {logits}), naive(clean, {clean})));
      EXPECT_EQ(counts_of(out.health), (Counts{.kept = 3, .used = 3}));
    }
  }
}

TEST_P(Supports, ServeTheLinearForm) {
  Results layer{normal({3, 8}, 1), normal({40, 8}, 2), normal({40}, 3)};
  for (at::Tensor& x : layer) x = leaf(place(x.div(2).to(at::kFloat)));
  const LinearTokenLogProbsOptions shared{.bias = layer[2], .chunk_size = 2};
  for (const LinearTokenLogProbsOptions& options : each_form(shared, 40)) {
    const TokenLogProbs out =
        linear_token_log_probs(layer[0], layer[1], ids(40).select(1, 0), {}, options);
    EXPECT_TRUE(are_close(with_gradients(out.value, out.entropy, layer),
                          naive(layer[0].mm(layer[1].t()) + layer[2], layer)));
  }
}

TEST_P(Supports, NameEachFaultInTheCallersTerms) {
  const at::Tensor logits = mat({{1, 2, 3, 4}, {1, 2, kNan, 4}});
  const auto report = [&](const at::Tensor& support, double second_token) {
    const at::Tensor tokens = vec({0, second_token}, at::kLong), own = leaf(logits);
    const TokenLogProbs out = token_log_probs(own, tokens, {}, {.support = support});
    EXPECT_TRUE(near(out.value, {0, kNan}));
    EXPECT_TRUE(equals(torch::autograd::grad({out.value.nansum()}, {own})[0], Values(8, 0)));
    return out.health.str() + message_of<NonFiniteError>([&] {
             token_log_probs(logits, tokens, {}, {.on_nonfinite = "raise", .support = support});
           });
  };
  const auto listed = [&](double a, double b) { return mat({{0, -1}, {a, b}}, at::kLong); };
  EXPECT_TRUE(contains(report(listed(3, 2), 3), "skippedtoken_log_probs: logits[1, 2] is nan"));
  EXPECT_TRUE(contains(report(listed(3, 1), 0), "tokens[1] is out of domain"));
  EXPECT_TRUE(contains(report(listed(-1, -1), 0), "tokens[1] is out of domain"));
  EXPECT_TRUE(contains(report(listed(3, 4), 3), "support[1] is out of domain"));
  EXPECT_TRUE(contains(report(listed(3, -0x1p62), 3), "support[1] is out of domain"));
  EXPECT_TRUE(contains(report(mat({{1, 0, 0, 0}, {0, 0, 0, 0}}, at::kBool), 1),
                       "tokens[1] is out of domain"));
}

TEST_P(Supports, ThatCouldBeMisreadAreRefused) {
  const auto call = [&](const at::Tensor& support, const Offsets& offsets = {}) {
    return [=, this] {
      token_log_probs(mat({{1, 2}}), vec({0}, at::kLong), {},
                      {.support = support, .support_offsets = offsets});
    };
  };
  EXPECT_TRUE(contains(message_of<c10::TypeError>(call(mat({{1, 1}}, at::kChar))), "mask != 0"));
  EXPECT_TRUE(contains(message_of<c10::TypeError>(call(mat({{1, 1}}))), "support must be bool"));
  EXPECT_TRUE(contains(message_of<c10::ValueError>(call(vec({0}, at::kLong))), "a row of ids"));
  EXPECT_TRUE(
      contains(message_of<c10::ValueError>(call(vec({0}, at::kLong), vec({0, 2}, at::kLong))),
               "support_offsets must rise from 0 to the 1 ids"));
}

TEST_P(Supports, ACapLeavesABanABan) {
  const TokenLogProbs out = token_log_probs(mat({{1, -kInf}, {1, -kFloatMax}}),
                                            vec({0, 1}, at::kLong), {}, {.softcap = 30});
  EXPECT_TRUE(equals(out.value, {0, kNan}));
  EXPECT_TRUE(equals(out.entropy, {0, kNan}));
}

TEST_P(Supports, OfASampleGiveBackItsLogProb) {
  for (const auto& [vocabulary, dtype] : {std::pair<int64_t, at::ScalarType>{9, at::kFloat},
                                          {700, at::kHalf},
                                          {5000, at::kFloat},
                                          {5000, at::kBFloat16}}) {
    const at::Tensor logits = place(normal({4, vocabulary}, 5).mul(2).sub(6).to(dtype));
    const at::Tensor legal =
        place(at::arange(vocabulary, at::kLong).remainder(3).gt(0)).unsqueeze(0);
    for (SampleOptions options : {SampleOptions{},
                                  {.top_k = 3},
                                  {.top_p = 0.6},
                                  {.min_p = 0.2},
                                  {.top_k = 5, .top_p = 0.9},
                                  {.temperature = 0.0}}) {
      options.support = legal;
      options.return_support = true;
      const Sampled drawn = sample(logits, options);
      EXPECT_FALSE(drawn.support.logical_and(~legal).any().item<bool>());
      const TokenLogProbs again =
          token_log_probs(logits, drawn.value, {}, {.support = drawn.support});
      EXPECT_TRUE(are_close({again.value}, {drawn.log_prob})) << vocabulary;
    }
  }
  const Sampled none =
      sample(mat({{1, 2}}), {.support = mat({{-1}}, at::kLong), .return_support = true});
  EXPECT_TRUE(equals(none.valid, {0}));
  EXPECT_TRUE(equals(none.support, {0, 0}));
}

TEST_P(Supports, TopKKlIsTheSumOverTheListedTokens) {
  for (const int64_t vocabulary : {7, 3001}) {
    const at::Tensor logits = leaf(place(normal({3, vocabulary}, 1).mul(3).to(at::kFloat)));
    const at::Tensor tokens = ids(vocabulary), listed = tokens.ge(0);
    const at::Tensor teacher = place(normal({3, 5}, 2).log_softmax(1).to(at::kFloat));
    const Guarded out = top_k_kl(logits, tokens, teacher.masked_fill(~listed, kNan));
    const at::Tensor student = logits.to(at::kDouble).log_softmax(1).gather(1, tokens.clamp_min(0));
    const at::Tensor expected = (teacher.exp() * (teacher - student) * listed).sum(1);
    EXPECT_TRUE(are_close(with_gradients(out.value, out.value, {logits}),
                          with_gradients(expected, expected, {logits})));
  }
}

TEST_P(Supports, TopKKlSkipsABadRowOfEitherSide) {
  const at::Tensor logits = leaf(mat({{0, 0}, {0, kNan}, {0, 0}, {0, 0}, {0, -kInf}, {kNan, 0}}));
  const at::Tensor tokens = mat({{0, 1}, {0, 1}, {0, 1}, {0, 2}, {0, 1}, {0, 9}}, at::kLong);
  const at::Tensor teacher =
      mat({{0, -9999}, {0, -kInf}, {-1, kInf}, {-1, -1}, {-1, -1}, {kNan, 0}});
  const Guarded out = top_k_kl(logits, tokens, teacher, vec({1, 1, 1, 1, 1, 0}, at::kBool));
  EXPECT_TRUE(near(out.value, {std::log(2.0), kNan, kNan, kNan, kFloatMax, 0}));
  EXPECT_EQ(counts_of(out.health), (Counts{.kept = 5,
                                           .used = 2,
                                           .nan = 1,
                                           .pos_inf = 1,
                                           .out_of_domain = 1,
                                           .saturated = 1,
                                           .empty_rows = 4}));
  EXPECT_TRUE(near(torch::autograd::grad({out.value}, {logits}, {vec(Values(6, 1))})[0],
                   {-0.5, 0.5, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0}));
  EXPECT_TRUE(contains(message_of<NonFiniteError>(
                           [&] { top_k_kl(logits[2], tokens[2], teacher[2], {}, {"raise"}); }),
                       "teacher_log_probs[1] is inf"));
}

}  // namespace
}  // namespace rlguard::test
